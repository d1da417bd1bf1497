"""This package holds the pipeline workload, which times a whole diffusers pipeline under `parallelize`."""
