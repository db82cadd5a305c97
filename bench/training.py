"""The speed of `fit` and `certify` on the mnist recipe: python -m bench.training [--data DIR]."""

import argparse
import time
import warnings
from pathlib import Path

import torch

import widegauss as wg
from bench.timing import interleaved, write_json
from widegauss.certificates.certificate import pac_bayes_bound
from widegauss.cli.recipes import read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network
from widegauss.training.step import Step


def step_times(net: wg.nn.Network, x: torch.Tensor, y: torch.Tensor, size: int) -> dict[str, float]:
    """A step as `fit` takes it, the gathering of its batch included, beside its two products."""
    inputs, rows = net.prepare(net.place(x)), torch.randperm(len(x))[:size]
    step = Step(net, wg.Objective(examples=len(x)), lr=1e-4, output_lr_factor=5, points=16)
    batch, weight = inputs[rows], net.head.hidden.weight.mean.detach().clone()
    hidden, by_weight = batch @ weight.T, torch.empty_like(weight)

    def products() -> None:
        torch.mm(batch, weight.T, out=hidden)
        torch.mm(hidden.T, batch, out=by_weight)

    rivals = {
        "step": lambda: step(inputs.index_select(0, rows), y[rows], "gaussian", 1.0),
        "products": products,
    }
    return {name: timing.median for name, timing in interleaved(rivals, seconds=6).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parent / "results" / "training.json"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore", wg.RedrawWarning)
    recipe = read_recipe("mnist")
    data = recipe_data(recipe, args.data)
    net, (x, y) = recipe_network(recipe, data), data.train
    wg.fit(recipe_network(recipe, data), x[:1000], y[:1000], epochs=1, progress=False)  # warms up

    start = time.perf_counter()
    wg.fit(net, x, y, **{**recipe.fit, "epochs": 10}, progress=False)
    middle = time.perf_counter()
    cert = wg.certify(net, x, y, **recipe.certify)
    end = time.perf_counter()
    exact = pac_bayes_bound(
        cert.empirical_risk, cert.kl, cert.examples, cert.delta, cert.prior_choices
    )
    times = step_times(net, x, y, recipe.fit["batch_size"])
    results = {
        "step_seconds": times["step"],
        "products_seconds": times["products"],
        "step_over_products": times["step"] / times["products"],
        "ten_epochs_seconds": middle - start,
        "certify_seconds": end - middle,
        "certify_passes": cert.passes,
        "monte_carlo_error": cert.bound - exact,
    }
    print(*(f"{name}: {value:.4g}" for name, value in results.items()), sep="\n")
    write_json(args.out, results)


if __name__ == "__main__":
    main()
