# workloads/lossy.py has the defaults.
name: blocks
