"""The generate workload times text generation with GPT-2."""
