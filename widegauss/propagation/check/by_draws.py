"""Pairs of real draws judge the closed form.

A pair gives y+ and y- at opposite noises. With the even part e = (y+ + y-) / 2 and the odd part
o = (y+ - y-) / 2, exactly M = E[e] and Q = E[o o^T] + Cov(e). The first term is nearly the closed
form's linear one, which sampling is slow to find. The second is small, so a few pairs find it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.check.significance import contradicted
from widegauss.propagation.covariance.batching import ClosedForm
from widegauss.propagation.model.model import Problem

CLOSED, CORRECTED, DRAWN = range(3)  # the ways to an example's answer
FIRST_PAIRS = 4  # for these, the closed form also predicts each odd part
_STAGES = (FIRST_PAIRS, 32, 128, 256)
# Shares of an output's variance.
_NEARLY_LINEAR = 0.03  # a remainder under this cannot matter
_SHIFT = 0.1  # unless it moves M by this many deviations
_ENOUGH_FOR = {32: 0.25, 128: 0.5}  # the largest remainder that so many pairs find well
_ODD_REMAINDER = 0.1  # a correction leaves out what the odd parts hold beyond J eps
# Errors that the draws let stand: of M in deviations, and of a variance as a share.
_MEAN_ERROR, _VARIANCE_ERROR = 0.05, 0.05
MIXTURES = 8  # sums of outputs whose variances are checked too, for the rest of a full Q


class Policy(NamedTuple):
    """What the check is to allow for."""

    pairs: int | None  # to draw, or None for as many as it takes
    may_jump: bool  # then the first few prove nothing, since a jump may be rare
    remainder_is_guessed: bool = False  # then it stands only if it is too small to matter
    pairs_answer: bool = True  # where the closed form fails. Or else other draws do.


class Verdict(NamedTuple):
    ways: Tensor  # [B]
    best: int  # the least of `ways`
    worst: int
    closed: ClosedForm | None
    pairs: Tensor | None  # [n, 2, B, q]


def even_and_odd(pairs: Tensor) -> tuple[Tensor, Tensor]:
    plus, minus = pairs.unbind(1)
    return (plus + minus) / 2, (plus - minus) / 2


def _dtypes(problem: Problem, plain: Tensor) -> set[torch.dtype]:
    return {t.dtype for t in (plain, *problem.tensors) if t.is_floating_point() and t.dim()}


def error_of_a_pass(problem: Problem, plain: Tensor) -> float:
    """The relative one, at full precision."""
    return 16 * max(torch.finfo(dtype).eps for dtype in _dtypes(problem, plain))


def rounding(problem: Problem, plain: Tensor) -> tuple[float, Tensor]:
    """The relative error of a pass, and the size of the noisy tensors over that of their noise."""
    error = error_of_a_pass(problem, plain)
    if not plain.is_cpu and torch.float32 in _dtypes(problem, plain):
        error = 1e-3  # TF32
    size = noise = plain.new_zeros(())
    for name, each in problem.noises.items():
        mean = problem.means[name]
        size, noise = size.hypot(mean.norm().to(plain)), noise.hypot(each.size(mean).to(plain))
    return error, (size / noise).nan_to_num(0, 0)


def output_sizes(plain: Tensor) -> Tensor:
    """What each output's rounding is relative to.

    An output near zero is a sum of terms as large as the others. Some may be masked to -1e9.
    """
    sizes = plain.where(plain.isfinite(), 0).abs()
    return sizes.maximum(sizes.kthvalue(plain.shape[1] // 2 + 1, 1, keepdim=True).values)


def mixtures(plain: Tensor, count: int) -> Tensor:
    """[q, count]: weights for sums of the outputs."""
    steps = torch.arange(plain.shape[1] * count, device=plain.device).to(plain.dtype)
    return steps.square().cos().view(plain.shape[1], count)  # they are spread out, and never repeat


class _Claims:
    """What the closed form says of each output, and of some mixtures of them, as [B, outputs].

    `error` and `size_over_noise` are those of `rounding`.
    """

    def __init__(
        self, closed: ClosedForm, plain: Tensor, error: float, size_over_noise: Tensor
    ) -> None:
        q, is_full = plain.shape[1], closed.linear.dim() == 3
        self.valid = plain.isfinite()
        linear, remainder = (t.diagonal(0, 1, 2) if is_full else t for t in closed[1:3])
        self.is_broken = (self.valid & ~(closed.M + linear + remainder).isfinite()).any(1)
        self.valid &= ~self.is_broken[:, None]
        self.mixtures = mixtures(plain, MIXTURES if is_full and q > 1 else 0)
        self.centre = plain
        self.shift = self._extended(closed.M - plain)
        self.responses = self._extended(closed.responses.movedim(2, 0))
        self.linear, self.remainder = map(self._variances, closed[1:3])
        self.variance = self.linear + self.remainder
        sizes = output_sizes(plain).where(self.valid, 0)
        scale = torch.cat([sizes, sizes @ self.mixtures.abs()], 1)
        self.rounding = (error * (scale + self.linear.sqrt() * size_over_noise)).square()

    def _extended(self, outputs: Tensor) -> Tensor:
        outputs = outputs.where(self.valid, 0)
        return torch.cat([outputs, outputs @ self.mixtures], -1)

    def _variances(self, Q: Tensor) -> Tensor:
        if Q.dim() == 2:
            return Q.where(self.valid, 0)
        Q = Q.where(self.valid[:, None] & self.valid[..., None], 0)
        mixed = (Q @ self.mixtures * self.mixtures).sum(1).clamp(min=0)
        return torch.cat([Q.diagonal(0, 1, 2), mixed], 1)

    def observed(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The even parts less M, and the odd parts."""
        even, odd = even_and_odd(pairs - self.centre)
        return self._extended(even) - self.shift, self._extended(odd)


