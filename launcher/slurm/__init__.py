"""This package talks to Slurm: `backend` does so on the login node, and `node` on a compute node."""
