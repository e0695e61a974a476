"""Sequences, and the pools of pages and snapshots that hold their state. docs/architecture.md has a picture."""
