"""Splitting a model over several processes, which are called ranks."""
