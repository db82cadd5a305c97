"""A run's plot, and its report.html: one page for a reviewer, which needs no other file."""

import base64
import io
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import torch

from widegauss._utils.text import percent
from widegauss._utils.writing import StrPath
from widegauss.certificates import Certificate, wording
from widegauss.certificates.kind import Kind
from widegauss.cli.recipes import Recipe
from widegauss.cli.runs.stages import Task
from widegauss.data.examples import Examples
from widegauss.data.tensors import UNKNOWN
from widegauss.nn import Network, SingleNet, TableEncoder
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


_MOST_CLASSES_IN_MATRIX = 30
_COMMONEST_CONFUSIONS = 30


def _confusions(net: Network | SingleNet, examples: Examples) -> Counter[tuple[int, int]]:
    """How many rows have each true and predicted class."""
    pairs: Counter[tuple[int, int]] = Counter()
    with torch.no_grad():
        for _, x, y in examples.batches():
            pairs.update(zip(y.tolist(), net.predict(x).tolist(), strict=True))
    return pairs


def _classes(names: list[str], pairs: Counter[tuple[int, int]], cert: Certificate) -> list[Any]:
    rows: Counter[int] = Counter()
    for (true, _), count in pairs.items():
        rows[true] += count
    named = dict(enumerate(names)) | ({UNKNOWN: "any other class"} if rows[UNKNOWN] else {})
    bounds = dict(enumerate(cert.class_bounds or ()))
    return [
        {
            "number": number,
            "name": name,
            "rows": rows[number],
            "errors": rows[number] - pairs[number, number],
            "bound": bounds.get(number),
        }
        for number, name in named.items()
    ]


def render(
    recipe: Recipe,
    task: Task,
    cert: Certificate,
    net: Network | SingleNet,
    *,
    run: Path,
    data: StrPath | None,
    test_error: float | None,
    plot: bytes,
) -> str:
    """`net` is the network that `cert` covers."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "number": "{:,}".format,
        "percent": "{:.2%}".format,
        "percent_up": percent,
        "percent_down": lambda share: percent(share, up=False),
    }
    pairs = _confusions(net, task.counted)
    classes = _classes(task.classes, pairs, cert)
    names = {row["number"]: row["name"] for row in classes}
    mistakes = [(names[t], names[p], count) for (t, p), count in pairs.most_common() if t != p]
    # The page goes to others, so it names the run and the data, and not where they lie.
    data_name = recipe.data["name"] if data is None else Path(data).resolve().name
    source = [] if data is None else ["--data", data_name]
    return pages.get_template("report.html").render(
        recipe=recipe,
        cert=cert,
        single=isinstance(net, SingleNet),
        covers=getattr(Kind.of(cert.method), "covers", ""),
        independence=wording.independence(cert),
        data_name=data_name,
        given=len(task.examples),
        schema=net.scaler.schema if isinstance(net.scaler, TableEncoder) else None,
        classes=classes,
        commonest=max(classes[: len(task.classes)], key=lambda row: row["rows"]),
        predicted=task.classes,
        pairs=pairs if len(task.classes) <= _MOST_CLASSES_IN_MATRIX else None,
        mistakes=mistakes[:_COMMONEST_CONFUSIONS],
        test_error=test_error,
        plot=base64.b64encode(plot).decode(),
        command=shlex.join(["widegauss", "verify", run.resolve().name, *source]),
    )