class _Comparison:
    """The claims beside the draws, with each output in units of its deviation."""

    def __init__(self, claims: _Claims, pairs: Tensor) -> None:
        n, (even, odd) = len(pairs), claims.observed(pairs)
        spread = (even - even.mean(0)).square() * n / (n - 1)
        drawn = odd.square().mean(0) + spread.mean(0)
        # With this floor, a difference that rounding explains passes every test.
        unit = claims.variance.maximum(drawn).maximum(claims.rounding / _MEAN_ERROR**2)
        unit = unit.clamp(min=torch.finfo(unit.dtype).tiny)
        self.is_broken = claims.is_broken
        self.even, self.spread, self.odd = even / unit.sqrt(), spread / unit, odd.square() / unit
        self.linear, self.remainder = claims.linear / unit, claims.remainder / unit
        self.misses = (odd[: len(claims.responses)] - claims.responses).square() / unit
        self.miss = self.misses.sum(0) / max(len(self.misses), 1)
        # For each output. Under 1, the closed form cannot be far off.
        share = (self.even.square().mean(0) + self.miss).maximum(self.remainder)
        self.nonlinearity = (share / _NEARLY_LINEAR).maximum((self.even.mean(0) / _SHIFT).square())

    def is_nearly_linear(self) -> Tensor:
        """Whether the remainder is small by both accounts, and J and M are right."""
        off = self.nonlinearity
        worst = off.mean(0).amax().maximum(off.mean(1).amax())  # output or example
        is_small = (off.mean() < 1) & (worst < 4) & (off.amax() < 16)
        return is_small & ~(self.is_broken | self._has_wrong_jacobian()).any()

    def remainder_share(self) -> Tensor:
        return (self.spread.mean(0) + self.miss).mean()

    def _has_wrong_jacobian(self) -> Tensor:
        """[B]: whether odd parts miss J eps by far more than the model's curvature explains."""
        if len(self.misses) < 2:
            return torch.zeros_like(self.is_broken)
        curvature = self.remainder.maximum(self.spread.mean(0))
        twice = self.misses.topk(2, 0).values[1] > 30 * curvature + 0.02
        overall = self.miss.mean() > 6 * curvature.mean() + 0.01
        return twice.any(1) | overall

    def ways(self) -> Tensor:
        total, variance = self.odd + self.spread, self.linear + self.remainder
        # A variance that comes from rare events is not refuted by draws that met few of them.
        events = total.sum(0).square() / total.square().sum(0)
        seen = (events > 5) | (self.linear >= self.remainder) | (total.mean(0) > variance)

        def differs(samples: Tensor, claim: Tensor, above: bool = False) -> Tensor:
            gaps, noise = (samples - claim) * seen, 2 * claim.square() * seen
            return contradicted(gaps, noise, _VARIANCE_ERROR, above)

        wrong = (
            contradicted(self.even * seen, self.remainder * seen, _MEAN_ERROR)
            | differs(total, variance)
            | differs(self.spread, self.remainder, above=True)
            | (total.mean(0) > 1e4 * variance + _VARIANCE_ERROR).any(1)
        )
        wrong &= self.nonlinearity.amax(1) >= 1
        drawn = self.is_broken | self._has_wrong_jacobian()
        drawn |= wrong & (differs(self.odd, self.linear) | (self.miss.mean() > _ODD_REMAINDER))
        return torch.where(drawn, DRAWN, torch.where(wrong, CORRECTED, CLOSED))


