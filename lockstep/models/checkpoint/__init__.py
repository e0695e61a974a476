"""Checkpoints: the sources that a model's config, tensors and tokenizer are read from."""
