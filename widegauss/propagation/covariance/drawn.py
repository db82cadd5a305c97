"""The covariance of real draws.

A pair gives y+ and y- at opposite noises. With the even part e = (y+ + y-) / 2 and the odd part
o = (y+ - y-) / 2, exactly M = E[e] and Q = E[o o^T] + Cov(e). The first term is nearly the closed
form's linear one, which sampling is slow to find. The second is small, so a few pairs find it.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.covariance.base import Covariance, Moments
from widegauss.propagation.covariance.gradients import Chunks, with_gradients
from widegauss.propagation.model.model import Model, Tensors

_COPIES = 12  # of the outputs, that a check holds for each pair


def even_and_odd(pairs: Tensor) -> tuple[Tensor, Tensor]:
    plus, minus = pairs.unbind(1)
    return (plus + minus) / 2, (plus - minus) / 2


def _pairs(title: str, numbers: range, directions: Tensors, model: Model) -> Chunks:
    with model.progress(f"propagate: {title}", len(numbers)) as advance:
        for number in numbers:
            noise = model.noise(number, directions)
            plus = model.perturbed(number, noise)
            minus = model.perturbed(number, noise, -1) if model.noises else plus
            yield number, [torch.stack([plus, minus])]
            advance(1)


class Drawn(Covariance[Moments]):
    """Its moments are those of all the pairs that have been asked for."""

    def __init__(self, model: Model, directions: Tensors | None = None) -> None:
        super().__init__(model, directions)
        self._kept: list[Tensor] = []

    def pairs(self, count: int) -> Tensor:
        """[count, 2, B, q]: the first pairs, with no gradients."""
        plain = self.model.plain
        what = f"{count:,} pairs of {plain.numel():,} outputs (pass fewer examples)"
        checks.fits_in_memory(what, _COPIES * count * plain.nbytes, plain.device)
        missing = _pairs(
            "pairs of draws", range(len(self._kept), count), self.directions, self.model
        )
        self._kept += [pair.detach() for _, (pair,) in missing]
        return torch.stack(self._kept[:count])

    def even_and_odd(self, least_pairs: int = 2) -> tuple[Tensor, Tensor, Tensor]:
        """M, the even parts less M, and the odd parts. The parts are [B, q, pairs]."""
        n = max(least_pairs, len(self._kept))
        again = partial(_pairs, "gradients of draws", range(n), {})
        (pairs,) = with_gradients(self.model, again, [self.pairs(n)])
        is_masked = pairs[0, 0].isinf()
        even, odd = even_and_odd(pairs.masked_fill(is_masked, 0))
        M = even.mean(0)
        return M.where(~is_masked, pairs[0, 0]), (even - M).permute(1, 2, 0), odd.permute(1, 2, 0)

    def blocks(self) -> Moments:
        return _outer_products(*self.even_and_odd())

    def diagonal(self) -> Moments:
        (M, even, odd), n = self.even_and_odd(), len(self._kept)
        return Moments(M, odd.square().sum(2) / n, even.square().sum(2) / (n - 1))

    def joint(self) -> Moments:
        return _outer_products(*(each.flatten(0, 1)[None] for each in self.even_and_odd()))

    @staticmethod
    def _draw(model: Model, numbers: range, mean: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        for place, number in enumerate(numbers):
            yield slice(None), slice(place, place + 1), (model.draw(number) - mean)[..., None]


def _outer_products(mean: Tensor, even: Tensor, odd: Tensor) -> Moments:
    n = odd.shape[2]
    return Moments(mean, odd @ odd.mT / n, even @ even.mT / (n - 1))
