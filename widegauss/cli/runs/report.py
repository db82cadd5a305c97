"""A run's report.html: one page for a reviewer, which needs no other file."""

import base64
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import torch

from widegauss._utils.files import StrPath
from widegauss.certificates import Certificate
from widegauss.certificates.kind import Kind, percent
from widegauss.cli.recipes import Recipe
from widegauss.cli.runs.stages import Task
from widegauss.data.examples import UNKNOWN, Examples
from widegauss.nn import Network, SingleNet, TableEncoder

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
    source = [] if data is None else ["--data", str(data)]
    return pages.get_template("report.html").render(
        recipe=recipe,
        cert=cert,
        single=isinstance(net, SingleNet),
        covers=getattr(Kind.of(cert.method), "covers", ""),
        data_name=recipe.data["name"] if data is None else Path(data).resolve().name,
        given=len(task.examples),
        schema=net.scaler.schema if isinstance(net.scaler, TableEncoder) else None,
        classes=classes,
        commonest=max(classes[: len(task.classes)], key=lambda row: row["rows"]),
        predicted=task.classes,
        pairs=pairs if len(task.classes) <= _MOST_CLASSES_IN_MATRIX else None,
        mistakes=mistakes[:_COMMONEST_CONFUSIONS],
        test_error=test_error,
        plot=base64.b64encode(plot).decode(),
        command=shlex.join(["widegauss", "verify", str(run), *source]),
    )
