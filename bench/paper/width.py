"""The Gaussian limit, lazy training and both certificates: python -m bench.paper.width.

Each is measured against width, on two of the toy clusters.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import widegauss as wg
from bench.paper.toy import clusters
from bench.smoke import sized
from widegauss.bench.machine import write_json

EXAMPLES, DRAWS = sized((2000, 20_000), (200, 20))
PANELS = {
    "distance from the Gaussian": ("proven bound", "the paper's bound", "measured"),
    "movement in training": ("2 KL", "squared distance", "root mean square move"),
    "error": ("Berry-Esseen certificate", "Monte Carlo certificate", "test error"),
}


def measure(width: int) -> dict[str, float]:
    x, y = clusters(EXAMPLES, classes=2)
    net = wg.WideNet(4, width, 2)
    # A mean moves by about 1 / sqrt(width), and Adam's steps are the size of its rate.
    wg.fit(
        net,
        x,
        y,
        epochs=8,
        batch_size=100,
        lr=min(0.2, 1.5 / width**0.5),
        output_lr_factor=1,
        progress=False,
    )
    limit, moved = (
        wg.diagnostics.central_limit_bound(net, x[:2]),
        wg.diagnostics.distance_moved(net),
    )
    draws = min(50 * DRAWS, max(DRAWS, 2**29 // width))
    return {
        "width": width,
        "draws": draws,
        "proven bound": float(limit.proven.max()),
        "the paper's bound": float(limit.paper.max()),
        "measured": float(wg.diagnostics.gaussian_distance(net, x[:2], draws=draws, seed=0).max()),
        "2 KL": moved.twice_kl,
        "squared distance": moved.squared_distance,
        "root mean square move": (moved.squared_distance / (6 * width)) ** 0.5,
        "Berry-Esseen certificate": wg.certify(net, x, y, method="berry_esseen").bound,
        "Monte Carlo certificate": wg.certify(net, x, y, mc_error=0.003).bound,
        "test error": wg.evaluate(net, *clusters(10_000, classes=2, seed=1), passes=1),
    }


def plot(rows: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    widths = [row["width"] for row in rows]
    for axis, (title, names) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        for name, style in zip(names, ("o-", "x--", ".-"), strict=True):
            axis.loglog(widths, [row[name] for row in rows], style, label=name)
        axis.set(title=title, xlabel="width")
    figure.axes[0].loglog(
        widths, [1.2 / row["draws"] ** 0.5 for row in rows], "k:", label="sampling noise"
    )
    for axis in figure.axes:
        axis.legend(fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widest", type=int, default=18, help="as a power of two")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/paper_width.json"), help="the plot goes beside it"
    )
    options, rows = parser.parse_args(), []
    for power in range(4, options.widest + 1, 2):
        rows.append(measure(2**power))
        print(", ".join(f"{name} {value:.4g}" for name, value in rows[-1].items()), flush=True)
    write_json(options.out, {"examples": EXAMPLES, "rows": rows})
    plot(rows, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
