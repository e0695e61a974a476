"""The number formats of weights, and how each back end lays a matrix out in memory."""
