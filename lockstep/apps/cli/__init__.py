"""The `lockstep` command. docs/cli.md is its manual."""

from lockstep.apps.cli.application import app, main

__all__ = ["app", "main"]
