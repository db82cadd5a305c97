"""Which elements of a tensor belong to which example.

A model may move its batch dimension, or merge it with another. So the backward pass carries one
more gradient, the probe: a mixture of the others in which each example has its own factor. At any
tensor, the right layout is the one under which each example's elements show that factor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from widegauss.propagation.model.model import tolerance


class ExamplesMixed(Exception):
    """The gradient at a source of noise is a sum over several examples."""


class Layout(NamedTuple):
    """Dimension `dim`, counted from the end, unflattens to (any number, `rows`, `inner`)."""

    rows: int
    dim: int = -1
    inner: int = 1
    part: slice = slice(None)  # the examples in hand

    def split(self, tensor: Tensor) -> Tensor:
        """[examples, ...]: each one's elements, or [1, ...] if `tensor` broadcasts over them."""
        if self.rows == 1 or tensor.dim() < -self.dim or tensor.shape[self.dim] == 1:
            return tensor[None]
        apart = tensor.unflatten(self.dim, (-1, self.rows, self.inner)).movedim(self.dim - 1, 0)
        return apart[self.part].flatten(self.dim - 1, self.dim)

    def parts(self, size: int, at_once: float) -> Iterator["Layout"]:
        """With as many examples in hand, of `size` elements each, as make `at_once` elements."""
        step = int(min(max(1, at_once / max(size, 1)), self.rows))
        return (self._replace(part=slice(row, row + step)) for row in range(0, self.rows, step))


class Probe:
    """For a batch of `rows` examples, and the `gradients` [outputs, rows, q] that start at M.

    With `guess`, it takes the first dimension that can hold the batch and reads nothing from the
    device. `guessed_right` then checks all of its guesses at once.
    """

    def __init__(self, gradients: Tensor, guess: bool) -> None:
        self.guess = guess
        self.fits: list[Tensor] = []
        outputs, self.rows, _ = gradients.shape
        # Cosines of whole numbers are spread out and never repeat.
        steps = torch.arange(max(outputs, self.rows), device=gradients.device).to(gradients.dtype)
        self.mixture, self.factors = 2 + steps[:outputs].cos(), (2 * steps[: self.rows]).cos()
        self.gradient = self.factors[:, None] * torch.tensordot(self.mixture, gradients.detach(), 1)

    @torch.no_grad()
    def layout(self, gradients: Tensor, probe: Tensor, feature_dims: int) -> Layout:
        """The layout of a tensor whose last `feature_dims` dimensions cannot hold the batch."""
        mixed = torch.tensordot(self.mixture.to(probe), gradients, 1)
        factors, allowed = self.factors.to(probe), tolerance(probe) * probe.norm()
        candidates = [
            Layout(self.rows, dim, inner)
            for dim in range(-probe.dim(), -feature_dims)
            if probe.shape[dim] % self.rows == 0
            for inner in dict.fromkeys([probe.shape[dim] // self.rows, 1])
        ]
        for layout in candidates:
            copies = probe.shape[layout.dim] // (self.rows * layout.inner)
            along = factors.repeat_interleave(layout.inner).repeat(copies)
            along = along.view(-1, *[1] * (-layout.dim - 1))
            fits = torch.addcmul(probe, mixed, along, value=-1).norm() <= allowed
            if self.guess:
                self.fits.append(fits.to(self.factors.device))
            if self.guess or fits:
                return layout
        raise ExamplesMixed

    def guessed_right(self) -> bool:
        return not self.fits or bool(torch.stack(self.fits).all())
