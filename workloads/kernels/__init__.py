"""The tuned path's attention: GPU kernels of our own, and the choice among backends."""
