"""Text from a loaded model: gpt-oss on our own decoder, and the others on transformers' loop."""
