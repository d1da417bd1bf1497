"""This package turns composed configs into a checked plan and its jobs. It imports no torch."""
