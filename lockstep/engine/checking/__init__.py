"""What an engine checks at load before it trusts the kernels of a GPU."""
