"""Labelled examples from tensors, arrays, a Dataset or a DataLoader, checked as they are read."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from widegauss._utils.hashing import raw_bytes

Batch = tuple[Tensor, Tensor]
_CHUNK_VALUES = 2**20


def as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold numbers")
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def checked(x: Tensor, y: Tensor, classes: int | None) -> Batch:
    if x.dim() < 2 or x.is_complex():
        raise ValueError(
            f"x has shape {tuple(x.shape)} and dtype {x.dtype}, but must be real, with shape "
            "(examples, ...)"
        )
    if y.shape != x.shape[:1]:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but x has {len(x)} examples, so it must be ({len(x)},)"
        )
    if y.is_floating_point() or y.is_complex():
        raise TypeError(f"y has dtype {y.dtype}, but labels must be integers")
    if x.is_floating_point() and x.numel() and not torch.stack(x.aminmax()).isfinite().all():
        raise ValueError("x holds NaN or infinity")
    y = y.long()
    if classes is not None and len(y):
        for label in map(int, y.aminmax()):
            if not 0 <= label < classes:
                raise ValueError(
                    f"y holds the label {label}, but with {classes} classes labels run from 0 "
                    f"to {classes - 1}"
                )
    return x, y


class Examples(data.Dataset[Batch]):
    """A fixed sequence of examples. `fetch` turns row numbers into a checked batch."""

    def __init__(self, count: int, fetch: Callable[[Tensor], Batch], *, in_memory: bool) -> None:
        if count == 0:
            raise ValueError("there are no examples")
        self.count, self.fetch, self.in_memory = count, fetch, in_memory

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        x, y = self.fetch(torch.tensor([range(self.count)[index]]))
        return x[0], y[0]

    def subset(self, rows: Tensor) -> "Examples":
        return Examples(
            len(rows), lambda chosen: self.fetch(rows[chosen]), in_memory=self.in_memory
        )

    def batches(
        self, size: int = 1024, part: int = 0, parts: int = 1
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """(first row, x, y) over part `part` of `parts`, at most `size` rows at a time."""
        size = max(1, min(size, _CHUNK_VALUES // max(1, self[0][0].numel())))
        begin, end = self.count * part // parts, self.count * (part + 1) // parts
        for first in range(begin, end, size):
            yield first, *self.fetch(torch.arange(first, min(first + size, end)))

    def sha256(self) -> str:
        """Of the values as float64 and the labels, in order."""
        inputs, labels = hashlib.sha256(), hashlib.sha256()
        for _, x, y in self.batches():
            inputs.update(raw_bytes(x.double()).data)
            labels.update(raw_bytes(y).data)
        return hashlib.sha256(inputs.digest() + labels.digest()).hexdigest()

    def keys(self) -> Tensor:
        """[examples, 2]: a hash of each input, whatever its dtype and shape, and its label."""
        keys = []
        for _, x, y in self.batches():
            rows = raw_bytes(x.float() + 0.0).reshape(len(x), -1)  # adding 0 turns -0 into 0
            hashes = b"".join(hashlib.sha256(row.data).digest()[:8] for row in rows)
            keys.append(
                torch.stack([torch.from_numpy(np.frombuffer(hashes, "<i8").copy()), y.cpu()], 1)
            )
        return torch.cat(keys)


def _origins(dataset: Any, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Which rows of which underlying data sets `rows` of `dataset` are."""
    if isinstance(dataset, data.Subset):
        below: Any = dataset.dataset
        yield from _origins(below, np.asarray(dataset.indices, np.int64)[rows] % len(below))
    elif isinstance(dataset, data.ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        for part, start, end in zip(dataset.datasets, starts, starts[1:], strict=False):
            yield from _origins(part, rows[(rows >= start) & (rows < end)] - start)
    else:
        yield id(dataset), rows


def _refuse_repeats(dataset: Any) -> None:
    if not isinstance(dataset, data.Subset | data.ConcatDataset):
        return
    sources: dict[int, list[np.ndarray]] = {}
    for source, rows in _origins(dataset, np.arange(len(dataset))):
        sources.setdefault(source, []).append(rows)
    for rows in map(np.concatenate, sources.values()):
        if len(np.unique(rows)) < len(rows):
            raise ValueError(
                "the data set resamples: it repeats rows, and repeats are not independent examples"
            )


def _loader_dataset(loader: data.DataLoader[Any]) -> Any:
    """The examples that one pass of `loader` stands for, each once, a dropped last batch too."""
    advice = "Pass the data set itself."
    if isinstance(loader.dataset, data.IterableDataset):
        return loader.dataset
    if type(loader.batch_sampler) is not data.BatchSampler:
        raise ValueError(
            f"the loader has its own batch_sampler, which may resample or drop examples. {advice}"
        )
    if loader.collate_fn is not data.default_collate:
        raise ValueError(
            f"the loader has its own collate_fn, which may mix or augment examples. {advice}"
        )
    sampler = loader.batch_sampler.sampler
    if type(sampler) is data.SubsetRandomSampler:
        return data.Subset(loader.dataset, sampler.indices)
    plain = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler and not sampler.replacement
    )
    if not plain or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        action = (
            "weights" if isinstance(sampler, data.WeightedRandomSampler) else "may repeat or drop"
        )
        raise ValueError(
            f"the loader resamples: its {type(sampler).__name__} {action} examples, "
            f"so they are not an independent sample. {advice}"
        )
    return loader.dataset


