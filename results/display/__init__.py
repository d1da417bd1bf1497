"""This package formats tables and verdicts for people to read."""
