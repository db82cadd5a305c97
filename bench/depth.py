"""How far `deep_moments` can be trusted, and what it and the activations cost.

python -m bench.depth --data MNIST_FOLDER
"""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

import widegauss as wg
from bench.smoke import cases, interleaved, sized
from bench.training import step_of_fit
from widegauss.bench.machine import peak_bytes, write_json
from widegauss.bench.timing import Work
from widegauss.data.readers.sources import load_data

PIXELS, CLASSES, BATCH = 784, 10, sized(500, 20)
WIDTHS, DEPTHS = cases((8, 16, 32, 64, 128, 256)), (2, 3, 5)
DRAWS = sized(20_000, 100)
Record = dict[str, Any]
Examples = tuple[Tensor, Tensor]


@functools.cache
def mnist(folder: Path | None) -> tuple[Examples, Examples]:
    data = load_data("mnist", folder)
    train, test = (((x.flatten(1) / 255 - 0.1307) / 0.3081, y) for x, y in (data.train, data.test))
    return train, test


def trained(widths: Sequence[int], x: Tensor, y: Tensor, epochs: int, batch: int) -> wg.WideNet:
    net = wg.WideNet(PIXELS, list(widths), CLASSES, prior_std=0.3)
    wg.fit(net, x, y, epochs=epochs, lr=0.02, batch_size=batch, warmup_epochs=1, progress=False)
    return net.requires_grad_(False)


