"""Internal: the decoder, and how checkpoints and tokenizers are read."""
