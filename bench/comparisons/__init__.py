"""Each comparison is a function from a `Contest` to `Figure`s. Importing this package registers them all."""

from bench.comparisons import decoding, footprint, formats, layers, methods, serving  # noqa: F401