def _from_dataset(dataset: Any, classes: int | None, strict: bool) -> Examples:
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__len__"):
        raise ValueError(
            "the data set is a stream, which may repeat examples and cannot be read again: "
            "pass one with a length and indices"
        )

    def fetch(rows: Tensor) -> Batch:
        items = [dataset[row] for row in rows.tolist()]
        if not all(isinstance(item, tuple | list) and len(item) == 2 for item in items):
            raise ValueError("each item of the data set must be a pair (x, label)")
        x, y = (
            torch.stack([as_tensor(name, item[i]) for item in items]) for i, name in enumerate("xy")
        )
        return checked(x, y, classes)

    examples = Examples(len(dataset), fetch, in_memory=False)
    if strict:
        _refuse_repeats(dataset)
        probe = torch.linspace(
            0, len(dataset) - 1, min(len(dataset), 256), dtype=torch.float64
        ).long()
        if not all(map(torch.equal, fetch(probe), fetch(probe))):
            raise ValueError(
                "the data set augments: reading an example twice gave two results. Turn its "
                "random transforms off."
            )
    return examples


def as_examples(
    x: Any, y: Any = None, classes: int | None = None, *, strict: bool = True
) -> Examples:
    """With `strict`, refuses data that is visibly not an independent sample."""
    if isinstance(x, data.Dataset | data.DataLoader) and y is not None:
        raise TypeError(f"x is a {type(x).__name__}, which holds the labels, so y must be left out")
    if isinstance(x, Examples):
        fetch = x.fetch
        return Examples(len(x), lambda rows: checked(*fetch(rows), classes), in_memory=x.in_memory)
    if isinstance(x, data.DataLoader):
        x = _loader_dataset(x) if strict else x.dataset
    if type(x) is data.TensorDataset and len(x.tensors) == 2:
        x, y = x.tensors
    if y is None:
        if isinstance(x, Tensor | np.ndarray) or not (
            isinstance(x, data.Dataset) or hasattr(x, "__getitem__")
        ):
            raise TypeError(
                "y is missing: give labels, or a Dataset or DataLoader of (x, label) pairs"
            )
        return _from_dataset(x, classes, strict)
    inputs, labels = checked(as_tensor("x", x), as_tensor("y", y), classes)
    return Examples(len(inputs), lambda rows: (inputs[rows], labels[rows]), in_memory=True)
