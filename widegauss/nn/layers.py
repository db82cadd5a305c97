"""Stochastic layers, which draw their weights when they are called."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from widegauss._utils import checks
from widegauss.formulas import linear
from widegauss.nn.gaussian import Gaussian, prior_means
from widegauss.nn.noise import current_source, fresh_weights


class GaussianLayer(nn.Module):
    """A Gaussian weight and, perhaps, a Gaussian bias. Both are scaled by the fan-in."""

    weight: Gaussian
    bias: Gaussian | None
    # Set where it replaces a plain layer, whose parent or hooks may read `.weight`. While the body
    # runs, they get the weights that were drawn.
    stands_in = False

    def _start_at(
        self, weight: Tensor, bias: Tensor | None, fan_in: int, prior_std: float, learn_std: bool
    ) -> None:
        self.weight = Gaussian(weight, prior_std, fan_in, learn_std)
        self.bias = None if bias is None else Gaussian(bias, prior_std, fan_in, learn_std)

    def _start_at_random(
        self,
        shape: Sequence[int],
        bias: bool,
        prior_std: float,
        mean_scale: float,
        learn_std: bool,
        seed: int | None,
    ) -> None:
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        fan_in, units = math.prod(shape[1:]), range(shape[0])
        scale = checks.positive("prior_mean_scale", mean_scale, or_zero=True)
        weight = prior_means(seed, 0, fan_in, units, scale).T.reshape(shape)
        self._start_at(
            weight,
            prior_means(seed, 2, 1, units, scale)[0] if bias else None,
            fan_in,
            prior_std,
            learn_std,
        )

    @classmethod
    def at(
        cls, weight: Tensor, bias: Tensor | None, fan_in: int, prior_std: float, learn_std: bool
    ) -> Self:
        """A layer whose prior has these unit-scale means."""
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._start_at(weight, bias, fan_in, prior_std, learn_std)
        return layer

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if self.stands_in and isinstance(found, Gaussian) and (source := current_source()):
            return source.weights(found)
        return found

    def tensors(self) -> list[Gaussian]:
        """The weight and, if there is one, the bias."""
        return [tensor for tensor in self._modules.values() if isinstance(tensor, Gaussian)]

    def moments(self) -> list[Tensor]:
        """The weights' true means and deviations and then, if there is a bias, its own."""
        return [moment for tensor in self.tensors() for moment in tensor.moments()]

    def bias_moments(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        return (None, None) if self.bias is None else self.bias.moments()

    def _drawn(self) -> list[Any]:
        source = current_source()
        return list(map(fresh_weights if source is None else source.weights, self.tensors()))


class GaussianLinear(GaussianLayer):
    """A dense layer. A call draws one set of weights for the batch, as training may; `certify`,
    `sample` and `predict` draw afresh for every example."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        prior_std: float = 1.0,
        prior_mean_scale: float = 1.0,
        learn_std: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        shape = (
            checks.integer("out_features", out_features),
            checks.integer("in_features", in_features),
        )
        self._start_at_random(shape, bias, prior_std, prior_mean_scale, learn_std, seed)

    @property
    def in_features(self) -> int:
        return self.tensors()[0].mean.shape[1]

    @property
    def out_features(self) -> int:
        return self.tensors()[0].mean.shape[0]

    def preactivations(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs' means and variances, both [..., out_features], in the dtype of `x`."""
        moments: list[Any] = [moment.to(x.dtype) for moment in self.moments()]
        mu, v = linear.preactivations(x, *moments)
        return mu, v.expand_as(mu)

    def forward(self, x: Tensor) -> Tensor:
        source = current_source()
        if source is not None and (noise := source.output_noise(self, x)) is not None:
            mu, v = self.preactivations(x)
            return mu + v.sqrt() * noise
        return functional.linear(x, *self._drawn())


class GaussianConv2d(GaussianLayer):
    """`nn.Conv2d` with zero padding, whose weights are drawn as `GaussianLinear`'s are."""

    geometry: dict[str, Any]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        prior_std: float = 1.0,
        prior_mean_scale: float = 1.0,
        learn_std: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        plain = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, device="meta"
        )
        self.copy_geometry(plain)
        self._start_at_random(
            plain.weight.shape, bias, prior_std, prior_mean_scale, learn_std, seed
        )

    def copy_geometry(self, plain: nn.Conv2d) -> None:
        self.geometry = {
            name: getattr(plain, name) for name in ("stride", "padding", "dilation", "groups")
        }

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, *self._drawn(), **self.geometry)
