"""Splitting a sample at random, and noticing a split that was not random."""

import math

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.tails import log_hypergeometric_tail
from widegauss.ops.sampling import Draws, Stream
from widegauss.reference.arguments import seed_tensor

LOG_LEVEL = math.log(1e-9)  # how seldom a test of the data may refuse an honest sample


def random_split(count: int, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """The numbers of the prior's rows and of the rest. It looks at no value and no label."""
    taken = math.floor(checks.probability("share", share) * count)
    if taken == 0:
        raise ValueError(f"a share of {share} of {count} examples leaves none for the prior")
    draws = Draws(seed_tensor(seed, torch.device("cpu")), 1)
    order = draws.normals(Stream.SPLIT, 1, count, torch.float64).flatten().argsort(stable=True)
    return order[:taken].sort().values, order[taken:].sort().values


def check_split_is_random(seen: Tensor, rest: Tensor) -> None:
    """Given the labels of two parts of one sample, refuses if a class is split too unevenly."""
    total = len(seen) + len(rest)
    labels, sizes = torch.cat([seen, rest]).unique(return_counts=True)
    in_seen = torch.bincount(torch.searchsorted(labels, seen.contiguous()), minlength=len(labels))
    for label, size, count in zip(labels.tolist(), sizes.tolist(), in_seen.tolist(), strict=True):
        too_few = log_hypergeometric_tail(count, len(seen), size, total)
        too_many = log_hypergeometric_tail(size - count, len(rest), size, total)
        if min(too_few, too_many) < LOG_LEVEL - math.log(2 * len(labels)):
            raise ValueError(
                f"the split is not random: class {label} is {count / len(seen):.1%} of the rows "
                f"that the prior saw, and {(size - count) / len(rest):.1%} of the rest. The rest "
                "is then no sample of the data's distribution: shuffle the rows before splitting"
            )
