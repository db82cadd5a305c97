"""What can be asked of the outputs' covariance, whether it is traced or drawn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor

from widegauss.propagation.covariance.gradients import Chunks, computed
from widegauss.propagation.model.model import Model, Tensors


@dataclass(frozen=True)
class Moments:
    """Q is `linear + remainder`. Each field has a row for each example."""

    mean: Tensor
    linear: Tensor  # what is odd in the noise: in the closed form J Σ J^T
    remainder: Tensor  # what activations, products and dropout add


@dataclass(frozen=True)
class ClosedForm(Moments):
    responses: Tensor  # [B, q, draws]: J times each of the `directions`
    # Whether a noisy value was rounded, compared or detached, or met an operation that was
    # linearised and is far from linear.
    may_jump: bool
    is_direct: bool  # whether the outputs are the one noisy layer's own result

    @classmethod
    def of_variances(cls, mean: Tensor, linear: Tensor, remainder: Tensor) -> "ClosedForm":
        """One that predicts no draws."""
        return cls(mean, linear, remainder, mean.new_empty(*mean.shape, 0), True, False)


Found = TypeVar("Found", bound=Moments)
# From some numbers and the mean, it yields some rows, some places among the numbers, and samples.
Drawing = Callable[[Model, range, Tensor], Iterator[tuple[slice, slice, Tensor]]]


def variances(Q: Tensor) -> Tensor:
    """[B, q], from blocks or from a diagonal."""
    return Q if Q.dim() == 2 else Q.diagonal(0, 1, 2)


class Covariance(ABC, Generic[Found]):
    """Its results have gradients, if the model `wants_gradients`. `directions` are the first draws
    of the noise, from `Model.noise`."""

    def __init__(self, model: Model, directions: Tensors | None = None) -> None:
        self.model, self.directions = model, directions or {}

    @abstractmethod
    def blocks(self) -> Found:
        """With Q [B, q, q]."""

    @abstractmethod
    def diagonal(self) -> Found:
        """With Q [B, q]."""

    @abstractmethod
    def joint(self) -> Found:
        """With Q [1, B q, B q]: the batch as one example."""

    def sample(self, numbers: range, mean: Tensor) -> Tensor:
        """[B, q, len(numbers)]: the outputs less their `mean`, in the draws with these numbers."""
        like = mean.new_empty(*mean.shape, len(numbers))
        return computed(self.model, partial(_samples, self._drawing(), numbers), like, mean)

    def sum_over_samples(
        self, function: Callable[..., Tensor], numbers: range, like: Tensor, *tensors: Tensor
    ) -> Tensor:
        """`function(self.sample(numbers, mean), *others)` for `tensors` = (mean, *others), without
        holding all the samples. It must be a sum over them, and keep the examples apart."""
        samples = partial(_samples, self._drawing(), numbers)

        def chunks(model: Model, mean: Tensor, *others: Tensor) -> Chunks:
            for (rows, *_), (some,) in samples(model, mean):
                yield rows, [function(some, *(tensor[rows] for tensor in others))]

        return computed(self.model, chunks, like, *tensors)

    @abstractmethod
    def _drawing(self) -> Drawing:
        """A graph keeps it, so it holds nothing large."""


def _samples(draw: Drawing, numbers: range, model: Model, mean: Tensor) -> Chunks:
    valid = model.plain.isfinite()[..., None]
    with model.progress("propagate: draws", len(numbers) * len(mean)) as advance:
        for rows, places, samples in draw(model, numbers, mean):
            yield (rows, slice(None), places), [samples.where(valid[rows], 0)]
            advance(len(samples) * samples.shape[2])
