"""transformers models whose experts run on our kernels."""
