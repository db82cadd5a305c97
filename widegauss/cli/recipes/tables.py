"""The table that a recipe trains on, split and coded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from widegauss._utils.files import StrPath
from widegauss.cli.recipes.recipe import Recipe
from widegauss.data import sources
from widegauss.data.cells import as_text
from widegauss.data.examples import Examples
from widegauss.data.schema import Schema, find_column, learn_classes, learn_columns, numbered
from widegauss.data.split import random_split
from widegauss.data.table import TableFile


@dataclass(frozen=True)
class LabelledTable:
    inputs: pd.DataFrame
    labels: pd.Series
    separator: str | None = None  # None for arrays, which hold no text

    def rows(self, numbers: Tensor) -> "LabelledTable":
        places = numbers.numpy()
        return LabelledTable(self.inputs.iloc[places], self.labels.iloc[places], self.separator)

    def decimal(self, schema: Schema) -> str | None:
        return None if self.separator is None else schema.decimal_in(self.inputs, self.separator)

    def coded(self, schema: Schema, decimal: str | None = None) -> Examples:
        labels = schema.code_labels(self.labels)
        return Examples.of_table(schema.code(self.inputs, decimal or self.decimal(schema)), labels)


@dataclass(frozen=True)
class SplitTable:
    schema: Schema
    examples: Examples
    seen: Examples
    held_out: Examples
    test: Examples | None


def _of_arrays(x: np.ndarray, y: np.ndarray, target: str) -> LabelledTable:
    if y.size != len(x):
        raise ValueError(f"y has shape {y.shape}, but must have one label for each row")
    return LabelledTable(numbered(x), pd.Series(y.reshape(-1), name=target))


def read_labelled(path: StrPath | None, target: str | None) -> Sequence[LabelledTable]:
    """The training rows, then the test ones if there are any."""
    if path is None:
        raise ValueError("this recipe has no data of its own: pass --data")
    if sources.holds_arrays(path):
        splits = sources.training_splits("custom", path)
        return [_of_arrays(x, y, target or "label") for x, y in splits]
    if target is None:
        raise ValueError(f"pass --target, with the name of the column of {path} to predict")
    file = TableFile.open(path, [target])
    frame = file.read()
    labels = find_column(frame, target)
    if len(frame.columns) == 1:
        raise ValueError(f"{path} has no column but the target to predict it from")
    return [LabelledTable(frame.drop(columns=labels.name), labels, file.separator)]


def recipe_table(recipe: Recipe, path: StrPath | None) -> SplitTable:
    options, prior = recipe.data, recipe.learned_prior or {}
    table, *test = read_labelled(path, options.get("target"))
    prior_rows, rest = random_split(
        len(table.labels), prior.get("share", 0.5), prior.get("seed", 0)
    )
    seen = table.rows(prior_rows)
    if "classes" in options:
        classes = [as_text(name) for name in options["classes"]]
        if len(set(classes)) < max(2, len(classes)):
            raise ValueError(f"data.classes is {classes}, but must be two or more distinct names")
    else:
        classes = learn_classes(seen.labels)
    columns = learn_columns(seen.inputs, options.get("text", ()))
    schema = Schema(columns, str(table.labels.name), classes, options.get("decimal"))
    # The other rows settle the decimal mark only where it makes no difference to the prior's.
    examples = table.coded(schema, seen.decimal(schema))
    return SplitTable(
        schema,
        examples,
        examples.subset(prior_rows),
        examples.subset(rest),
        test[0].coded(schema) if test else None,
    )
