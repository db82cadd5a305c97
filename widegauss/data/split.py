"""Splitting a sample at random: by rows, or by groups such as a patient's visits."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.text import name_key
from widegauss.data.examples import EXACT, Examples
from widegauss.data.row_sets import labelled_keys
from widegauss.ops.arguments import seed_tensor
from widegauss.ops.sampling import Draws, Stream


def random_split(count: int, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """The numbers of the prior's rows and of the rest. It looks at no value and no label."""
    taken = math.floor(checks.probability("share", share) * count)
    if taken == 0:
        raise ValueError(f"a share of {share} of {count} examples leaves none for the prior")
    draws = Draws(seed_tensor(seed, torch.device("cpu")), 1)
    order = draws.normals(Stream.SPLIT, 1, count, torch.float64).flatten().argsort(stable=True)
    return order[:taken].sort().values, order[taken:].sort().values


def group_numbers(groups: Any, rows: int) -> Tensor:
    """Each row's group, numbered in order of appearance. Case and spacing make no difference."""
    import pandas as pd  # only here, so that importing widegauss does not load it

    values = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups has shape {values.shape}, but must name a group for each of the {rows:,} rows"
        )
    places, distinct = pd.factorize(values.reshape(rows))
    names = np.array([*map(name_key, distinct), ""], dtype=object)[places]
    if (names == "").any():
        first = (names == "").argmax()
        row = groups.index[first] if isinstance(groups, pd.Series) else first
        raise ValueError(f"row {row} has no group: name one, which may be its own")
    return torch.from_numpy(pd.factorize(names)[0]).long()


def one_of_each(examples: Examples, groups: Tensor) -> Examples:
    """A row of each group, picked by the group's content. The groups stay in their order."""
    hashes, sizes = labelled_keys(examples.row_keys, EXACT), groups.bincount()
    picks = torch.zeros_like(sizes).index_add_(0, groups, hashes >> 32) % sizes
    rows = torch.from_numpy(np.lexsort([hashes.numpy(), groups.numpy()]))
    return examples.subset(rows[sizes.cumsum(0) - sizes + picks])


@dataclass(frozen=True)
class Split:
    """A random `share` of the rows goes to the prior, or of the `groups`, each with its rows."""

    share: float
    seed: int
    groups: Tensor | None = None  # as `group_numbers` gives them

    def rows(self, count: int) -> tuple[Tensor, Tensor]:
        """The numbers of the prior's rows and of the rest, among `count` rows."""
        if self.groups is None:
            return random_split(count, self.share, self.seed)
        groups = int(self.groups.max()) + 1
        if self.share * groups < 1:
            raise ValueError(
                f"a share of {self.share} of the groups, which number {groups}, leaves none for "
                "the prior"
            )
        in_prior = torch.isin(self.groups, random_split(groups, self.share, self.seed)[0])
        return in_prior.nonzero()[:, 0], (~in_prior).nonzero()[:, 0]

    def prior_groups(self) -> Tensor | None:
        """The group of each of the prior's rows."""
        return None if self.groups is None else self.groups[self.rows(len(self.groups))[0]]
