"""The moments of any elementwise function, by composite Gauss-Legendre quadrature.

One set of panels follows the Gaussian, and another the function: it ends at the inputs where the
usual activations bend, and where this one is found to break. So the rule holds whether the Gaussian
is narrow or wide. The panels move with mu and v, so autograd's derivatives count a jump too.

A second rule, on other nodes, checks each panel. Where the two disagree, there is no result.

That holds `VALUES_PER_ELEMENT` values for each element, which is too many for an image. There
`on_even_steps` serves: it is coarser and unchecked, and takes one node at a time.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from widegauss._utils.transforms import values_can_be_read
from widegauss.activations.breaks import MOST_BREAKS, find_breaks
from widegauss.activations.closed_forms import Moments

_REACH = 8.5  # deviations; the mass beyond is 2e-17
# Not round numbers: where one of these edges meets a jump, the derivatives would miss the jump.
_DEVIATIONS = (-_REACH, *(even + 0.00731 for even in range(-6, 7, 2)), _REACH)
_BREAKS = (-16.0, -6.0, -3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, 16.0)
Rule = tuple[list[float], list[float]]  # nodes and weights on (-1, 1)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(6)
_GAUSS: Rule = _NODES.tolist(), _WEIGHTS.tolist()
# Lobatto's rule has the same degree. Its outer nodes move just inside, off a jump at the edge.
_LEGENDRE = np.polynomial.Legendre.basis(6)
_NODES = np.array([-1, *_LEGENDRE.deriv().roots().real, 1])
_LOBATTO: Rule = _NODES.clip(-0.9999, 0.9999).tolist(), (1 / 21 / _LEGENDRE(_NODES) ** 2).tolist()
# The rules may differ by this share of the deviation in the mean, and of the variance.
_TOLERANCE = 0.01
_NEGLIGIBLE = 1e-9  # a variance, as a share of 1 + v
VALUES_PER_ELEMENT = (len(_DEVIATIONS) + len(_BREAKS) + MOST_BREAKS - 1) * len(_GAUSS[0])
# In deviations. They suit a kink better than Gauss-Hermite's nodes do.
_EVEN_STEPS = [0.4 * step for step in range(-12, 13)]
_DENSITIES = [math.exp(-node * node / 2) for node in _EVEN_STEPS]
_TRIAL_ROWS, _TRIAL_ELEMENTS = 32, 2**17  # a trial has fewer rows if they are long


def _leading(values: tuple[float, ...] | list[float], like: Tensor) -> Tensor:
    """`values` along a new first dimension, ready to broadcast with `like`."""
    column = torch.tensor(values, dtype=like.dtype, device=like.device)
    return column.reshape(-1, *[1] * like.dim())


def _edges(mu: Tensor, sigma: Tensor, own_breaks: Tensor) -> Tensor:
    """The panels' ends, in deviations from mu: [panels + 1, *mu.shape]."""
    offsets = torch.cat([_leading(_BREAKS, mu), own_breaks.reshape(-1, *[1] * mu.dim())]) - mu
    inside = offsets.abs() < _REACH * sigma
    breaks = torch.where(inside, offsets / torch.where(inside, sigma, 1.0), _REACH)
    return torch.cat([_leading(_DEVIATIONS, mu).expand(-1, *mu.shape), breaks]).sort(0).values


