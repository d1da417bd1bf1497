"""Training throughput of an audio DiT."""
