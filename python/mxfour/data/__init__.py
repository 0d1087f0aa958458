"""Users' files of examples and prompts, for fine-tuning and generating."""
