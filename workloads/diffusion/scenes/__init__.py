"""The trained weights of `pixart_mini`, and what made them. docs/models.md describes the prompts."""
