"""Internal: checks, errors, progress, cores, memory and the store of built code. It imports nothing else of ours."""
