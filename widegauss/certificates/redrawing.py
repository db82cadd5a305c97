"""What this process has certified so far, so that the luckiest of several results is not kept.

A repeat gets the same draws. Other models on the same rows are counted, for the certificate.
"""

import secrets
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.hashing import hash_tensors
from widegauss._utils.ranks import Ranks
from widegauss.data.examples import ROUNDED, Examples
from widegauss.data.row_sets import labelled_keys
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network

RowsKey = tuple[int, ...]
# For a method and a network's hash, on some rows: the seeds drawn so far.
_seeds: defaultdict[tuple[Hashable, RowsKey], list[int]] = defaultdict(list)
# For the same: the order in which the rows first came. Equal orders share one tensor.
_first_orders: dict[tuple[Hashable, RowsKey], Tensor] = {}
_orders: dict[str, Tensor] = {}
# For some rows and a loss: each prior that was certified on them, and its fixed models.
_tried: defaultdict[tuple[RowsKey, str], dict[Hashable, set[Hashable]]] = defaultdict(dict)


class RedrawWarning(UserWarning):
    """More models were certified on the same rows than the bound pays for."""


def _key(rows: Examples) -> RowsKey:
    """The same in any order and any dtype."""
    return len(rows), *rows.keys().sum(0).tolist()


def _of_first_process(value: Any, net: Network, ranks: Ranks) -> Any:
    return net.shards.gather(ranks.gather(value)[0])[0]


def fresh_seed(net: Network, ranks: Ranks) -> int:
    """From the operating system, and the same on every process."""
    return int(_of_first_process(secrets.randbits(63), net, ranks))


def given_seed(seed: int | None) -> int | None:
    return None if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)


def paid_seed(subject: Hashable, rows: Examples, attempts: int, net: Network, ranks: Ranks) -> int:
    """A fresh seed for each of the first `attempts` calls, and after those the last one again."""
    seeds = _seeds[subject, _key(rows)]
    if len(seeds) < attempts:
        seeds.append(secrets.randbits(63))
    return int(_of_first_process(seeds[:attempts][-1], net, ranks))


def in_first_order(subject: Hashable, rows: Examples, net: Network, ranks: Ranks) -> Examples:
    """A row's draws depend on its place, so a shuffle would otherwise give new ones."""
    by_content = labelled_keys(rows.row_keys, ROUNDED).argsort(stable=True)
    places = by_content.argsort()  # of each row, once they are sorted by content
    if (key := (subject, _key(rows))) not in _first_orders:
        _first_orders[key] = _orders.setdefault(hash_tensors({"places": places}), places)
    first = _of_first_process(_first_orders[key], net, ranks)
    return rows if first.equal(places) else rows.subset(by_content[first])


def prior_identity(net: Network) -> str:
    """The same for every posterior that is trained from one prior."""
    seals = {str(number): tensor.prior_seal for number, tensor in enumerate(gaussians(net))}
    return hash_tensors({**seals, "fixed": net.fixed_seal}, net.describe())


def count_tried(
    samples: Iterable[Examples], prior: Hashable, fixed: Hashable | None, loss: dict[str, Any]
) -> int:
    """Notes one more certificate, and returns the most models tried on any of these samples.

    A stochastic network's bound covers every posterior at once, so only priors count against it.
    Against the bound of a `fixed` model, each other fixed model counts too.
    """
    counts = []
    for rows in samples:
        priors = _tried[_key(rows), repr(loss)]
        priors.setdefault(prior, set()).update(() if fixed is None else [fixed])
        sizes = (1 if fixed is None else max(1, len(models)) for models in priors.values())
        counts.append(sum(sizes))
    return max(counts)


def forget() -> None:
    """Starts again as a new process would. For tests and simulations, which repeat on purpose."""
    for memory in (_seeds, _first_orders, _orders, _tried):
        memory.clear()
