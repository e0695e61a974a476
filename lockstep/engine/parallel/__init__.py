"""Tensor parallelism: each rank runs an engine of its own on a shard of the model, in step with the others."""
