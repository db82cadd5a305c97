"""The `widegauss` command: its recipes, its run folders and its report."""

from widegauss.cli.commands import app, main

__all__ = ["app", "main"]
