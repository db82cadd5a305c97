"""Reads a recipe, and checks all of it before anything is trained."""

import codecs
import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from widegauss._utils import checks, files
from widegauss._utils.files import StrPath
from widegauss.activations import ACTIVATIONS
from widegauss.certificates.certificate import METHODS
from widegauss.certificates.certify import check_confidence
from widegauss.data import DATA_SETS
from widegauss.features import FeatureMap
from widegauss.nn.head import per_layer
from widegauss.training.objectives import OBJECTIVES
from widegauss.training.step import RISKS

FORMAT_VERSION = 1
Check = Callable[[str, Any], Any]
Table = dict[str, Any]


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but must be true or false")
    return value


def _list_of(check: Check) -> Check:
    def each(name: str, values: Any) -> list[Any]:
        if not isinstance(values, list) or not values:
            raise TypeError(f"{name} is {values!r}, but must be a list that is not empty")
        return [check(f"{name}[{i}]", value) for i, value in enumerate(values)]

    return each


def _table(keys: dict[str, Check] | None, required: tuple[str, ...] = ()) -> Check:
    """With no `keys`, whoever uses the table checks it."""

    def check(name: str, table: Any) -> Table:
        if not isinstance(table, dict):
            raise TypeError(f"{name} is {table!r}, but must be a table")
        if keys is None:
            return table
        prefix = f"{name}." if name else ""
        for key in table:
            if key not in keys:
                hint = checks.nearest(key, keys) or f" The keys here are {', '.join(keys)}."
                raise ValueError(f"there is no key {prefix}{key}.{hint}")
        for key in required:
            if key not in table:
                raise ValueError(f"{prefix}{key} is missing")
        return {key: keys[key](prefix + key, value) for key, value in table.items()}

    return check


_count = partial(checks.whole, least=0)
_TRAINING: dict[str, Check] = {
    "epochs": _count,
    "lr": checks.positive,
    "output_lr_factor": checks.positive,
    "batch_size": checks.whole,
    "warmup_epochs": _count,
    "points": checks.whole,
    "seed": _count,
    "jitter": checks.positive,
    "objective": partial(checks.choice, options=OBJECTIVES),
    "risk": partial(checks.choice, options=RISKS),
}
_MODEL: dict[str, Check] = {
    "width": checks.whole,
    "classes": partial(checks.whole, least=2),
    "activation": partial(checks.choice, options=ACTIVATIONS),
    "slope": checks.real,
    "seed": _count,
    "bias": _flag,
    "learn_std": _flag,
    "prior_std": per_layer,
    "prior_mean_scale": partial(per_layer, or_zero=True),
    "layers": _list_of(_table(None)),
}
_CERTIFY: dict[str, Check] = {
    "method": partial(checks.choice, options=METHODS),
    "delta": checks.probability,
    "delta_mc": checks.probability,
    "mc_error": checks.probability,
    "passes": checks.whole,
}
_RECIPE = _table(
    {
        "format_version": checks.whole,
        "prior_bits": partial(checks.whole, least=0, most=4096),
        "data": _table(
            {"name": partial(checks.choice, options=DATA_SETS), "positive": _list_of(_count)}
        ),
        "features": _list_of(_table(None)),
        "model": _table(_MODEL),
        "learned_prior": _table({**_TRAINING, "share": checks.probability, "standardize": _flag}),
        "fit": _table(_TRAINING),
        "certify": _table(_CERTIFY),
    },
    required=("prior_bits", "model"),
)


@dataclass(frozen=True)
class Recipe:
    name: str
    text: str
    prior_choices: int
    data: Table
    features: FeatureMap | None
    model: Table
    learned_prior: Table | None
    fit: Table
    certify: Table


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def _check_together(tables: Table) -> None:
    model, certify = tables["model"], tables.get("certify", {})
    if ("width" in model) == ("layers" in model):
        raise ValueError("model needs either a width or layers")
    if "layers" in model:
        if extra := sorted(model.keys() - {"layers", "seed", "learn_std", "prior_std"}):
            raise ValueError(f"model.{extra[0]} does not apply to a model given by its layers")
        if not math.isclose(*model.get("prior_std", [1, 1])):
            raise ValueError("model.prior_std must be one number for a model given by its layers")
    if "slope" in model and model.get("activation") != "leaky_relu":
        raise ValueError('model.slope needs activation = "leaky_relu"')
    check_confidence(
        certify.get("delta", 0.025),
        certify.get("delta_mc", 0.01),
        certify.get("method", "monte_carlo"),
    )


def read_recipe(source: StrPath) -> Recipe:
    """A built-in recipe by name, or a TOML file."""
    known = built_in_recipes()
    path = known.get(str(source), Path(source))
    if not path.is_file():
        raise FileNotFoundError(
            f"{source} is neither a file nor one of the recipes "
            f"{', '.join(known)}.{checks.nearest(source, known)}"
        )
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        raw = tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"the recipe {path} is not TOML in UTF-8: {error}") from None
    files.check_version(path, raw.get("format_version", 1), FORMAT_VERSION)
    try:
        tables = _RECIPE("", raw)
        _check_together(tables)
        features = FeatureMap.from_specs(tables["features"]) if "features" in tables else None
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the recipe {path}, {error}") from None
    return Recipe(
        path.stem,
        text,
        2 ** tables["prior_bits"],
        {"name": "custom", **tables.get("data", {})},
        features,
        tables["model"],
        tables.get("learned_prior"),
        tables.get("fit", {}),
        tables.get("certify", {}),
    )