def variances_alone(net: wg.WideNet, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each layer's units count as independent. The last layer still gives a full Q."""
    first, *middle, last = net.layers()
    mean, var = wg.linear_moments(x, 0.0, *first)
    for layer in middle:
        mean, var = wg.linear_moments(*wg.activation_moments(mean, var, central=True), *layer)
    return wg.output_moments(mean, var, *last)


def _covariances(draws: Tensor) -> Tensor:
    return torch.stack([row.T.cov() for row in draws])


def _distance(Q: Tensor, real: Tensor) -> float:
    """In Frobenius norm, relative to `real`: the median over the inputs."""
    return float(((Q - real).norm(dim=(1, 2)) / real.norm(dim=(1, 2))).median())


def errors_in_Q(net: wg.WideNet, x: Tensor) -> Record:
    draws = net.sample(x, draws=DRAWS, seed=0)
    real, halves = _covariances(draws), map(_covariances, draws.chunk(2, 1))
    record: Record = {"sampling_error": _distance(*halves) / 2}
    for name, (_, Q) in {
        "deep_moments": net(x),
        "variances_alone": variances_alone(net, x),
    }.items():
        ratios = Q.diagonal(dim1=1, dim2=2) / real.diagonal(dim1=1, dim2=2)
        quantiles = ratios.quantile(torch.tensor([0.05, 0.5, 0.95])).tolist()
        record[name] = {"error": _distance(Q, real), "variance_ratio": quantiles}
    return record


def grid(folder: Path | None) -> list[Record]:
    """Short runs on 5,000 rows, at each width and depth."""
    (x, y), (x_test, _) = mnist(folder)
    records = []
    for depth in DEPTHS:
        for width in WIDTHS:
            net = trained([width] * depth, x[:5000], y[:5000], epochs=2, batch=100)
            records.append({"depth": depth, "width": width, **errors_in_Q(net, x_test[:9])})
    return records


def risks(folder: Path | None) -> list[Record]:
    """Longer runs on all the rows, with the predicted and the real risk on the test set."""
    train, (x, y) = mnist(folder)
    records = []
    for widths in cases(([200, 200], [200, 200, 200])):
        net = trained(widths, *train, epochs=3, batch=250)
        record = {"widths": widths, **errors_in_Q(net, x[:31])}
        for name, moments in {
            "deep_moments": net(x),
            "variances_alone": variances_alone(net, x),
        }.items():
            record[name]["risk"] = float(wg.error_probability(*moments, y, seed=0).mean())
        records.append({**record, "real_risk": wg.evaluate(net, x, y, passes=50, seed=0)})
    return records


def bare_products(widths: Sequence[int], learn_std: bool) -> Work:
    """The matrix products of a step, forward and backward, into memory that is already there."""
    products: list[tuple[Callable[..., Tensor], Tensor, Tensor]] = []

    def dense(rows: int, inputs: int, outputs: int, *, input_gradient: bool = True) -> None:
        x, weight, grad_result = (
            torch.randn(shape) for shape in [(rows, inputs), (outputs, inputs), (rows, outputs)]
        )
        products.extend([(torch.mm, x, weight.T), (torch.mm, grad_result.T, x)])
        if input_gradient:
            products.append((torch.mm, grad_result, weight))

    sizes = [PIXELS, *widths, CLASSES]
    for layer in range(len(sizes) - 1):
        inputs, outputs = sizes[layer : layer + 2]
        for _ in range(1 + learn_std):  # the means, and the noise of the weights
            dense(BATCH, inputs, outputs, input_gradient=layer > 0)
        if 0 < layer < len(widths):
            dense(BATCH, inputs, outputs)  # the inherited variance
            dense(BATCH * CLASSES, outputs, inputs)  # G
    for width in widths:
        G, grad_Q = torch.randn(BATCH, CLASSES, width), torch.randn(BATCH, CLASSES, CLASSES)
        products.extend([(torch.bmm, G, G.mT), (torch.bmm, grad_Q, G)])
    results = [multiply(left, right) for multiply, left, right in products]
    return lambda: [f(a, b, out=out) for (f, a, b), out in zip(products, results, strict=True)]


def _forward_and_backward(net: wg.WideNet, x: Tensor) -> Work:
    layers = [[t.detach().requires_grad_(t.dim() > 0) for t in layer] for layer in net.layers()]
    leaves = [t for layer in layers for t in layer if t.requires_grad]
    incoming = torch.randn(BATCH, CLASSES), torch.randn(BATCH, CLASSES, CLASSES)
    return lambda: torch.autograd.grad(wg.deep_moments(x, layers), leaves, incoming)


def steps(folder: Path | None) -> list[Record]:
    """On noise of MNIST's shape."""
    x, y = torch.randn(BATCH, PIXELS), torch.randint(CLASSES, (BATCH,))
    records = []
    for widths in cases(([200] * 2, [200] * 3, [600] * 2, [1200] * 2)):
        for learn_std in (False, True):
            net = wg.WideNet(PIXELS, widths, CLASSES, learn_std=learn_std)
            rivals = {
                "products": bare_products(widths, learn_std),
                "deep_moments": _forward_and_backward(net, x),
                "fit": step_of_fit(net, x, y, BATCH),
            }
            record = {"widths": widths, "learn_std": learn_std}
            seconds = interleaved(rivals, seconds=1.0, rounds=3, warmups=1)
            peak = peak_bytes(rivals["deep_moments"], "cpu")
            records.append({**record, "seconds": seconds, "peak_bytes": peak})
    return records


def activations(folder: Path | None) -> list[Record]:
    """`activation_moments` of 64 x 4,096 units, forward and backward."""
    records = []
    for dtype in (torch.float32, torch.float64):
        mean, var, *incoming = torch.randn(4, 64, sized(4096, 16), dtype=dtype)
        inputs = [mean.clone().requires_grad_(), var.exp().requires_grad_()]

        def step(name: str, inputs: list[Tensor] = inputs, by: list[Tensor] = incoming) -> object:
            return torch.autograd.grad(wg.activation_moments(*inputs, activation=name), inputs, by)

        seconds = interleaved({name: functools.partial(step, name) for name in wg.ACTIVATIONS})
        records.append({"dtype": str(dtype), "units": mean.numel(), "seconds": seconds})
    return records


def plot(records: list[Record], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    lines = {
        "variances_alone": ("variances alone", "#e08a00", "s"),
        "deep_moments": ("deep_moments", "#0b6fb8", "o"),
    }
    for depth, axes in zip(DEPTHS, figure.subplots(1, len(DEPTHS), sharey=True), strict=True):
        row = [record for record in records if record["depth"] == depth]
        for key, (label, color, marker) in lines.items():
            errors = [100 * record[key]["error"] for record in row]
            axes.loglog(WIDTHS, errors, label=label, color=color, marker=marker)
        floor = [100 * record["sampling_error"] for record in row]
        axes.plot(WIDTHS, floor, "--", color="0.45", label="the draws' own error")
        axes.set(title=f"{depth} hidden layers", xlabel="width")
        axes.set_xticks(WIDTHS, map(str, WIDTHS))
        axes.set_yticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("error in Q, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


PARTS = {"grid": grid, "risks": risks, "steps": steps, "activations": activations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("runs/depth.json"))
    parser.add_argument("--plot", type=Path, default=Path("runs/depth.png"))
    options = parser.parse_args()
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    results.pop("environment", None)
    for part in options.only:
        torch.manual_seed(0)
        results[part] = PARTS[part](options.data)
        write_json(options.out, results)
        for record in results[part]:
            print(json.dumps(record, default=lambda timing: timing.median), flush=True)
    if "grid" in options.only:
        options.plot.parent.mkdir(parents=True, exist_ok=True)
        plot(results["grid"], options.plot)


if __name__ == "__main__":
    main()
