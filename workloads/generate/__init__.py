"""Text generation with GPT-2."""
