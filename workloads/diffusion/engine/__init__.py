"""This package holds the denoising loop, and the step that sweeps, forecasts and `parallelize` share."""
