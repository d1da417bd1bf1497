"""The preparation and the step that sweeps, forecasts and `parallelize` share, and the denoising loop."""
