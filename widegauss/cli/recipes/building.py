"""A recipe's data, untrained network and training options."""

from collections.abc import Sequence
from typing import Any

import torch

from widegauss._utils import checks
from widegauss._utils.writing import StrPath
from widegauss.activations import LeakyReLU
from widegauss.cli.recipes.recipe import Recipe, Table
from widegauss.conversion.stochastic import stochastic
from widegauss.data.readers.sources import Data, load_data
from widegauss.nn import Network, WideNet
from widegauss.nn.description import build_layer
from widegauss.training import Jitter


def recipe_data(recipe: Recipe, path: StrPath | None = None) -> Data:
    data = load_data(recipe.data["name"], path)
    return data.binary(recipe.data["positive"]) if "positive" in recipe.data else data


def wide_options(recipe: Recipe) -> dict[str, Any]:
    options = dict(recipe.model)
    if "slope" in options:
        options["activation"] = LeakyReLU(options.pop("slope"))
    return options


def _wide(recipe: Recipe, data: Data) -> Network:
    options, example = wide_options(recipe), data.train[0][:1]
    # Counting the classes in the data would make the prior depend on it.
    classes = options.pop(
        "classes",
        2 if "positive" in recipe.data else None if recipe.data["name"] == "custom" else 10,
    )
    if classes is None:
        raise ValueError(
            "model.classes is missing from the recipe, which has no data set of its own"
        )
    inputs = (example if recipe.features is None else recipe.features(example)).numel()
    return WideNet(inputs, options.pop("width"), classes, features=recipe.features, **options)


def _deep(recipe: Recipe, data: Data) -> Network:
    options = dict(recipe.model)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(options.pop("seed", 0))
        plain = build_layer({"kind": "sequential", "layers": options.pop("layers")})
        net = stochastic(plain, seen=None, features=recipe.features, **options)
        try:
            net(net.place(data.train[0][:1]))
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"model.layers do not fit the data: {error}") from None
    return net


def recipe_network(recipe: Recipe, data: Data) -> Network:
    if not len(data.train[0]):
        raise ValueError("there are no examples")
    net = (_deep if "layers" in recipe.model else _wide)(recipe, data)
    net.provenance.prior_choices = recipe.prior_choices
    return net


def training_options(table: Table, classes: Sequence[str] = ()) -> dict[str, Any]:
    """`classes` are the names that a table of class weights may use."""
    options = dict(table)
    if isinstance(weights := options.get("class_weight"), dict):
        names = [checks.choice("a class in class_weight", name, classes) for name in weights]
        options["class_weight"] = {classes.index(name): weights[name] for name in names}
    if "jitter" in options:
        options["augment"] = Jitter(options.pop("jitter"))
    return options
