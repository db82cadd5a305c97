"""The variances that noise in the last layer gives, with no way down.

A tap counts as last if each output is a multiple of one of its elements. The variances that the
way up found there are then those of the outputs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.noise.forms import SHARED
from widegauss.propagation.trace.backward import Descent
from widegauss.propagation.trace.graph import Tap


class LastTap(NamedTuple):
    """One tap's share of a diagonal `ClosedForm`."""

    number: int
    linear: Tensor
    remainder: Tensor
    responses: Tensor
    is_independent: bool  # whether that diagonal is all of its share


def _selection(descent: Descent, tap: Tap) -> tuple[Tensor, Tensor] | None:
    """For each output, the element of the tapped tensor that it reads, and its slope.

    The tangents of the two digits of each element's place give those. A random tangent checks them.
    """
    M, size = descent.M, tap.shape.numel()
    generator = torch.Generator(M.device).manual_seed(0)
    seed = torch.empty_like(M).uniform_(1, 2, generator=generator).requires_grad_()
    (gradient,) = descent.gradients(seed, [tap.edge], create_graph=True)
    if gradient is None or gradient.device != M.device:
        return None

    def tangent(values: Tensor, create_graph: bool = False) -> Tensor:
        values = values.to(gradient).view(tap.shape)
        options = {"retain_graph": True, "create_graph": create_graph}
        return torch.autograd.grad(gradient, seed, values, **options)[0]

    slope = tangent(M.new_ones(size), descent.graph.differentiable)
    places, base = torch.arange(size, device=M.device), math.isqrt(size) + 1
    high, low = (
        (tangent(digit) / slope.detach()).nan_to_num(0, 0, 0).round().long()
        for digit in (places // base, places % base)
    )
    index = (high * base + low).clamp(0, size - 1)
    values = M.new_empty(size).uniform_(1, 2, generator=generator)
    found, limits = tangent(values), torch.finfo(M.dtype)
    with torch.no_grad():
        fits = (found - slope * values[index]).abs() <= 64 * limits.eps * found.abs() + limits.tiny
        # A backward pass that autograd cannot differentiate is missing from the tangents.
        down, up = (gradient.reshape(-1) * values).sum(), seed * found
        is_whole = (down - up.sum()).abs() <= 1e-5 * up.abs().sum()
    return (index, slope) if fits.all() & is_whole else None


def _differ(numbers: Tensor, slope: Tensor) -> bool:
    """Whether no row holds a number twice, among the outputs that have a slope."""
    numbers = numbers.masked_fill(slope == 0, -1).sort(1).values
    return bool(((numbers.diff(dim=1) > 0) | (numbers[:, 1:] < 0)).all())


def _share(
    descent: Descent, number: int, index: Tensor, slope: Tensor, changes: dict[str, Tensor]
) -> LastTap:
    tap, draws = descent.graph.taps[number], len(changes[SHARED])

    def at_outputs(values: Tensor) -> Tensor:
        return values.expand(tap.shape).take(index)

    linear, remainder = torch.zeros_like(slope), torch.zeros_like(slope)
    responses = slope.new_zeros(*slope.shape, draws)
    if tap.new_variance is not None:
        remainder = remainder + at_outputs(tap.new_variance)
    for use in tap.uses:
        parameter = use.weight.parameter
        if parameter.name not in changes:  # a dropout mask
            remainder = remainder + at_outputs(use.variance)
            continue
        linear = linear + at_outputs(use.variance)
        if draws:
            with torch.no_grad():
                drawn = zip(changes[parameter.name], changes[SHARED], strict=True)
                moves = [parameter.noise.change(*each, parameter.mean) for each in drawn]
                responses += torch.stack([*map(at_outputs, use.response(torch.stack(moves)))], 2)
    is_independent = _differ(index, slope) and all(
        use.weight.parameter.noise.is_independent
        and use.weight.is_distinct
        and _differ(at_outputs(use.groups()), slope)
        for use in tap.uses
    )
    squares, responses = slope.square(), slope.detach()[..., None] * responses
    return LastTap(number, squares * linear, squares * remainder, responses, is_independent)


def last_taps(descent: Descent, changes: dict[str, Tensor]) -> list[LastTap]:
    """From the very last backwards, for as long as they count as last."""
    graph, M, found = descent.graph, descent.M, []
    if not descent.has_noise:
        return []
    graph.listener = lambda *_: None  # this holds the variances fixed
    try:
        for number, tap in reversed(list(enumerate(graph.taps))):
            if tap.input_name is not None or tap.shape.numel() < M.numel():
                break
            if not all(
                graph.use_counts[use.weight.parameter] == 1 and use.has_exact_variance
                for use in tap.uses
            ):
                break
            if (selection := _selection(descent, tap)) is None:
                break
            found.append((number, *selection))
        if found and descent.parameters:
            stand_ins = [parameter.stand_in for parameter in descent.parameters]
            unseen = descent.gradients(torch.ones_like(M), stand_ins, create_graph=False)
            if any(gradient is not None for gradient in unseen):
                return []
    except RuntimeError:  # some operation has no second derivative, which the way down needs not
        return []
    finally:
        graph.listener = None
    return [_share(descent, *each, changes) for each in found]
