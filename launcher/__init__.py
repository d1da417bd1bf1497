"""From overrides to points, to a checked plan, to jobs; and the command line. Planning imports no torch."""

import shardsweep_compat  # noqa: F401

__version__ = "0.1.0"
