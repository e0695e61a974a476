"""Internal: the compiled step, the scheduler and the decoding methods."""
