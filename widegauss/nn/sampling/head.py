"""Draws of a head's outputs.

A dense layer that is applied once to one vector has independent Gaussian outputs, so those are
drawn in place of its weights. A sampler gives the outputs [rows, draws, q] and a slack for each
row: how far rounding may have moved a difference of two outputs.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from widegauss._utils.precision import widened
from widegauss.formulas import linear
from widegauss.nn.heads.base import Head, Total, unshared
from widegauss.nn.layers import GaussianLinear
from widegauss.ops.arguments import seed_tensor
from widegauss.ops.dense import preactivations
from widegauss.ops.sampling import Draws, Stream, conditional_moments, standard_normal

Sampler = Callable[[Draws], tuple[Tensor, Tensor]]
_LOWER_STREAMS = 2**24  # and up, for a head's lower layers: above those of any body


def _pieces(draws: Draws, rows: int) -> Iterator[tuple[slice, Draws]]:
    """All the rows with their seed or, given a seed for each, every row as if it were alone."""
    if draws.seed.dim() == 0:
        yield slice(0, rows), draws
        return
    for row, seed in enumerate(draws.seed):
        yield slice(row, row + 1), Draws(seed, draws.count, 0, draws.first)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _normals(draws: Draws, stream: int, rows: int, units: range, dtype: torch.dtype) -> Tensor:
    parts = [
        standard_normal(
            own.seed,
            own.where(stream, units.start),
            part.stop - part.start,
            own.count,
            len(units),
            dtype,
        )
        for part, own in _pieces(draws, rows)
    ]
    return _joined(parts)


def _preactivations(layer: GaussianLinear, x: Tensor) -> tuple[Tensor, Tensor]:
    """`layer.preactivations`, on the ops' products."""
    mu, v = preactivations(x, *(moment.to(x.dtype) for moment in layer.moments()))
    return mu, v.expand_as(mu)


