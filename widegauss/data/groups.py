"""Rows that belong together, such as the visits of one patient."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widegauss.data.cells import name_key
from widegauss.data.split import random_split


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


def first_rows(numbers: Tensor) -> Tensor:
    """The first row of each group, in the order of the rows."""
    return torch.from_numpy(np.unique(numbers.numpy(), return_index=True)[1]).sort().values


@dataclass(frozen=True)
class GroupSplit:
    """A random `share` of the groups goes to the prior, each with all its rows."""

    numbers: Tensor  # as `group_numbers` gives them
    share: float
    seed: int

    def rows(self) -> tuple[Tensor, Tensor]:
        """The numbers of the prior's rows and of the rest."""
        count = int(self.numbers.max()) + 1
        if self.share * count < 1:
            raise ValueError(
                f"a share of {self.share} of the groups, which number {count}, leaves none for the "
                "prior"
            )
        in_prior = torch.isin(self.numbers, random_split(count, self.share, self.seed)[0])
        return in_prior.nonzero()[:, 0], (~in_prior).nonzero()[:, 0]
