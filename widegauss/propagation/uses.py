"""The ways in which an operation uses a noisy parameter, and each example's Jacobian by it.

A weight has one draw for all the positions where it is used, so its gradient is summed over an
example's positions before it is squared. `G` is the gradient of the outputs by the operation's
result, as [examples, outputs, *the example's share of that result].
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.layout import Layout
from widegauss.propagation.parameters import Elements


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

    def is_shared(self, rows: int) -> bool:
        """Whether the weight may be applied at several positions in each of `rows` examples."""
        return True

    def jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        """[examples, outputs, ...], with the weight's elements in their order."""
        raise NotImplementedError

    def flat_jacobian(self, G: Tensor, layout: Layout) -> Tensor:
        return self.jacobian(G, layout).reshape(*G.shape[:2], -1)

    def blocks(self, G: Tensor, layout: Layout, size: int) -> Iterator[tuple[slice, Tensor]]:
        """`flat_jacobian` in blocks of about `size` elements, each with its place in the last
        dimension. A block is added to Q while it is in cache."""
        yield slice(None), self.flat_jacobian(G, layout)

    def split(self, like_weight: Tensor, layout: Layout) -> Tensor:
        """[examples or 1, n]: a tensor of the weight's shape, in the order of `jacobian`."""
        return like_weight.reshape(1, -1)

    def split_draws(self, changes: Tensor, layout: Layout) -> Tensor:
        """[examples or 1, draws, n]: `split` of each of the weight's `changes`."""
        return changes.reshape(1, len(changes), self.weight.tensor.numel())

    def independent_variance(self, shape: Sequence[int], layout: Layout) -> Tensor | None:
        """What the weight adds to each element of a result of this `shape`, if no element of the
        weight reaches two elements of one example. Then no Jacobian is needed."""
        return None

    def moved(self, changes: Tensor, shape: Sequence[int]) -> Tensor:
        """[draws, *shape]: how the weight's `changes` move a result with independent elements."""
        raise NotImplementedError


def _product_blocks(G: Tensor, inputs: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    """The Jacobian G @ inputs of a matrix of weights, a few of its rows at a time.

    G is [examples, outputs, units, positions], and `inputs` [examples, positions, features].
    """
    (rows, q, units, _), features = G.shape, inputs.shape[2]
    step = max(1, size // max(rows * q * features, 1))
    for first in range(0, units, step):
        J = G[:, :, first : first + step].flatten(1, 2) @ inputs
        yield slice(first * features, (first + step) * features), J.view(rows, q, -1)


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

    def split_draws(self, changes: Tensor, layout: Layout) -> Tensor:
        own = layout.split(changes) if changes.dim() > -layout.dim else changes[None]
        return own.reshape(*own.shape[:2], math.prod(own.shape[2:]))

    def independent_variance(self, shape: Sequence[int], layout: Layout) -> Tensor | None:
        own = layout.split(self.weight.fixed)[0].numel()
        if own * layout.rows != math.prod(shape) or not self.weight.is_distinct:
            return None
        variance = self.weight.variance
        return variance if self.factor is None else variance * self.factor.square()

    def moved(self, changes: Tensor, shape: Sequence[int]) -> Tensor:
        missing = [1] * (len(shape) + 1 - changes.dim())
        changes = changes.reshape(len(changes), *missing, *changes.shape[1:])
        return (changes if self.factor is None else changes * self.factor).expand(-1, *shape)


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

    def blocks(self, G: Tensor, layout: Layout, size: int) -> Iterator[tuple[slice, Tensor]]:
        (rows, q), (units, features) = G.shape[:2], self.weight.tensor.shape
        if rows * q * units * features <= size:
            return super().blocks(G, layout, size)
        inputs = layout.split(self.input).reshape(rows, -1, features)
        return _product_blocks(G.reshape(rows, q, -1, units).mT, inputs, size)

    def independent_variance(self, shape: Sequence[int], layout: Layout) -> Tensor | None:
        return None if self.is_shared(layout.rows) or not self.weight.is_distinct else self.variance

    def moved(self, changes: Tensor, shape: Sequence[int]) -> Tensor:
        moved = functional.linear(self.input, changes.flatten(0, 1))
        return moved.view(*shape[:-1], len(changes), shape[-1]).movedim(-2, 0)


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

    def blocks(self, G: Tensor, layout: Layout, size: int) -> Iterator[tuple[slice, Tensor]]:
        (rows, q), image_dims = G.shape[:2], self.feature_dims
        units, *positions = G.shape[-image_dims:]
        has_one_image = math.prod(G.shape[2:-image_dims]) == 1
        if self.transposed or self.groups > 1 or not has_one_image:
            return super().blocks(G, layout, size)
        input = layout.split(self.input).reshape(rows, *self.input.shape[-image_dims:])
        patches = self._patches(input, positions).reshape(rows, -1, math.prod(positions))
        return _product_blocks(G.reshape(rows, q, units, -1), patches.mT, size)
