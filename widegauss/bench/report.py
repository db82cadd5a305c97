"""The results of `scaling.run`, as tables and as log-log plots."""

import math
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widegauss.bench.problems import COMPILED

Record = dict[str, Any]
LINES = {
    "fused": ("widegauss", "#0b6fb8", "o"),
    "full": ("widegauss, full Q", "#7fb5dc", "D"),
    "compiled": ("torch.compile", "#e08a00", "s"),
    "tf32": ("torch.compile, TF32", "#8a5500", "P"),
    "eager": ("eager torch", "#2f9e6e", "^"),
    "broadcast": ("eager, batch × classes × width", "#b5487f", "v"),
}


def _sweeps(results: Record) -> dict[str, list[Record]]:
    sweeps: dict[str, list[Record]] = {}
    for case in results["cases"]:
        sweeps.setdefault(case["sweep"], []).append(case)
    return sweeps


def _hardware(results: Record) -> str:
    where = results["environment"]
    return str(where.get("gpu") or f"{where['processor']}, {where['threads']} threads")


def _cell(seconds: float, size: float | None) -> str:
    time = f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"
    return time if size is None else f"{time}, {size / 1e6:,.{0 if size >= 1e7 else 1}f} MB"


def _row(case: Record) -> dict[str, str]:
    ran = {name: found for name, found in case["contenders"].items() if found["status"] == "ok"}
    row = {case["axis"]: f"{case['size']:,}"}
    row |= {LINES[name][0]: "skipped" for name in case["contenders"]}
    row |= {LINES[n][0]: _cell(r["time"]["median"], r["peak_bytes"]) for n, r in ran.items()}
    row["limit"] = _cell(case["limits"]["seconds"], case["limits"]["bytes"])
    compiled = [ran[name]["time"]["median"] for name in COMPILED if name in ran]
    if "fused" in ran and compiled:
        row["speed over compile"] = f"{min(compiled) / ran['fused']['time']['median']:.2f}"
    return row


def tables(results: Record) -> str:
    """Time and peak memory for each shape, and the reason for whatever was skipped."""
    lines = [f"network_moments, forward and backward: {_hardware(results)}"]
    if results["environment"]["backend"] != "native":
        lines.append("The reference implementation ran in place of the kernels: see doctor.")
    for title, cases in _sweeps(results).items():
        table = pd.DataFrame(map(_row, cases)).to_string(index=False, na_rep="", col_space=10)
        lines += ["", title.replace("\n", ", "), table]
        lines += [
            f"Skipped {LINES[name][0]} at {case['axis']} {case['size']:,}: {found['status']}"
            for case in cases
            for name, found in case["contenders"].items()
            if found["status"] != "ok"
        ]
    return "\n".join(lines)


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
    panels, hardware = _sweeps(results), _hardware(results)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    paths = []
    for quantity, unit, draw_lines in (
        ("time", "seconds", _draw_times),
        ("memory", "peak MB above the inputs", _draw_memory),
    ):
        figure = Figure(figsize=(max(3.8 * len(panels), 8), 4.2), layout="constrained")
        legend: dict[Any, Any] = {}
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, cases) in zip(row, panels.items(), strict=True):
            draw_lines(axes, cases)
            axes.set_xscale("log", base=2 if cases[0]["axis"] == "width" else 10)
            axes.set(xlabel=cases[0]["axis"], yscale="log")
            axes.set_title(title, fontsize=9)
            axes.grid(alpha=0.25)
            legend |= {line.get_label(): line for line in axes.get_lines()}
        row[0].set_ylabel(unit)
        figure.suptitle(f"network_moments, forward and backward: {hardware}", fontsize=9)
        figure.legend(
            handles=[*legend.values()],
            loc="outside lower center",
            ncols=6,
            fontsize=8,
            frameon=False,
        )
        paths.append(prefix.with_name(f"{prefix.name}-{quantity}.png"))
        figure.savefig(paths[-1], dpi=110)
    return paths
