"""The audio_train workload measures the training throughput of an audio diffusion transformer."""
