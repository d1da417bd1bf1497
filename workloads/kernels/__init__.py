"""The tuned path's GPU kernels, and the choice among attention backends."""
