"""The plot that each run leaves."""

import io
from typing import Any

from widegauss.training import History


def _draw(axes: Any, history: History, key: str, **style: Any) -> None:
    axes.plot([row["epoch"] for row in history], [row[key] for row in history], ".-", **style)


def history_png(
    history: History, title: str, certified: float, prior_history: History | None = None
) -> bytes:
    """Of the posterior's training, or of the prior's if that was all."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    if history or not prior_history:
        _draw(left, history, "bound", label="estimated stochastic bound")
        _draw(left, history, "risk", label="training risk")
        _draw(right, history, "kl", color="C2")
        right.set(ylabel="KL (nats)")
    else:
        _draw(left, prior_history, "fold_error", label="error on the prior's folds")
        _draw(right, prior_history, "fold_score", color="C2")
        kept = min(prior_history, key=lambda row: row["fold_score"])["epoch"]
        right.axvline(kept, color="grey", linestyle="--", label="the weights that were kept")
        right.set(ylabel="Brier score on the folds")
        right.legend()
    left.axhline(certified, color="black", linestyle=":", label="certified bound")
    left.set(ylabel="error")
    left.legend()
    for axes in (left, right):
        axes.set(xlabel="epoch", ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.suptitle(title, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
