"""Reads a recipe, and checks all of it before anything is trained."""

import dataclasses
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from widegauss._utils import checks, files
from widegauss._utils.writing import StrPath
from widegauss.features.feature_map import FeatureMap

FORMAT_VERSION = 1
Table = dict[str, Any]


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

    @property
    def is_table(self) -> bool:
        return bool(self.data["name"] == "table")

    def with_flags(self, **flags: Any) -> "Recipe":
        """With the command line's values for some keys. None leaves a key as it is."""
        given = {key: value for key, value in flags.items() if value is not None}
        of_certify = ("single", "by_class", "assume_independent")
        certify = {key: given.pop(key) for key in of_certify if key in given}
        weights = {"class_weight": given.pop("class_weight")} if "class_weight" in given else {}
        if given and not self.is_table:
            raise ValueError(
                f"--{next(iter(given))} is for a table, which needs the recipe `table`, or one "
                'with data.name = "table"'
            )
        has_prior = self.is_table or self.learned_prior is not None
        return dataclasses.replace(
            self,
            data=self.data | given,
            learned_prior=(self.learned_prior or {}) | weights if has_prior else None,
            fit=self.fit | weights,
            certify=self.certify | certify,
        )


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def _checked_text(path: Path) -> tuple[str, Table]:
    """A user's recipe, and the keys that it sets."""
    from widegauss.cli.recipes.schema import checked_keys

    try:
        text = path.read_text("utf-8-sig")
        raw = tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"the recipe {path} is not TOML in UTF-8: {error}") from None
    files.check_version(path, raw.get("format_version", 1), FORMAT_VERSION)
    try:
        return text, checked_keys(raw)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the recipe {path}, {error}") from None


def read_recipe(source: StrPath) -> Recipe:
    """A built-in recipe by name, or a TOML file."""
    known = built_in_recipes()
    path = known.get(str(source), Path(source))
    if not path.is_file():
        raise FileNotFoundError(
            f"{source} is neither a file nor one of the recipes "
            f"{', '.join(known)}.{checks.nearest(source, known)}"
        )
    if path.read_bytes() in map(Path.read_bytes, known.values()):
        # The tests check these, so they and their run folders need no pydantic.
        text = path.read_text("utf-8")
        tables = tomllib.loads(text)
    else:
        text, tables = _checked_text(path)
    try:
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