def noise_underflows(layer: GaussianLinear, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The inputs so small that their variances vanish in `dtype`, though their means do not."""
    size = x.abs().amax(-1)
    spread = size * layer.weight.moments()[1].min()
    if layer.bias is not None:
        spread = spread + layer.bias.moments()[1].min()
    return (size > 0) & (spread < 1e5 * math.sqrt(torch.finfo(dtype).tiny))


class _HeadSampler:
    """What the two ways of drawing share. The first layer's moments are found once, in float64."""

    def __init__(self, head: Head, x: Tensor, total: Total) -> None:
        self.head, self.total, self.rows = head, total, len(x)
        self.dtype = widened(head.output.weight.mean.dtype)
        self.weight_mean, self.weight_std = (t.to(self.dtype) for t in head.output.weight.moments())
        self.mu, self.v = map(self._rounded, head.layers[0].preactivations(x.double()))
        self.underflows = noise_underflows(head.layers[0], x.double(), self.dtype)

    def _rounded(self, moment: Tensor) -> Tensor:
        """A variance that all the units share stays one column."""
        if moment.stride(1) == 0:
            return moment[:, :1].to(self.dtype).expand_as(moment)
        return moment.to(self.dtype)

    def _slack(self, sizes: Tensor, underflows: Tensor) -> Tensor:
        """From the sizes [rows, units] of the output layer's inputs."""
        limits, bias = torch.finfo(self.dtype), self.head.output.bias
        terms = self.total((sizes * self.weight_mean.abs().amax(0)).sum(1))
        if bias is not None:
            terms = terms + bias.moments()[0].abs().max()
        slack = terms * (16 * limits.eps) + 1e4 * math.sqrt(limits.tiny)
        return slack.masked_fill(self.total(underflows.to(self.dtype)) > 0, math.inf)

    def _outputs(self, draws: Draws, mean: Tensor, variance: Tensor) -> Tensor:
        classes = range(len(self.weight_mean))
        noise = _normals(draws, Stream.OUTPUT, self.rows, classes, self.dtype)
        return torch.addcmul(mean, variance.sqrt(), noise)

    def _summed_outputs(self, draws: Draws, mean: Tensor, variance: Tensor) -> Tensor:
        """From the moments that this process's units give."""
        bias = self.head.output.bias_moments()
        return self._outputs(draws, *linear.add_bias(self.total(mean), self.total(variance), *bias))


class _Fused(_HeadSampler):
    """For one hidden layer, whose draws the kernel never stores."""

    def __init__(self, head: Head, x: Tensor, total: Total) -> None:
        super().__init__(head, x, total)
        phi = head.activation
        if phi.slope_bound == math.inf:
            sizes = torch.full_like(self.mu, phi.size_bound)
        else:
            at_zero = phi(self.mu.new_zeros(())).abs()
            sizes = (self.mu.abs() + self.v.sqrt()) * max(1, phi.slope_bound) + at_zero
        self.slack = self._slack(sizes, self.underflows)

    def __call__(self, draws: Draws) -> tuple[Tensor, Tensor]:
        phi, weights = (
            self.head.activation,
            (self.weight_mean, self.weight_std.expand_as(self.weight_mean)),
        )
        parts = [
            conditional_moments(
                self.mu[part],
                self.v[part],
                *weights,
                own.seed,
                own.where(Stream.HIDDEN, self.head.units.start),
                own.count,
                *phi.kernel_arguments,
            )
            for part, own in _pieces(draws, self.rows)
        ]
        mean, variance = (_joined(list(each)) for each in zip(*parts, strict=True))
        return self._summed_outputs(draws, mean, variance), self.slack


class _Layerwise(_HeadSampler):
    """For any number of hidden layers, and any activation."""

    def __init__(self, head: Head, x: Tensor, total: Total) -> None:
        super().__init__(head, x, total)
        self.x = x

    def _hidden(self, draws: Draws, depth: int, mu: Tensor, v: Tensor) -> Tensor:
        """[rows, draws, units] of hidden layer number `depth`."""
        stream, units = int(Stream.HIDDEN), self.head.units
        if self.head.layers[depth] is not self.head.hidden:
            stream, units = _LOWER_STREAMS + depth, range(mu.shape[-1])
        sigma = v[..., :1].sqrt() if v.stride(-1) == 0 else v.sqrt()
        y = torch.addcmul(mu, sigma, _normals(draws, stream, self.rows, units, self.dtype))
        return self.head.activation(y.flatten(0, 1)).unflatten(0, y.shape[:2])

    def __call__(self, draws: Draws) -> tuple[Tensor, Tensor]:
        mu, v, underflows = self.mu[:, None], self.v[:, None], self.underflows
        above = self.head.layers[1:]
        if not above:
            return self._outputs(draws, mu, v), self._slack(self.x.abs().to(self.dtype), underflows)
        for depth, layer in enumerate(above):
            hidden = self._hidden(draws, depth, mu, v)
            underflows = underflows | noise_underflows(layer, hidden, self.dtype).any(1)
            if layer is not self.head.output:
                mu, v = _preactivations(layer, hidden)
        mean, variance = preactivations(hidden, self.weight_mean, self.weight_std)
        outputs = self._summed_outputs(draws, mean, variance.expand_as(mean))
        return outputs, self._slack(hidden.abs().amax(1), underflows)


def is_fused(head: Head) -> bool:
    """Whether one kernel draws the hidden layer and sums over it."""
    return len(head.layers) == 2 and head.activation.kind is not None


def one_vector_each(x: Tensor) -> Tensor:
    if x.dim() != 2:
        raise ValueError(
            f"the head works on shape {tuple(x.shape)}, but a classifier needs one vector for "
            "each example, [B, d], and not [B, T, d]: flatten the positions, or pool them in a body"
        )
    return x


def sampler(head: Head, x: Tensor, total: Total = unshared) -> Sampler:
    """A function that draws the real outputs for the rows of `x`."""
    x = one_vector_each(head.check_input(x))
    return (_Fused if is_fused(head) else _Layerwise)(head, x, total)


def _root(variance: Tensor) -> Tensor:
    """A square root whose gradient is 0 at 0."""
    return variance.clamp(min=1e-30).sqrt()


def differentiable_draw(head: Head, x: Tensor, total: Total = unshared) -> Tensor:
    """One draw of the outputs for each row, from torch's generator."""
    x = one_vector_each(head.check_input(x))
    for layer in head.layers[:-1]:
        mu, v = _preactivations(layer, x)
        # Processes that share the width have one generator state, and differ by first unit.
        units = head.units if layer is head.hidden else range(layer.out_features)
        noise = _normals(
            Draws(seed_tensor(None, x.device), 1), Stream.HIDDEN, len(x), units, mu.dtype
        )
        x = head.activation(mu + _root(v) * noise[:, 0])
    mean, variance = preactivations(x, *(t.to(x.dtype) for t in head.output.weight.moments()))
    mean, variance = total(mean), total(variance.expand_as(mean))
    mean, variance = linear.add_bias(mean, variance, *head.output.bias_moments())
    return mean + _root(variance) * torch.randn_like(mean)
