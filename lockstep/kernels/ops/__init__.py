"""The operators: the schema, the PyTorch reference and the choice of back end for each."""
