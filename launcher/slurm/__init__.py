"""Access to Slurm and submitit, for the login node and compute nodes alike."""
