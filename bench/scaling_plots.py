"""Log-log plots of the results of `bench.scaling`."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Record = dict[str, Any]
LINES = {
    "fused": ("widegauss", "#0b6fb8", "o"),
    "compiled": ("torch.compile", "#e08a00", "s"),
    "eager": ("eager torch", "#2f9e6e", "^"),
    "broadcast": ("batch × classes × width", "#b5487f", "v"),
}
FLOORS = {
    "matmul_seconds": ("matrix-product floor", "--"),
    "bandwidth_seconds": ("bandwidth floor", ":"),
}


def _panel(axes: Axes, cases: list[Record], quantity: str) -> None:
    for name, (label, colour, marker) in reversed(LINES.items()):  # ours on top
        done = {c["width"]: c["contenders"][name] for c in cases if "time" in c["contenders"][name]}
        if quantity == "time":
            values = [r["time"]["median"] for r in done.values()]
            spread = ([r["time"][edge] for r in done.values()] for edge in ("low", "high"))
            axes.fill_between(list(done), *spread, color=colour, alpha=0.25, linewidth=0)
        else:
            values = [(r["peak_bytes"] or float("nan")) / 1e6 for r in done.values()]
        axes.plot(list(done), values, color=colour, marker=marker, markersize=4, label=label)
    for key, (label, style) in FLOORS.items() if quantity == "time" else ():
        floor = [case["floors"][key] for case in cases]
        axes.plot([case["width"] for case in cases], floor, style, color="0.45", label=label)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_title(f"{cases[0]['inputs']} inputs, {cases[0]['classes']} classes", fontsize=10)
    axes.grid(alpha=0.25)


def draw(results: Record, prefix: Path) -> list[Path]:
    """Writes PREFIX-time.png and PREFIX-memory.png."""
    panels: dict[tuple[int, int], list[Record]] = {}
    for case in results["cases"]:
        panels.setdefault((case["inputs"], case["classes"]), []).append(case)
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    where = results["environment"]
    hardware = where.get("gpu") or f"{where['processor']}, {where['threads']} threads"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    paths = []
    for quantity, label in [("time", "seconds"), ("memory", "peak MB above the inputs")]:
        figure = Figure(figsize=(max(3.6 * columns, 9), 2.9 * rows + 1), layout="constrained")
        grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
        for axes, cases in zip(grid.flat, panels.values(), strict=False):
            _panel(axes, cases, quantity)
        for axes in grid[-1]:
            axes.set_xlabel("width")
        figure.supylabel(label, fontsize=10)
        figure.suptitle(
            f"network_moments, forward and backward, batch {results['batch']}: {hardware}",
            fontsize=11,
        )
        handles, labels = grid[0, 0].get_legend_handles_labels()
        figure.legend(
            handles, labels, loc="outside lower center", ncols=6, fontsize=8, frameon=False
        )
        paths.append(prefix.with_name(f"{prefix.name}-{quantity}.png"))
        figure.savefig(paths[-1], dpi=110)
    return paths
