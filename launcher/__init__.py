"""From overrides to points, to a checked plan, to jobs; and the command line. Planning imports no torch."""
