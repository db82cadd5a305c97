"""Labelled examples from tensors, arrays, a Dataset or a DataLoader, checked as they are read."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from widegauss._utils.hashing import raw_bytes
from widegauss.data import loaders
from widegauss.data.tensors import (
    REAL_OR_LABELS,
    UNKNOWN,
    Batch,
    Targets,
    as_labels,
    as_tensor,
    checked,
    input_and_label,
)

__all__ = ["UNKNOWN", "Batch", "Examples", "as_examples", "as_tensor", "checked"]

ROUNDED, LABEL, EXACT = range(3)  # the columns of `Examples.row_keys`
_CHUNK_VALUES = 2**20
_PROBED_ROWS = 256


def row_numbers(*span: int) -> Tensor:
    """`torch.arange`. Row numbers stay on the CPU, whatever the default device."""
    return torch.arange(*span, device="cpu")


def _hashes(x: Tensor) -> Tensor:
    rows = raw_bytes(x + 0.0).reshape(len(x), -1)  # adding 0 turns -0 into 0
    hashes = b"".join(hashlib.sha256(row.data).digest()[:8] for row in rows)
    return torch.from_numpy(np.frombuffer(hashes, "<i8").copy())


def _keys(x: Tensor, y: Tensor) -> Tensor:
    x = x.cpu().reshape(len(x), -1)
    rounded = _hashes(x.float())
    exact = rounded.clone()
    if x.element_size() > 2 and x.dtype != torch.float32:
        finer = ((x.float().double() != x.double()) & ~x.isnan()).any(1)
        if finer.any():
            exact[finer] = _hashes(x[finer].double())
    if y.is_floating_point():  # a hash that no label can equal
        y = UNKNOWN - 1 - (_hashes(y.cpu().float()) & (2**62 - 1))
    return torch.stack([rounded, y.cpu(), exact], 1)


class Examples(data.Dataset[Batch]):
    """A fixed sequence of examples. `fetch` turns row numbers into a checked batch."""

    # The same rows of a table, with a code for each text that the network's schema leaves out.
    with_all_texts: "Examples | None" = None

    def __init__(
        self, count: int, fetch: Callable[[Tensor], Batch], *, in_memory: bool, table: bool = False
    ) -> None:
        if count == 0:
            raise ValueError("there are no examples")
        self.count, self.fetch, self.in_memory, self.table = count, fetch, in_memory, table

    @classmethod
    def of_table(cls, x: Any, y: Any, with_all_texts: Any = None) -> "Examples":
        """Rows in which NaN stands for an empty cell, and `UNKNOWN` for a class with no output."""
        cells, labels = checked(as_tensor("x", x), as_labels(y), None, table=True)
        cells = cells.double().masked_fill(cells.isnan(), torch.nan)  # one bit pattern, for hashes
        made = cls(len(cells), lambda rows: (cells[rows], labels[rows]), in_memory=True, table=True)
        if with_all_texts is not None:
            made.with_all_texts = cls.of_table(with_all_texts, y)
        return made

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        row = range(self.count)[index]
        x, y = self.fetch(row_numbers(row, row + 1))
        return x[0], y[0]

    def _with(self, count: int, fetch: Callable[[Tensor], Batch]) -> "Examples":
        return Examples(count, fetch, in_memory=self.in_memory, table=self.table)

    def subset(self, rows: Tensor) -> "Examples":
        part = self._with(len(rows), lambda chosen: self.fetch(rows[chosen]))
        if "row_keys" in vars(self):
            part.row_keys = self.row_keys[rows]
        if self.with_all_texts is not None:
            part.with_all_texts = self.with_all_texts.subset(rows)
        return part

    def mapped(self, function: Callable[[Tensor, Tensor], Batch]) -> "Examples":
        return self._with(self.count, lambda rows: function(*self.fetch(rows)))

    def with_targets(self, targets: Targets) -> "Examples":
        """The same rows, whose labels or real targets are checked as they are read."""
        same = self.mapped(functools.partial(checked, targets=targets, table=self.table))
        same.with_all_texts = self.with_all_texts
        return same

    def spread(self, most: int) -> Batch:
        """A few rows, evenly spread."""
        count = min(self.count, most)
        return self.fetch(row_numbers(count) * self.count // count)

    def batches(
        self, size: int = 1024, part: int = 0, parts: int = 1
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """(first row, x, y) over part `part` of `parts`, at most `size` rows at a time."""
        size = max(1, min(size, _CHUNK_VALUES // max(1, self[0][0].numel())))
        begin, end = self.count * part // parts, self.count * (part + 1) // parts
        for first in range(begin, end, size):
            yield first, *self.fetch(row_numbers(first, min(first + size, end)))

    def is_repeatable(self) -> bool:
        """Whether reading some of the rows twice gives the same."""
        if self.in_memory:
            return True
        return all(map(torch.equal, self.spread(_PROBED_ROWS), self.spread(_PROBED_ROWS)))

    def sha256(self) -> str:
        """Of the values as float64 and the labels, in order."""
        inputs, labels = hashlib.sha256(), hashlib.sha256()
        for _, x, y in self.batches():
            inputs.update(raw_bytes(x.double()).data)
            labels.update(raw_bytes(y).data)
        return hashlib.sha256(inputs.digest() + labels.digest()).hexdigest()

    @functools.cached_property
    def row_keys(self) -> Tensor:
        """[examples, 3]: a hash of each input in float32, its label, and a hash of its exact value.

        Neither hash depends on dtype or shape, and they are equal where float32 holds the row.
        """
        return torch.cat([_keys(x, y) for _, x, y in self.batches()])

    def keys(self) -> Tensor:
        """[examples, 2]: the float32 hash and the label. Saved models and votes depend on them."""
        return self.row_keys[:, :EXACT]

    def labels(self) -> Tensor:
        """For real targets, a hash of each, which is below `UNKNOWN`."""
        return self.row_keys[:, LABEL]

    @property
    def has_real_targets(self) -> bool:
        return self[0][1].is_floating_point()

    def as_real(self) -> "Examples":
        """With whole numbers as real targets too."""
        return self.mapped(lambda x, y: (x, y.double()))

    def first_targets(self) -> Tensor:
        return torch.cat([y.reshape(len(y), -1)[:, 0].cpu() for _, _, y in self.batches()])

    def with_labels(self) -> "Examples":
        """For the audit, the quarters of the first real target stand for classes."""
        if not self.has_real_targets:
            return self
        edges = quartiles(self.first_targets())
        return self.mapped(lambda x, y: (x, (y.reshape(len(y), -1)[:, :1].cpu() > edges).sum(1)))


def quartiles(values: Tensor) -> Tensor:
    return values.sort().values[row_numbers(1, 4) * len(values) // 4]


def _stacked(items: list[Any]) -> Batch:
    inputs, labels = zip(*map(input_and_label, items), strict=True)
    if len(shapes := {tuple(x.shape) for x in inputs}) > 1:
        raise ValueError(
            f"the rows of the data set have the shapes {min(shapes)} and {max(shapes)}: pad or "
            "resize them to one"
        )
    return torch.stack(inputs), torch.stack(labels)


def _from_dataset(
    dataset: Any, targets: Targets, strict: bool, collate: Callable[..., Any] = _stacked
) -> Examples:
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise ValueError(
            "the data set is a stream, which may repeat examples and cannot be read again: "
            "pass one with a length and indices"
        )

    def fetch(rows: Tensor) -> Batch:
        batch = collate([dataset[row] for row in rows.tolist()])
        return checked(*input_and_label(batch), targets)

    examples = Examples(len(dataset), fetch, in_memory=False)
    if strict:
        loaders.refuse_repeats(dataset)
        if not examples.is_repeatable():
            raise ValueError(
                "the data set augments: reading an example twice gave two results. Turn its "
                "random transforms off."
            )
    return examples


def from_loader(
    loader: data.DataLoader[Any], targets: Targets, *, in_any_epoch: bool = False
) -> Examples:
    """What the loader gives, through its own sampler and `collate_fn`."""
    rows = loaders.rows_read(loader, in_any_epoch=in_any_epoch)
    if loader.batch_sampler is None or loader.collate_fn is data.default_collate:
        return as_examples(rows, None, targets, strict=False)
    return _from_dataset(rows, targets, False, loader.collate_fn)


def as_examples(x: Any, y: Any = None, targets: Targets = None, *, strict: bool = True) -> Examples:
    """With `strict`, refuses data that is visibly not an independent sample."""
    if isinstance(x, data.Dataset | data.DataLoader) and y is not None:
        raise TypeError(f"x is a {type(x).__name__}, which holds the labels, so y must be left out")
    if isinstance(x, Examples):
        return x.with_targets(REAL_OR_LABELS if targets is None else targets)
    if isinstance(x, data.DataLoader):
        if not strict:
            return from_loader(x, targets)
        x = loaders.independent_rows(x)
    if type(x) is data.TensorDataset and len(x.tensors) == 2:
        x, y = x.tensors
    elif y is None and isinstance(x, Mapping):
        x, y = input_and_label(x)
    if y is None:
        is_array = isinstance(x, Tensor | np.ndarray) or hasattr(x, "columns")
        if is_array or not (isinstance(x, data.Dataset) or hasattr(x, "__getitem__")):
            raise TypeError(
                "y is missing: give labels, or a Dataset or DataLoader of (x, label) pairs"
            )
        return _from_dataset(x, targets, strict)
    inputs, labels = checked(as_tensor("x", x), as_labels(y), targets)
    return Examples(len(inputs), lambda rows: (inputs[rows], labels[rows]), in_memory=True)
