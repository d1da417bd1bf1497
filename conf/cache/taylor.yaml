# workloads/caching/keys.py has the defaults.
name: taylor
