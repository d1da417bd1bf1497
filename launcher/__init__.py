"""From overrides to points, to a checked plan, to jobs; and the command line. Planning imports no torch."""

__version__ = "0.1.0"
