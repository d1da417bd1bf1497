"""This package holds the step caches, which skip the blocks at some steps and reuse an earlier residual."""
