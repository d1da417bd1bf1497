"""Sweeps that grow: appending points to a folder, and merging folders."""
