"""The `widegauss` command."""

from widegauss.apps.cli.commands import app, main

__all__ = ["app", "main"]