def draws_can_show(closed: ClosedForm, plain: Tensor, problem: Problem) -> bool:
    """Whether the noise stands out from the rounding of a pass."""
    claims = _Claims(closed, plain, *rounding(problem, plain))
    return not (claims.rounding.sum(1) > _VARIANCE_ERROR * claims.variance.sum(1)).any()


def judge(
    closed: ClosedForm | None,
    draw: Callable[[range], Tensor],
    policy: Policy,
    plain: Tensor,
    problem: Problem,
) -> Verdict:
    """`draw` gives the pairs with some numbers."""
    count, may_jump, remainder_is_guessed, pairs_answer = policy
    ways = torch.full((len(plain),), CLOSED, device=plain.device)
    if count == 0:
        return Verdict(ways, CLOSED, CLOSED, closed, None)
    error, size_over_noise = rounding(problem, plain)
    if closed is None and error * size_over_noise > 4:
        raise ValueError(
            "this model has no closed form, and its noise is too small for draws to show beside "
            "rounding: use float64, or larger deviations"
        )
    claims = None if closed is None else _Claims(closed, plain, error, size_over_noise)
    first = int(may_jump) if claims is not None else -1 if pairs_answer else 1
    stages = [count] if count else _STAGES[first:]
    pairs, best, worst = plain.new_empty(0, 2, *plain.shape), DRAWN, DRAWN
    for n in stages:
        pairs = torch.cat([pairs, draw(range(len(pairs), n))])
        if not (pairs.isfinite() | ~plain.isfinite()).all():
            raise ValueError(
                "the outputs are finite without noise, but NaN or infinite in some draws, so they "
                "have no moments: lower the noise, or pass draws=0 for the closed form alone"
            )
        if claims is None:
            return Verdict(ways + DRAWN, DRAWN, DRAWN, None, pairs)
        comparison = _Comparison(claims, pairs)
        if comparison.is_nearly_linear():
            return Verdict(torch.zeros_like(ways), CLOSED, CLOSED, closed, pairs)
        if count is None and n == FIRST_PAIRS:
            continue
        ways = comparison.ways().clamp(min=CORRECTED if remainder_is_guessed else CLOSED)
        is_enough = comparison.remainder_share() <= _ENOUGH_FOR.get(n, math.inf)
        best, worst, enough = torch.stack([*ways.aminmax(), is_enough]).tolist()
        if (enough if worst != DRAWN else not pairs_answer) or (worst == CLOSED and n >= 128):
            break
    return Verdict(ways, best, worst, closed, pairs)
