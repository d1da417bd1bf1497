"""The Slurm backend: jobs as batch arrays, or as steps of the allocation that the launcher is in."""
