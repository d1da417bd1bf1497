"""This package holds the code that ranks run.

Each workload has a `spec` module for the planner, which imports no torch, and a class for the ranks.
"""
