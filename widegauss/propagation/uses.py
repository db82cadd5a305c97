"""The ways in which an operation uses a noisy parameter, and each example's Jacobian by it.

A weight has one draw for all the positions where it is used, so its gradient is summed over an
example's positions before it is squared. `G` is the gradient of the outputs by the operation's
result, as [examples, outputs, *the example's share of that result].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.layout import Layout

if TYPE_CHECKING:
    from widegauss.propagation.operands import Weight


@dataclass
class Use:
    weight: "Weight"

    @property
    def feature_dims(self) -> int:
        """How many of the result's last dimensions cannot hold the batch."""
        return self.weight.tensor.dim() - 1

    @property
    def jacobian_bytes(self) -> int:
        """The size of `jacobian`, for one example and one output."""
        return self.weight.tensor.nbytes

    def is_shared(self, rows: int) -> bool:
        """Whether the weight may be applied at several positions in each of `rows` examples."""
        return True

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        """[examples, outputs, ...], with the weight's elements in their order."""
        raise NotImplementedError

    def split(self, like_weight: Tensor, layout: Layout) -> Tensor:
        """[examples or 1, n]: a tensor of the weight's shape, in the order of `jacobian`."""
        return like_weight.reshape(1, -1)

    def independent_variance(self, shape: Sequence[int], layout: Layout) -> Tensor | None:
        """What the weight adds to each element of a result of this `shape`, if no element of the
        weight reaches two elements of one example. Then no Jacobian is needed."""
        return None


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
        return terms.sum_to_size(*G.shape[:2], *aligned(self.weight.fixed).shape[2:])

    def split(self, like_weight: Tensor, layout: Layout) -> Tensor:
        own = layout.split(like_weight)
        return own.reshape(len(own), -1)

    def independent_variance(self, shape: Sequence[int], layout: Layout) -> Tensor | None:
        own = layout.split(self.weight.fixed)[0].numel()
        if own * layout.rows != math.prod(shape) or not self.weight.is_distinct:
            return None
        variance = self.weight.variance
        return variance if self.factor is None else variance * self.factor.square()


@dataclass
class DenseUse(Use):
    """The result holds `input @ weight.T`, to whose elements the weight adds `variance`."""

    input: Tensor
    variance: Tensor

    def is_shared(self, rows: int) -> bool:
        return math.prod(self.input.shape[:-1]) != rows

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        (rows, q), (units, features) = G.shape[:2], self.weight.tensor.shape
        by_position = G.reshape(rows, q, -1, units).transpose(1, 2).flatten(2)
        return by_position.mT @ layout.split(self.input).reshape(rows, -1, features)

    def independent_variance(self, shape: Sequence[int], layout: Layout) -> Tensor | None:
        return None if self.is_shared(layout.rows) or not self.weight.is_distinct else self.variance


@dataclass
class ConvolutionUse(Use):
    """The result holds a convolution of `input`. `padding` is that at the start of each axis."""

    input: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    transposed: bool

    def _patches(self, image: Tensor, positions: Sequence[int]) -> Tensor:
        """[..., channels, *kernel, *positions]: a view of what the kernel covers at each place."""
        kernel, axes = self.weight.tensor.shape[2:], len(positions)
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, self.dilation, strict=True)]
        pads = []
        for axis in range(-1, -axes - 1, -1):
            length = (positions[axis] - 1) * self.stride[axis] + spans[axis]
            pads += [self.padding[axis], length - image.shape[axis] - self.padding[axis]]
        image = functional.pad(image, pads)
        for span, step, gap in zip(spans, self.stride, self.dilation, strict=True):
            image = image.unfold(-axes, span, step)[..., ::gap]
        return image.movedim(tuple(range(-axes, 0)), tuple(range(-2 * axes, -axes)))

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        (rows, q), channel_dim = G.shape[:2], -self.feature_dims
        input = layout.split(self.input)
        # An example may have several images, as a video has.
        input = input.reshape(rows, -1, *input.shape[channel_dim:])
        G = G.reshape(rows, q, -1, *G.shape[channel_dim:])
        images, groups = input.shape[1], self.groups
        positions = input.shape[3:] if self.transposed else G.shape[4:]
        places = math.prod(positions)
        if self.transposed:
            patches = self._patches(G, positions).reshape(rows, q, images, groups, -1, places)
            input = input.reshape(rows, images, groups, -1, places)
            return torch.einsum("bngip,bqngkp->bqgik", input, patches)
        patches = self._patches(input, positions).reshape(rows, images, groups, -1, places)
        G = G.reshape(rows, q, images, groups, -1, places)
        return torch.einsum("bqngop,bngkp->bqgok", G, patches)
