"""Slurm: a sweep's jobs as batch arrays, or as steps of the allocation that the launcher is in."""
