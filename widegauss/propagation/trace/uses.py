"""The ways in which an operation uses a noisy parameter, and each example's Jacobian by it.

A weight has one draw for all the positions where it is used, so its gradient is summed over an
example's positions before it is squared. `G` is the gradient of the outputs by the operation's
result, as [examples, outputs, *the example's part of that result].
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.noise.terms import as_lines
from widegauss.propagation.trace.layout import Layout
from widegauss.propagation.trace.parameters import Elements


@dataclass
class Use:
    weight: Elements

    @property
    def feature_dims(self) -> int:
        """How many of the result's last dimensions cannot hold the batch."""
        return self.weight.tensor.dim() - 1

    @property
    def jacobian_bytes(self) -> int:
        """The size of `jacobian`, for one example and one output."""
        return self.weight.tensor.nbytes

    def has_many_positions(self, rows: int) -> bool:
        """Whether the weight may be applied at several positions in each of `rows` examples."""
        return True

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        """[examples, outputs, n], with the weight's elements in their order."""
        raise NotImplementedError

    def has_factors(self, shape: Sequence[int]) -> bool:
        """Whether `factors` serves a result of which each example has this shape."""
        return False

    def factors(self, G: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """[examples, outputs, units, positions] and [examples, positions, features], whose product
        is the Jacobian by the weight as a matrix."""
        raise NotImplementedError

    def split(self, stack: Tensor, layout: Layout) -> Tensor:
        """[examples or 1, len(stack), n]: tensors of the weight's shape, ordered as `jacobian`."""
        return stack.reshape(1, len(stack), self.weight.tensor.numel())

    # The rest is about the operation's result, and broadcasts to it.

    @property
    def has_exact_variance(self) -> bool:
        raise NotImplementedError

    @property
    def variance(self) -> Tensor:
        """What the weight's noise adds to each element."""
        raise NotImplementedError

    def response(self, deltas: Tensor) -> Tensor:
        """[draws, ...]: what deltas [draws, *the parameter's shape] add to each element."""
        raise NotImplementedError

    def groups(self) -> Tensor:
        """A number for each element. Those with different numbers have no weight in common."""
        raise NotImplementedError


@dataclass
class ElementwiseUse(Use):
    """The result holds `weight * factor`, broadcast: a bias, a scale, a position embedding."""

    factor: Tensor | None = None

    @property
    def feature_dims(self) -> int:
        return 0

    @property
    def jacobian_bytes(self) -> int:
        return 0  # at most the result's, which is counted already

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        def aligned(tensor: Tensor) -> Tensor:
            own = layout.split(tensor)
            return own.view(len(own), *[1] * (G.dim() - own.dim()), *own.shape[1:])

        terms = G if self.factor is None else G * aligned(self.factor.to(G))
        J = terms.sum_to_size(*G.shape[:2], *aligned(self.weight.fixed).shape[2:])
        return J.reshape(*G.shape[:2], -1)

    def split(self, stack: Tensor, layout: Layout) -> Tensor:
        own = layout.split(stack) if stack.dim() > -layout.dim else stack[None]
        return own.reshape(*own.shape[:2], math.prod(own.shape[2:]))

    @property
    def has_exact_variance(self) -> bool:
        return self.weight.parameter.noise.is_exact_in(None)

    @property
    def variance(self) -> Tensor:
        variance = self.weight.marginal_variance
        return variance if self.factor is None else variance * self.factor.square()

    def response(self, deltas: Tensor) -> Tensor:
        each = self.weight.select(deltas)
        return each if self.factor is None else torch.stack([one * self.factor for one in each])

    def groups(self) -> Tensor:
        return self.weight.index


@dataclass
class LayerUse(Use):
    """The result holds `apply(input, weight)`, which is linear in each."""

    input: Tensor

    def apply(self, input: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def is_matrix(self) -> bool:
        """Whether each row of the weight gives one unit, from the same inputs."""
        return True

    @property
    def is_product(self) -> bool:
        """Whether that is so of the parameter itself."""
        return self.is_matrix and self.weight.selection is None

    def of_variances(self, input: Tensor, weight: Tensor) -> Tensor:
        """`apply`, for tensors that are not negative. One unit stands for all that are alike."""
        return self.apply(input, weight[:1] if self.is_matrix and weight.stride(0) == 0 else weight)

    def of_independent(self, variance: Tensor) -> Tensor:
        """The result's variances, from those of a parameter with independent elements."""
        return self.of_variances(self.input.square(), self.weight.select(variance))

    @property
    def has_exact_variance(self) -> bool:
        return self.weight.is_distinct and self.weight.parameter.noise.is_exact_in(self)

    @cached_property
    def variance(self) -> Tensor:
        parameter = self.weight.parameter
        variance = parameter.noise.layer_variance(self, parameter.mean)
        if variance is None:
            return self.of_variances(self.input.square(), self.weight.marginal_variance)
        return variance

    def response(self, deltas: Tensor) -> Tensor:
        each = self.weight.select(deltas)
        if not self.is_matrix:
            return torch.stack([self.apply(self.input, one) for one in each])
        together = self.apply(self.input, each.flatten(0, 1))
        dim = -self.feature_dims
        return together.unflatten(dim, each.shape[:2]).movedim(dim - 1, 0)

    def groups(self) -> Tensor:
        units = len(self.weight.tensor) if self.is_matrix else 1
        return torch.arange(units, device=self.input.device).view(
            -1, *[1] * (self.feature_dims - 1)
        )


@dataclass
class DenseUse(LayerUse):
    def apply(self, input: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(input, weight)

    def has_many_positions(self, rows: int) -> bool:
        return math.prod(self.input.shape[:-1]) != rows

    def has_factors(self, shape: Sequence[int]) -> bool:
        return True

    def factors(self, G: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        (rows, q), (units, features) = G.shape[:2], self.weight.tensor.shape
        inputs = layout.split(self.input).reshape(rows, -1, features)
        return G.reshape(rows, q, -1, units).mT, inputs

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        G, inputs = self.factors(G, layout)
        return (as_lines(G) @ inputs).view(*G.shape[:2], -1)


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]  # at the start of each axis
    dilation: list[int]
    groups: int


@dataclass
class ConvolutionUse(LayerUse):
    convolve: Callable[[Tensor, Tensor], Tensor]
    geometry: Geometry
    transposed: bool

    def apply(self, input: Tensor, weight: Tensor) -> Tensor:
        return self.convolve(input, weight)

    @property
    def is_matrix(self) -> bool:
        return self.geometry.groups == 1 and not self.transposed

    def of_variances(self, input: Tensor, weight: Tensor) -> Tensor:
        return super().of_variances(input, weight).clamp(min=0)  # Winograd's method can round below

    def _patches(self, image: Tensor, positions: Sequence[int]) -> Tensor:
        """[..., channels, *kernel, *positions]: a view of what the kernel covers at each place."""
        kernel, axes = self.weight.tensor.shape[2:], len(positions)
        stride, padding, dilation, _ = self.geometry
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
        pads = []
        for axis in range(-1, -axes - 1, -1):
            length = (positions[axis] - 1) * stride[axis] + spans[axis]
            pads += [padding[axis], length - image.shape[axis] - padding[axis]]
        image = functional.pad(image, pads)
        for span, step, gap in zip(spans, stride, dilation, strict=True):
            image = image.unfold(-axes, span, step)[..., ::gap]
        return image.movedim(tuple(range(-axes, 0)), tuple(range(-2 * axes, -axes)))

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        (rows, q), channel_dim = G.shape[:2], -self.feature_dims
        input = layout.split(self.input)
        # An example may have several images, as a video has.
        input = input.reshape(rows, -1, *input.shape[channel_dim:])
        G = G.reshape(rows, q, -1, *G.shape[channel_dim:])
        images, groups = input.shape[1], self.geometry.groups
        positions = input.shape[3:] if self.transposed else G.shape[4:]
        places = math.prod(positions)
        if self.transposed:
            patches = self._patches(G, positions).reshape(rows, q, images, groups, -1, places)
            input = input.reshape(rows, images, groups, -1, places)
            return torch.einsum("bngip,bqngkp->bqgik", input, patches).flatten(2)
        patches = self._patches(input, positions).reshape(rows, images, groups, -1, places)
        G = G.reshape(rows, q, images, groups, -1, places)
        return torch.einsum("bqngop,bngkp->bqgok", G, patches).flatten(2)

    def has_factors(self, shape: Sequence[int]) -> bool:
        return self.is_matrix and math.prod(shape[: -self.feature_dims]) == 1  # one image

    def factors(self, G: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        (rows, q), image_dims = G.shape[:2], self.feature_dims
        units, *positions = G.shape[-image_dims:]
        input = layout.split(self.input).reshape(rows, *self.input.shape[-image_dims:])
        patches = self._patches(input, positions).reshape(rows, -1, math.prod(positions))
        return G.reshape(rows, q, units, -1), patches.mT
