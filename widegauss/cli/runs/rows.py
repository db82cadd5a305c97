"""New rows for a finished run, in any format that training takes. Memory stays flat in them."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from widegauss._utils.writing import StrPath
from widegauss.cli.recipes import Recipe
from widegauss.data.examples import Examples
from widegauss.data.readers import sources
from widegauss.data.readers.stored import StoredArray
from widegauss.data.tensors import Batch, as_tensor, checked
from widegauss.nn import SingleNet, TableEncoder
from widegauss.tables.coding import find_column
from widegauss.tables.csv_file import TableFile
from widegauss.tables.doubts import ALLOWABLE, Doubts
from widegauss.tables.schema import Schema, numbered
from widegauss.tables.unknown import UnknownTexts

Chunk = tuple[np.ndarray, np.ndarray | None]  # inputs, and labels if they were asked for


@dataclass(frozen=True)
class NewRows:
    net: SingleNet
    recipe: Recipe
    path: StrPath
    decimal: str | None = None
    allowed: Collection[str] = ()

    def inputs(self) -> Iterator[Tensor]:
        return (as_tensor("x", x) for x, _ in self._chunks(labelled=False))

    def examples(self) -> Examples:
        inputs, labels = StoredArray.of([]), StoredArray.of([])
        for x, y in self._chunks(labelled=True):
            assert y is not None
            inputs.append(x)
            labels.append(y)
        table = isinstance(self.net.scaler, TableEncoder)

        def fetch(rows: Tensor) -> Batch:
            x, y = (torch.from_numpy(array[rows.numpy()]) for array in (inputs, labels))
            return checked(x, y, None, table=table)

        return Examples(len(inputs), fetch, in_memory=False, table=table)

    def groups(self) -> pd.Series | None:
        """Each row's group, if the run was trained on groups."""
        scaler = self.net.scaler
        name = scaler.schema.get("group") if isinstance(scaler, TableEncoder) else None
        if name is None:
            return None
        if sources.holds_arrays(self.path):
            raise ValueError(f"the run counts groups, so it needs a table with the column {name!r}")
        file = TableFile.open(self.path, [name], Doubts(ALLOWABLE))  # `examples` raises the doubts
        return pd.concat(find_column(frame, name) for frame in file.chunks())

    def _chunks(self, *, labelled: bool) -> Iterator[Chunk]:
        if not isinstance(self.net.scaler, TableEncoder):
            return self._arrays(labelled)
        schema = Schema.from_spec(self.net.scaler.schema)
        if self.decimal is not None:
            schema = dataclasses.replace(schema, decimal=self.decimal, separator=None)
        read = self._arrays_as_table if sources.holds_arrays(self.path) else self._table
        return read(schema, labelled)

    def _stored(self, labelled: bool) -> Iterator[Chunk]:
        """The test split, if there are two."""
        splits = sources.open_splits(self.recipe.data["name"], self.path)
        split = "test" if "test" in splits else "train"
        labels = sources.labels_of(splits, split, self.path) if labelled else None
        if not len(splits[split][0]):
            raise ValueError(f"{self.path} has no rows")
        first = 0
        for x in splits[split][0].chunks():
            yield x, None if labels is None else labels[first : first + len(x)]
            first += len(x)

    def _arrays(self, labelled: bool) -> Iterator[Chunk]:
        shape = tuple(self.net.input_shape)
        for x, y in self._stored(labelled):
            flat = x.ndim == 2 or len(shape) == 1
            squeezed = [size for size in x.shape[1:] if size > 1] == [n for n in shape if n > 1]
            if x[0].size != math.prod(shape) or not (flat or squeezed):
                raise ValueError(
                    f"the rows of {self.path} have shape {x.shape[1:]}, but the run's have {shape}"
                )
            given = np.zeros(len(x), np.int64) if y is None else y
            inputs, labels = sources.as_batch(x.reshape(-1, *shape), given)
            if "positive" in self.recipe.data:
                labels = sources.is_positive(labels, self.recipe.data["positive"])
            yield inputs.numpy(), labels.numpy()

    def _arrays_as_table(self, schema: Schema, labelled: bool) -> Iterator[Chunk]:
        unknown = UnknownTexts(schema)
        for x, y in self._stored(labelled):
            frame = numbered(x, [column.name for column in schema.columns])
            frame.index += unknown.rows
            unknown.add(frame, codes := schema.code(frame))
            if y is not None:
                y = schema.code_labels(
                    pd.Series(y.reshape(len(x)), frame.index, name=schema.target)
                )
            yield codes, y
        unknown.check(self.allowed)

    def _table(self, schema: Schema, labelled: bool) -> Iterator[Chunk]:
        needed = [column.name for column in schema.columns if column.needed]
        file = TableFile.open(self.path, [*needed, schema.target], schema.doubts(self.allowed))
        decimal, unknown = None, UnknownTexts(schema)
        for frame in file.chunks(keep_empty=not labelled):
            decimal = schema.decimal_in(frame, file.separator, decimal)
            labels = schema.code_labels(find_column(frame, schema.target)) if labelled else None
            unknown.add(frame, codes := schema.code(frame, decimal))
            yield codes, labels
        unknown.check(self.allowed)
