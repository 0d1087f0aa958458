"""Between conversations and a model's tokens: its chat template, and its replies."""
