"""Log-log plots of the results of `bench.scaling`."""

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Record = dict[str, Any]
LINES = {
    "fused": ("widegauss", "#0b6fb8", "o"),
    "full": ("widegauss, full Q", "#7fb5dc", "D"),
    "compiled": ("torch.compile", "#e08a00", "s"),
    "eager": ("eager torch", "#2f9e6e", "^"),
    "broadcast": ("eager, batch × classes × width", "#b5487f", "v"),
}


def _draw_times(axes: Axes, cases: list[Record]) -> None:
    sizes = [case["size"] for case in cases]
    for name, style in _styles(cases).items():
        times = [case["contenders"][name].get("time", {}) for case in cases]
        low, median, high = (
            [t.get(key, math.nan) for t in times] for key in ("low", "median", "high")
        )
        axes.fill_between(sizes, low, high, color=style["color"], alpha=0.25, linewidth=0)
        axes.plot(sizes, median, **style)
    limit = [case["limits"]["seconds"] for case in cases]
    axes.plot(sizes, limit, "--", color="0.45", label="the hardware's limit")


def _draw_memory(axes: Axes, cases: list[Record]) -> None:
    sizes = [case["size"] for case in cases]
    for name, style in _styles(cases).items():
        peaks = [case["contenders"][name].get("peak_bytes") or math.nan for case in cases]
        axes.plot(sizes, [peak / 1e6 for peak in peaks], **style)
    limit = [case["limits"]["bytes"] / 1e6 for case in cases]
    axes.plot(sizes, limit, "--", color="0.45", label="the gradients alone")


def _styles(cases: list[Record]) -> dict[str, Record]:
    return {
        name: {"label": label, "color": colour, "marker": marker, "markersize": 4, "zorder": 9 - i}
        for i, (name, (label, colour, marker)) in enumerate(LINES.items())
        if name in cases[0]["contenders"]
    }


def draw(results: Record, prefix: Path) -> list[Path]:
    """Writes PREFIX-time.png and PREFIX-memory.png."""
    panels: dict[str, list[Record]] = {}
    for case in results["cases"]:
        panels.setdefault(case["sweep"], []).append(case)
    where = results["environment"]
    hardware = where.get("gpu") or f"{where['processor']}, {where['threads']} threads"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    paths = []
    for quantity, unit, draw_lines in (
        ("time", "seconds", _draw_times),
        ("memory", "peak MB above the inputs", _draw_memory),
    ):
        figure, legend = Figure(figsize=(3.8 * len(panels), 4.2), layout="constrained"), {}
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, cases) in zip(row, panels.items(), strict=True):
            draw_lines(axes, cases)
            axes.set_xscale("log", base=2 if cases[0]["axis"] == "width" else 10)
            axes.set(xlabel=cases[0]["axis"], yscale="log")
            axes.set_title(title, fontsize=9)
            axes.grid(alpha=0.25)
            legend |= {line.get_label(): line for line in axes.get_lines()}
        row[0].set_ylabel(unit)
        figure.suptitle(f"network_moments, forward and backward: {hardware}", fontsize=11)
        figure.legend(
            handles=legend.values(), loc="outside lower center", ncols=6, fontsize=8, frameon=False
        )
        paths.append(prefix.with_name(f"{prefix.name}-{quantity}.png"))
        figure.savefig(paths[-1], dpi=110)
    return paths
