"""The attention kernel alone."""
