"""The `widegauss` command: its recipes, its run folders and its report."""

from widegauss.cli.commands import main

__all__ = ["main"]
