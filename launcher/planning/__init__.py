"""From composed configs to a checked plan and its jobs. Imports no torch."""
