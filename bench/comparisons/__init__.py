"""Each comparison is a function from a `Contest` to `Figure`s. Importing this package registers them all."""

from bench.comparisons import adapters, decoding, drafts, footprint, formats, layers, long_context, serving, setups  # noqa: F401
