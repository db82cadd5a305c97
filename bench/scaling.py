"""The manual's three sweeps of `widegauss bench`.

python -m bench.scaling [--quick] [--device cuda] [--out FILE.json]
"""

import argparse
from functools import partial
from pathlib import Path

from bench.smoke import shape, sized
from widegauss.bench import report, scaling
from widegauss.bench.scaling import Sweep


def sweeps(device: str, quick: bool) -> list[Sweep]:
    widths = [2**10, 2**13, 2**16] if quick else [2**k for k in range(10, 21, 2)]
    classes = [2, 1000] if quick else [2, 10, 100, 1000, 10_000]
    problem = partial(shape, 2048, 10, device=device)
    diagonal = problem(inputs=512, scalar_std=True, covariance="diagonal")
    widths, classes = sized((widths, classes), ([64], [3]))
    return [
        Sweep(problem(inputs=16), "width", widths, ["broadcast"]),
        Sweep(problem(inputs=784, scalar_std=True), "width", widths),
        Sweep(diagonal, "classes", classes, ["full"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer and smaller sizes")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/scaling.json"))
    parser.add_argument("--plots", type=Path, help="a folder; by default, the one --out is in")
    parser.add_argument("--cap", type=float, default=20, help="leave out calls of more seconds")
    options = parser.parse_args()
    results = scaling.run(sweeps(options.device, options.quick), options.out, cap=options.cap)
    print(report.tables(results))
    plots = report.draw(results, (options.plots or options.out.parent) / options.out.stem)
    print("wrote", options.out, *plots)


if __name__ == "__main__":
    main()
