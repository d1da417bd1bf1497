# workloads/caching/keys.py has the defaults.
name: first_block
