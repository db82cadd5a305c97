"""The covariance of real draws.

A pair gives y+ and y- at opposite noises. With the even part e = (y+ + y-) / 2 and the odd part
o = (y+ - y-) / 2, exactly M = E[e] and Q = E[o o^T] + Cov(e). The first term is nearly the closed
form's linear one, which sampling is slow to find. The second is small, so a few pairs find it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.covariance.base import Covariance, Drawing, Moments
from widegauss.propagation.covariance.gradients import Chunks, check_slopes, with_gradients
from widegauss.propagation.model.model import Model, Tensors
from widegauss.propagation.model.sampler import Sampler
from widegauss.propagation.noise.forms import COMMON

_COPIES = 12  # of the outputs, that a check holds for each pair


def even_and_odd(pairs: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """About the plain outputs `centre`, so that a masked one, such as -1e9, gives exact zeros."""
    plus, minus = ((pairs - centre) / 2).where(centre.isfinite(), 0).unbind(1)
    return plus + minus, plus - minus


def _pairs(sampler: Sampler, groups: Sequence[range], directions: Tensors, model: Model) -> Chunks:
    title = "gradients of draws" if model.differentiable else "pairs of draws"
    with model.progress(f"propagate: {title}", sum(map(len, groups))) as advance:
        for group in groups:
            places = slice(group.start, group.stop)
            if group.stop <= len(directions.get(COMMON, ())):
                noise = {name: stacked[places] for name, stacked in directions.items()}
            else:
                noise = model.noise(group)
            plus = sampler.outputs(model, group, noise)
            minus = sampler.outputs(model, group, noise, -1) if model.noises else plus
            yield places, [torch.stack([plus, minus], 1)]
            advance(len(group))


def _samples(
    sampler: Sampler, model: Model, numbers: range, mean: Tensor
) -> Iterator[tuple[slice, slice, Tensor]]:
    for group, outputs in sampler.draws(model, numbers):
        places = slice(group.start - numbers.start, group.stop - numbers.start)
        yield slice(None), places, (outputs - mean).permute(1, 2, 0)


class Drawn(Covariance[Moments]):
    """Its moments are those of all the pairs that have been asked for. Their gradients are checked
    in the examples that `may_jump`."""

    def __init__(self, model: Model, directions: Tensors | None = None) -> None:
        super().__init__(model, directions)
        self._kept = model.plain.new_empty(0, 2, *model.plain.shape)
        self._groups: list[range] = []
        self.may_jump = model.plain.new_zeros(1, dtype=torch.bool)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler.of(self.model)

    def pairs(self, least: int) -> Tensor:
        """[at least so many, 2, B, q], with no gradients."""
        plain = self.model.plain
        if groups := list(self.sampler.groups(range(len(self._kept), least))):
            what = f"{least:,} pairs of {plain.numel():,} outputs (pass fewer examples)"
            checks.fits_in_memory(what, _COPIES * least * plain.nbytes, plain.device)
            missing = _pairs(self.sampler, groups, self.directions, self.model)
            self._kept = torch.cat([self._kept, *(some.detach() for _, (some,) in missing)])
            self._groups += groups
        return self._kept

    def even_and_odd(self, least_pairs: int = 2) -> tuple[Tensor, Tensor, Tensor]:
        """M, the even parts less M, and the odd parts. The parts are [B, q, pairs]."""
        model, kept = self.model, self.pairs(least_pairs)
        again = partial(_pairs, self.sampler, tuple(self._groups), {})
        (pairs,) = with_gradients(model, again, [kept])
        even, odd = even_and_odd(pairs, model.plain)
        odd = odd.masked_fill(model.plain.isnan(), torch.nan)
        if pairs.requires_grad and model.noises and self.may_jump.any():
            variance = (even.square() + odd.square()).detach().mean(0) * self.may_jump[:, None]
            arguments = model.attached(), self.sampler, len(kept), variance
            pairs.register_hook(partial(check_slopes, *arguments))
        shift = even.mean(0)
        return model.plain + shift, (even - shift).permute(1, 2, 0), odd.permute(1, 2, 0)

    def blocks(self) -> Moments:
        return _outer_products(*self.even_and_odd())

    def diagonal(self) -> Moments:
        (M, even, odd), n = self.even_and_odd(), len(self._kept)
        return Moments(M, odd.square().sum(2) / n, even.square().sum(2) / (n - 1))

    def joint(self) -> Moments:
        return _outer_products(*(each.flatten(0, 1)[None] for each in self.even_and_odd()))

    def _drawing(self) -> Drawing:
        return partial(_samples, self.sampler)


def _outer_products(mean: Tensor, even: Tensor, odd: Tensor) -> Moments:
    n = odd.shape[2]
    return Moments(mean, odd @ odd.mT / n, even @ even.mT / (n - 1))
