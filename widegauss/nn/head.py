"""The top of a network, whose weights are integrated and not drawn."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from widegauss import ops
from widegauss._utils import checks
from widegauss.activations import Activation, resolve
from widegauss.nn.gaussian import prior_means
from widegauss.nn.layers import GaussianLinear
from widegauss.ops.sampling import Draws, Stream, conditional_moments, standard_normal
from widegauss.reference import linear
from widegauss.reference.arguments import seed_tensor, widened

PerLayer = float | tuple[float, float] | list[float]
Total = Callable[[Tensor], Tensor]  # sums over the processes that share a layer's width


def alone(tensor: Tensor) -> Tensor:
    return tensor


def per_layer(name: str, value: PerLayer, *, or_zero: bool = False) -> list[float]:
    values = list(value) if isinstance(value, tuple | list) else [value, value]
    if len(values) != 2:
        raise ValueError(
            f"{name} is {value!r}, but must be a number, or one for each of two layers"
        )
    return [checks.positive(name, each, or_zero=or_zero) for each in values]


def _root(variance: Tensor) -> Tensor:
    """A square root whose gradient is 0 at 0."""
    return variance.clamp(min=1e-30).sqrt()


class GaussianHead(nn.Module):
    """Dense, activation, dense. It maps [..., in_features] to the output's M and Q.

    The prior's unit-scale means are `prior_mean_scale * N(0, 1)`, drawn from `seed`, and its
    deviations `prior_std`; each is a number or a (hidden, output) pair. `units` keeps a slice of
    the hidden layer only.
    """

    hidden: GaussianLinear | None
    output: GaussianLinear

    def __init__(
        self,
        in_features: int,
        width: int,
        out_features: int,
        *,
        activation: str | Activation = "relu",
        seed: int = 0,
        bias: bool = False,
        learn_std: bool = False,
        prior_std: PerLayer = 1.0,
        prior_mean_scale: PerLayer = 1.0,
        units: range | None = None,
    ) -> None:
        super().__init__()
        p, n, q = map(
            checks.whole,
            ("in_features", "width", "out_features"),
            (in_features, width, out_features),
        )
        seed = checks.whole("seed", seed, 0, 2**64 - 1)
        self.activation, self.units = resolve(activation), range(n) if units is None else units
        stds, scales = (
            per_layer("prior_std", prior_std),
            per_layer("prior_mean_scale", prior_mean_scale, or_zero=True),
        )
        weights = (
            prior_means(seed, 0, p, self.units, scales[0]).T,
            prior_means(seed, 1, q, self.units, scales[1]),
        )
        biases = [
            prior_means(seed, 2 + i, 1, outputs, scales[i])[0] if bias else None
            for i, outputs in enumerate((self.units, range(q)))
        ]
        self.hidden = GaussianLinear.at(weights[0], biases[0], p, stds[0], learn_std)
        self.output = GaussianLinear.at(weights[1], biases[1], n, stds[1], learn_std)

    @classmethod
    def of(
        cls, hidden: GaussianLinear | None, activation: str | Activation, output: GaussianLinear
    ) -> Self:
        """A head of existing layers. With no hidden layer, its output is exactly Gaussian."""
        head = cls.__new__(cls)
        nn.Module.__init__(head)
        head.activation, head.units = resolve(activation), range(output.in_features)
        head.hidden, head.output = hidden, output
        return head

    @property
    def in_features(self) -> int:
        return (self.output if self.hidden is None else self.hidden).in_features

    def check_input(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"the input has shape {tuple(x.shape)}, but the network takes "
                f"{self.in_features} features"
            )
        return x

    def _with_bias(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        return linear.add_bias(mean, variance, *self.output.bias_moments())

    def forward(
        self, x: Tensor, total: Total = alone, *, scale_input: bool = False
    ) -> tuple[Tensor, Tensor]:
        """`scale_input` divides `x` by sqrt(fan_in) in place of the weights, which rounds
        differently and spares a training step two passes over them."""
        if self.hidden is None:
            mu, v = self.output.preactivations(self.check_input(x).to(widened(x.dtype)))
            return mu, torch.diag_embed(v)
        first, (bias_mean, bias_std) = self.hidden.weight, self.hidden.bias_moments()
        x = self.check_input(x)
        below = (x * first.scale, first.mean, first.std) if scale_input else (x, *first.moments())
        M, Q = ops.network_moments(
            *below,
            *self.output.weight.moments(),
            activation=self.activation,
            bias_mean0=bias_mean,
            bias_std0=bias_std,
        )
        return self._with_bias(total(M), total(Q))

    def rsample(self, x: Tensor, total: Total = alone) -> Tensor:
        """One differentiable draw of the outputs for each row, from torch's generator."""
        if self.hidden is None:
            mean, variance = self.output.preactivations(x)
        else:
            mu, v = self.hidden.preactivations(x)
            # Processes that share the width have one generator state, and differ by first unit.
            draws = Draws(seed_tensor(None, x.device), 1)
            noise = standard_normal(
                draws.seed,
                draws.where(Stream.HIDDEN, self.units.start),
                len(x),
                1,
                mu.shape[1],
                mu.dtype,
            )
            phi = self.activation(mu + _root(v) * noise[:, 0])
            mean, variance = linear.preactivations(phi, *self.output.weight.moments())
            mean, variance = self._with_bias(total(mean), total(variance.expand_as(mean)))
        return mean + _root(variance) * torch.randn_like(mean)

    def noise_underflows(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows so small that their variances vanish in `dtype`, though their means do not."""
        first = self.output if self.hidden is None else self.hidden
        size = x.abs().amax(-1)
        spread = size * first.weight.moments()[1].min()
        if first.bias is not None:
            spread = spread + first.bias.moments()[1].min()
        return (size > 0) & (spread < 1e5 * math.sqrt(torch.finfo(dtype).tiny))

    def sampler(self, x: Tensor, total: Total = alone) -> Callable[[Draws], tuple[Tensor, Tensor]]:
        """A function that draws the real outputs [rows, draws, q] for the rows of `x`.

        It also gives, for each row, how far rounding may have moved a difference of two outputs.
        The first layer's moments are found once, in float64.
        """
        dtype = widened(self.output.weight.mean.dtype)
        weight_mean, weight_std = (t.to(dtype) for t in self.output.weight.moments())
        phi, x = self.activation, self.check_input(x).double()
        if self.hidden is None:
            size, exact = x.abs(), self.output.preactivations(x)
        else:
            mu, v = (
                t.to(dtype) if t.stride(1) else t[:, :1].to(dtype).expand_as(t)
                for t in self.hidden.preactivations(x)
            )
            size = (
                torch.ones_like(mu)
                if phi.name == "sign"
                else (mu.abs() + v.sqrt()) * max(1, abs(phi.parameter))
            )
        slack = total((size.to(dtype) * weight_mean.abs().amax(0)).sum(1))
        if self.output.bias is not None:
            slack = slack + self.output.bias.moments()[0].abs().max()
        slack = slack * (16 * torch.finfo(dtype).eps) + 1e4 * math.sqrt(torch.finfo(dtype).tiny)
        slack = slack.masked_fill(total(self.noise_underflows(x, dtype).to(dtype)) > 0, math.inf)

        def draw(draws: Draws) -> tuple[Tensor, Tensor]:
            if self.hidden is None:
                mean, variance = (t.to(dtype)[:, None] for t in exact)
            else:
                where = draws.where(Stream.HIDDEN, self.units.start)
                parts: Any = conditional_moments(
                    mu,
                    v,
                    weight_mean,
                    weight_std.expand_as(weight_mean),
                    draws.seed,
                    where,
                    draws.count,
                    phi.kind,
                    phi.parameter,
                )
                mean, variance = self._with_bias(*map(total, parts))
            noise = draws.normals(Stream.OUTPUT, len(x), len(weight_mean), dtype)
            return torch.addcmul(mean, variance.sqrt(), noise), slack

        return draw

    def extra_repr(self) -> str:
        return "" if self.hidden is None else f"activation={self.activation.name}"
