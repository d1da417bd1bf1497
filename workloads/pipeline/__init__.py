"""A whole diffusers pipeline, timed end to end through `parallelize`."""
