"""The table that a recipe trains on, split and coded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from widegauss._utils.text import as_text, name_key
from widegauss._utils.writing import StrPath
from widegauss.cli.recipes.recipe import Recipe
from widegauss.data.examples import Examples
from widegauss.data.readers import sources
from widegauss.data.split import Split, group_numbers
from widegauss.tables.coding import find_column
from widegauss.tables.columns import learn_columns
from widegauss.tables.csv_file import TableFile
from widegauss.tables.doubts import STRICT, Doubts
from widegauss.tables.schema import Schema, learn_classes, numbered


@dataclass(frozen=True)
class LabelledTable:
    inputs: pd.DataFrame
    labels: pd.Series
    separator: str | None = None  # None for arrays, which hold no text

    def rows(self, numbers: Tensor) -> "LabelledTable":
        places = numbers.numpy()
        return LabelledTable(self.inputs.iloc[places], self.labels.iloc[places], self.separator)

    def coded(self, schema: Schema, *, to_certify: bool = False) -> Examples:
        labels = schema.code_labels(self.labels)
        decimal = None if self.separator is None else schema.decimal_in(self.inputs, self.separator)
        codes = schema.code(self.inputs, decimal)
        audited = schema.with_all_texts(self.inputs, codes) if to_certify else None
        return Examples.of_table(codes, labels, audited)

    def groups(self, name: str | None) -> Tensor | None:
        if name is None:
            return None
        return group_numbers(find_column(self.inputs, name), len(self.inputs))


@dataclass(frozen=True)
class SplitTable:
    schema: Schema
    examples: Examples
    test: Examples | None
    split: Split


def _of_arrays(x: np.ndarray, y: np.ndarray, target: str) -> LabelledTable:
    if y.size != len(x):
        raise ValueError(f"y has shape {y.shape}, but must have one label for each row")
    return LabelledTable(numbered(x), pd.Series(y.reshape(-1), name=target))


def read_labelled(
    path: StrPath | None, target: str | None, doubts: Doubts = STRICT
) -> Sequence[LabelledTable]:
    """The training rows, then the test ones if there are any."""
    if path is None:
        raise ValueError("this recipe has no data of its own: pass --data")
    if sources.holds_arrays(path):
        splits = sources.training_splits("custom", path)
        return [_of_arrays(x, y, target or "label") for x, y in splits]
    if target is None:
        raise ValueError(f"pass --target, with the name of the column of {path} to predict")
    file = TableFile.open(path, [target], doubts)
    frame = file.read()
    labels = find_column(frame, target)
    if len(frame.columns) == 1:
        raise ValueError(f"{path} has no column but the target to predict it from")
    return [LabelledTable(frame.drop(columns=labels.name), labels, file.separator)]


def _without(table: LabelledTable, names: Sequence[str]) -> pd.DataFrame:
    """Its inputs, less the columns of those names."""
    if name_key(table.labels.name) in map(name_key, names):
        raise ValueError(f"{table.labels.name!r} is the target, so it is not for --drop or --group")
    inputs = table.inputs.drop(columns=[find_column(table.inputs, name).name for name in names])
    if inputs.columns.empty:
        raise ValueError("--drop and --group leave no column to predict the target from")
    return inputs


def recipe_table(recipe: Recipe, path: StrPath | None) -> SplitTable:
    options, prior = recipe.data, recipe.learned_prior or {}
    table, *test = read_labelled(path, options.get("target"), Doubts(options.get("allow", ())))
    group, share, seed = options.get("group"), prior.get("share", 0.5), prior.get("seed", 0)
    inputs = _without(table, [*options.get("drop", ()), *([] if group is None else [group])])
    split = Split(share, seed, table.groups(group))
    prior_rows, _ = split.rows(len(inputs))
    seen = table.rows(prior_rows)
    if "classes" in options:
        classes = [as_text(name) for name in options["classes"]]
        if len(set(classes)) < max(2, len(classes)):
            raise ValueError(f"the classes are {classes}, but must be two or more distinct names")
    else:
        classes = learn_classes(seen.labels)
    # A column may be named as text and also be left out.
    text = [
        name for name in options.get("text", ()) if find_column(seen.inputs, name).name in inputs
    ]
    own_inputs = inputs.iloc[prior_rows.numpy()]
    columns = learn_columns(own_inputs, text, options.get("dates"), split.prior_groups())
    schema = Schema(columns, str(table.labels.name), classes, options.get("decimal"), group)
    if table.separator is not None:
        schema = schema.with_decimal_of(seen.inputs, table.separator)
    examples = table.coded(schema, to_certify=True)
    return SplitTable(schema, examples, test[0].coded(schema) if test else None, split)
