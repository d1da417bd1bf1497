"""All of Slurm. `keys` is its config, `backend` runs on the login node, and `node` on a compute node."""
