"""Both of the paper's tables: python -m bench.paper.tables [--data DIR].

Every method gets the same search for its rate, the same epochs, and the same prior.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch

import widegauss as wg
from bench.smoke import sized
from widegauss.bench.machine import write_json
from widegauss.cli.recipes import Recipe, read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network
from widegauss.data.readers.sources import Data

RATES = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
FIRST_RATES = RATES[3:7]
PASSES = sized(None, 4)
COLUMNS = ("bound", "test error", "Gaussian bound", "Gaussian risk", "pen")
PAPER = {
    "binary-mnist": {
        "invkl": (0.1773, 0.0694, 0.1741, 0.0676, 0.0492),
        "mcallester": (0.1978, 0.0456, 0.1947, 0.0428, 0.1006),
        "lambda": (0.1856, 0.0543, 0.1825, 0.0520, 0.0752),
        "quadratic": (0.1855, 0.0533, 0.1823, 0.0515, 0.0757),
    },
    "mnist": {
        "invkl": (0.2807, 0.1083, 0.2773, 0.1114, 0.0821),
        "mcallester": (0.4158, 0.3189, 0.4120, 0.3265, 0.0155),
        "lambda": (0.3736, 0.2639, 0.3699, 0.2717, 0.0216),
        "quadratic": (0.3735, 0.2637, 0.3698, 0.2716, 0.0217),
    },
}


def trained(
    recipe: Recipe, data: Data, method: str, lr: float, epochs: int
) -> tuple[wg.nn.Network, float, float]:
    """A network, its Gaussian risk, and its penalty."""
    net, (x, y) = recipe_network(recipe, data), data.train
    risk = "gaussian" if method == "invkl" else "surrogate"
    wg.fit(
        net, x, y, objective=method, risk=risk, lr=lr, epochs=epochs, batch_size=500, progress=False
    )
    with torch.no_grad():
        risks = [
            wg.error_probability(*net(net.place(rows)), labels, seed=0)
            for rows, labels in zip(x.split(2000), y.split(2000), strict=True)
        ]
        penalty = wg.Objective(examples=len(x), prior_choices=recipe.prior_choices).penalty(
            net.kl()
        )
    return net, float(torch.cat(risks).double().mean()), float(penalty)


def row(recipe: Recipe, data: Data, method: str, epochs: int) -> dict[str, Any]:
    runs, untried = {}, FIRST_RATES
    while untried:  # until the best rate's neighbours have been tried
        runs |= {lr: trained(recipe, data, method, lr, epochs) for lr in untried}
        trials = {lr: wg.kl_inverse(*run[1:]) for lr, run in runs.items()}
        lr = min(trials, key=trials.__getitem__)
        place = RATES.index(lr)
        untried = [rate for rate in RATES[max(0, place - 1) : place + 2] if rate not in runs]
    net, risk, penalty = runs[lr]
    test_error = math.nan if data.test is None else wg.evaluate(net, *data.test)
    ours = (
        wg.certify(net, *data.train, passes=PASSES).bound,
        test_error,
        wg.kl_inverse(risk, penalty),
        risk,
        penalty,
    )
    return {
        "data": recipe.name,
        "method": method,
        "lr": lr,
        "trials": trials,
        "ours": ours,
        "paper": PAPER[recipe.name][method],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("runs/paper_tables.json"))
    args = parser.parse_args()
    print("Each cell is ours (the paper's).\n")
    print("| data | method | rate |", " | ".join(COLUMNS), "|\n" + "|---" * 8 + "|")
    rows = []
    for name, methods in PAPER.items():
        recipe = read_recipe(name)
        data = recipe_data(recipe, args.data)
        for method in methods:
            rows.append(found := row(recipe, data, method, args.epochs))
            cells = [
                f"{ours:.4f} ({paper:.4f})"
                for ours, paper in zip(found["ours"], found["paper"], strict=True)
            ]
            print(f"| {name} | {method} | {found['lr']} |", " | ".join(cells), "|", flush=True)
    write_json(
        args.out,
        {
            "columns": COLUMNS,
            "epochs": args.epochs,
            "rows": rows,
        },
    )


if __name__ == "__main__":
    main()
