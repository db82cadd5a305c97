"""Running a recipe into a folder, and checking such a folder."""

from widegauss.cli.runs.run import Run, train_run, verify_run

__all__ = ["Run", "train_run", "verify_run"]