def _nodes(edges: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """Nodes, in deviations from mu, and weights that sum to 1. Both are [nodes, *mu.shape]."""
    centres, halves = (edges[1:] + edges[:-1]) / 2, (edges[1:] - edges[:-1]) / 2
    z = (centres + halves * _leading(rule[0], halves)).flatten(0, 1)
    weights = (halves * _leading(rule[1], halves)).flatten(0, 1) * torch.exp(-0.5 * z * z)
    return z, weights / weights.sum(0)


def _apply(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    values = function(y.clone())  # it may work in place
    if not isinstance(values, Tensor) or values.shape != y.shape:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"activation is {function!r}, which turned a tensor of shape {tuple(y.shape)} into "
            f"{found}, but must work on each element"
        )
    return values.to(y.dtype)


def _values(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    """The nodes join the batch, so a function with a parameter for each channel finds those."""
    return _apply(function, y.flatten(0, 1) if y.dim() > 2 else y).reshape(y.shape)


def _trial_index(like: Tensor) -> Tensor:
    channels = like.shape[1:] if like.dim() > 1 else like.shape
    size = math.prod(channels)
    rows = _TRIAL_ROWS
    if not torch.compiler.is_compiling():
        rows = min(rows, max(2, _TRIAL_ELEMENTS // max(size, 1)))
    return torch.arange(rows * size, device=like.device).reshape(rows, *channels)


def trial_inputs(like: Tensor) -> Tensor:
    """A few rows such as those of `like`, with scattered values between -74 and 74."""
    return (5 * _trial_index(like).sin()).sinh().to(like.dtype)


@torch.no_grad()
def is_one_function(function: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    """Whether one trial shows it to be the same in all places, so that it takes any column too."""
    y = trial_inputs(like)
    column = y.reshape(-1, 1)
    try:
        _apply(function, column[:2])  # a tensor for each channel would broadcast, and so raise
        as_column = _apply(function, column)
    except Exception:  # a function may raise anything on a shape that it was not made for
        return False
    return torch.allclose(as_column.reshape(y.shape), _apply(function, y), equal_nan=True)


@torch.no_grad()
def _mixes_elements(function: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """Whether one trial shows the function to mix elements, or to draw random numbers."""
    index = _trial_index(like)
    y, kept = 2 * index.sin().to(like.dtype), index.square() % 11 < 4
    before, after = _apply(function, y), _apply(function, torch.where(kept, y, y + 1))
    return (kept & ~torch.isclose(before, after, rtol=1e-4, atol=0, equal_nan=True)).any()


def _panel_sums(weights: Tensor, deviations: Tensor, rule: Rule) -> Tensor:
    """Each panel's share of the first and the second central moment: [2, panels, ...]."""
    first = weights * deviations
    terms = (first, first * deviations)
    return torch.stack([term.unflatten(0, (len(rule[0]), -1)).sum(0) for term in terms])


@torch.no_grad()
def _is_unresolved(
    function: Callable[[Tensor], Tensor],
    mu: Tensor,
    sigma: Tensor,
    edges: Tensor,
    mean: Tensor,
    by_gauss: Tensor,
) -> Tensor:
    """Where Lobatto's rule contradicts the `_panel_sums` of Gauss's, or the far tails matter."""
    z, weights = _nodes(edges, _LOBATTO)
    deviations = _values(function, mu + sigma * z) - mean
    mean_error, variance_error = (
        (_panel_sums(weights, deviations, _LOBATTO) - by_gauss).abs().sum(1)
    )
    outermost = deviations[0].square() + deviations[-1].square()
    variance_error = variance_error + outermost * math.exp(-0.5 * _REACH**2)

    variance = by_gauss[1].sum(0) + _NEGLIGIBLE * (1 + sigma.square())
    std = variance.sqrt()
    # The values are rounded, and so are the nodes, by a share of mu.
    rounding = 8 * torch.finfo(mu.dtype).eps * (1 + mean.abs() + std * mu.abs() / sigma)
    mean_is_off = mean_error > _TOLERANCE * std + rounding
    return mean_is_off | (variance_error > _TOLERANCE * variance + rounding * (2 * std + rounding))


class Quadrature:
    """For inputs with the rows of `like`, any number of them.

    A function that cannot be integrated raises on a CPU, and otherwise gives NaN.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self.function = function
        self.can_raise = like.is_cpu and values_can_be_read(like)  # a GPU is never waited for
        self.mixes = _mixes_elements(function, like)
        if self.can_raise and self.mixes:
            raise ValueError(
                f"activation is {function!r}, which mixes elements or is random, "
                "but must be a fixed function of each element"
            )
        self.breaks = find_breaks(partial(_apply, function), like).detach()

    def integrate(self, mu: Tensor, v: Tensor, check: bool = True) -> tuple[Tensor, ...]:
        """The three moments and, with `check`, where they are wrong."""
        spread = v > 0
        safe_sigma = torch.where(spread, v, 1.0).sqrt()
        sigma = torch.where(spread, safe_sigma, 0.0)
        edges = _edges(mu, sigma, self.breaks)
        z, weights = _nodes(edges, _GAUSS)
        values = _values(self.function, mu + sigma * z)
        # Sums of differences from one of the values round less, and are exact where v is 0.
        centre = values.gather(0, weights.argmax(0, keepdim=True))[0].detach()
        shift = (weights * (values - centre)).sum(0)
        mean, deviations = centre + shift, values - centre - shift
        sums = _panel_sums(weights, deviations, _GAUSS)
        slope = (weights * deviations * z).sum(0) / safe_sigma  # Stein's identity
        if not check:
            return mean, sums[1].sum(0), slope

        unresolved = spread & _is_unresolved(self.function, mu, sigma, edges, mean, sums)
        if self.can_raise and unresolved.any():
            raise ValueError(
                f"activation is {self.function!r}, which quadrature cannot follow over an input of "
                f"mean {mu[unresolved][0]:.3g} and deviation {sigma[unresolved][0]:.3g}: there it "
                "oscillates, is too steep, or has over four jumps or kinks. Lower the noise, or "
                'scale the weights and name an activation such as "sin"'
            )
        return mean, sums[1].sum(0), slope, self.mixes | unresolved


def flagged(mean: Tensor, variance: Tensor, slope: Tensor, wrong: Tensor) -> Moments:
    """The results of `Quadrature.integrate`, with NaN where they are wrong."""
    flag = torch.where(wrong, math.nan, 1.0)
    return Moments(mean * flag, variance * flag, slope * flag)


def with_derivative(
    function: Callable[[Tensor], Tensor], at: Tensor, differentiable: bool
) -> tuple[Tensor, Tensor]:
    """The values of an elementwise `function`, and its derivatives."""
    at = at if at.requires_grad else at.detach().requires_grad_()
    value = function(at)
    (slope,) = torch.autograd.grad(value.sum(), at, create_graph=differentiable)
    return value if differentiable else value.detach(), slope


def on_even_steps(
    function: Callable[[Tensor], Tensor], mu: Tensor, v: Tensor, differentiable: bool
) -> Moments:
    """For a continuous function. The slope is autograd's, so it holds where v is 0 too."""
    centre, sigma = function(mu), v.clamp(min=torch.finfo(v.dtype).tiny).sqrt()
    shift = square = slope = torch.zeros_like(centre)
    for node, density in zip(_EVEN_STEPS, _DENSITIES, strict=True):
        value, derivative = with_derivative(function, mu.add(sigma, alpha=node), differentiable)
        weight, difference = density / sum(_DENSITIES), value - centre
        shift = shift.add(difference, alpha=weight)
        square = square.addcmul(difference, difference, value=weight)
        slope = slope.add(derivative, alpha=weight)
    return Moments(centre + shift, (square - shift.square()).clamp(min=0), slope)
