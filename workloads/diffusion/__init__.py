"""This package holds the diffusion workload, which times a diffusion transformer's denoising loop."""
