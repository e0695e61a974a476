"""Internal: the decoder, the families that configure it, and how checkpoints are read into it."""
