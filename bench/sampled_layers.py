"""`mnist-deep`, with its lower layer sampled in training: python -m bench.sampled_layers."""

import argparse
from pathlib import Path

from torch import nn

import widegauss as wg
from bench.smoke import sized
from widegauss.cli.recipes import read_recipe
from widegauss.cli.recipes.building import recipe_data, recipe_network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of MNIST's IDX files")
    recipe = read_recipe("mnist-deep")
    data = recipe_data(recipe, parser.parse_args().data)
    lower, hidden, output = recipe_network(recipe, data).head.layers
    net = wg.nn.DeepNet(
        nn.Sequential(nn.Flatten(), lower, nn.ReLU()),
        wg.nn.GaussianHead.of(hidden, "relu", output),
        seen=None,
        features=recipe.features,
    )
    net.provenance.prior_choices = recipe.prior_choices
    wg.fit(net, *data.train, **recipe.fit | sized({}, {"epochs": 3}))
    print(wg.certify(net, *data.train, **recipe.certify | sized({}, {"passes": 4})))
    if data.test is not None:
        print(f"Test error: {wg.evaluate(net, *data.test):.4f}")


if __name__ == "__main__":
    main()
