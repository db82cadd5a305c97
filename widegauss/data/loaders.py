"""Which rows a Dataset or a DataLoader stands for, and whether they can be independent."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

# These draw from the whole data set, and differently in each epoch.
_DRAW_FROM_ALL = (data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)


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


def refuse_repeats(dataset: Any) -> None:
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


def independent_rows(loader: data.DataLoader[Any]) -> Any:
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


def _sampler(loader: data.DataLoader[Any]) -> Any:
    """What gives the row numbers: one at a time, or for a batch sampler of its own, in lists."""
    if type(loader.batch_sampler) is data.BatchSampler:
        return loader.batch_sampler.sampler
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def rows_read(loader: data.DataLoader[Any], *, in_any_epoch: bool = False) -> Any:
    """The rows that the sampler gives in one pass, repeats too; or all that it can ever give."""
    sampler = _sampler(loader)
    if isinstance(loader.dataset, data.IterableDataset) or type(sampler) is data.SequentialSampler:
        return loader.dataset
    if in_any_epoch and isinstance(sampler, _DRAW_FROM_ALL):
        return loader.dataset
    if type(sampler) is data.SubsetRandomSampler:
        return data.Subset(loader.dataset, sampler.indices)
    with torch.random.fork_rng([]), torch.device("cpu"):
        rows = [int(row) for drawn in sampler for row in np.atleast_1d(drawn)]
    return data.Subset(loader.dataset, sorted(rows))
