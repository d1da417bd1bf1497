"""This package holds the GPU kernels of the tuned path, and of FP8 and sparse attention."""
