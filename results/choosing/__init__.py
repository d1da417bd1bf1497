"""Chooses among rows: across numbers of GPUs and folders, within limits of time, memory and quality."""
