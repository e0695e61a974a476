"""Internal: the engine. docs/architecture.md follows one request through it."""
