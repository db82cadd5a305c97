"""Running a recipe into a folder, checking such a folder, and using its single network."""

from widegauss.cli.runs.run import Run, train_run, verify_run
from widegauss.cli.runs.shipping import certify_run, export_run, predict_run

__all__ = ["Run", "certify_run", "export_run", "predict_run", "train_run", "verify_run"]
