"""This package is the workload that times an attention kernel alone."""
