"""Denoising with a diffusion transformer: one loop, and one adapter a model."""
