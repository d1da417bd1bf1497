"""This package holds the command line. It plans a sweep, without importing torch, and launches its jobs."""

__version__ = "0.1.0"
