"""Deep networks that are Gaussian given their lower layers (Clerico et al., AISTATS 2022)."""

from typing import Any

from torch import nn

from widegauss.data.examples import Examples, as_examples
from widegauss.data.tensors import REAL_OR_LABELS
from widegauss.nn.base import Features
from widegauss.nn.heads import Head
from widegauss.nn.network import Network


def declared_rows(name: str, rows: Any, real: bool = False) -> Examples | None:
    if isinstance(rows, str | bool):
        raise TypeError(f"{name} is {rows!r}, but must be (x, y), a Dataset, or None for no rows")
    if rows is None:
        return None
    x, y = (*rows, None)[:2] if isinstance(rows, tuple) else (rows, None)
    examples = as_examples(x, y, REAL_OR_LABELS)
    return examples.as_real() if real else examples


class DeepNet(Network):
    """A body, whose Gaussian layers are sampled and whose other tensors are frozen, under a head.

    `seen` is the data that the present weights saw, as (x, y) or a Dataset, before or after
    `features`; None says that they saw nothing of the sample to be certified. `held_out` is the
    rest of that sample, which must have been split at random. `head_was_learned` says that the
    head's means are a classifier too, and not a new head's.
    """

    def __init__(
        self,
        body: nn.Module,
        head: Head,
        *,
        seen: Any,
        held_out: Any = None,
        features: Features | None = None,
        head_was_learned: bool = False,
    ) -> None:
        if not isinstance(head, Head):
            raise TypeError(f"head is a {type(head).__name__}, but must be a GaussianHead")
        if seen is None and held_out is not None:
            raise ValueError(
                "held_out is the rest of the sample that `seen` came from, but seen is None"
            )
        seen, held_out = declared_rows("seen", seen), declared_rows("held_out", held_out)
        super().__init__(features, body, head)
        if seen is not None:
            self.prior.declare(seen, held_out, by_head=head_was_learned)
