"""An epoch's batches: shuffled, augmented, prepared and weighted, on the network's device."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from widegauss._utils import checks
from widegauss.data.examples import Examples, as_examples, from_loader
from widegauss.data.tensors import UNKNOWN, Batch, Targets, checked, input_and_label
from widegauss.nn.base import moved
from widegauss.nn.network import Network
from widegauss.training import weights as weighting

Augment = Callable[[Tensor], Tensor]
Weighted = tuple[Tensor, Tensor, Tensor | None]


class Batches:
    """Iterating gives one epoch. A DataLoader makes its own batches, with its own sampler."""

    def __init__(
        self,
        net: Network,
        x: Any,
        y: Any,
        *,
        targets: Targets,
        size: int | None,
        augment: Augment | None,
        class_weight: Any,
        sample_weight: Any,
    ) -> None:
        self.net, self.targets, self.augment = net, targets, augment
        self.loader = x if isinstance(x, DataLoader) and y is None else None
        if self.loader is None:
            self.examples = as_examples(x, y, targets, strict=False)
        elif sample_weight is None:
            self.examples = from_loader(self.loader, targets, in_any_epoch=True)
        else:
            raise TypeError(
                "a DataLoader hides which row is which: with sample_weight, pass its data set"
            )
        known = (self.examples.labels() != UNKNOWN).nonzero()[:, 0] if self.examples.table else None
        by_row = weighting.of_rows(sample_weight, len(self.examples), known)
        if known is not None:
            self.examples = self.examples.subset(known)
        self._set_weights(class_weight, by_row)
        rows = len(self.examples)
        size = min(250, max(16, rows // 40)) if size is None else checks.integer("batch_size", size)
        self.steps = -(-rows // size) if self.loader is None else len(self.loader)
        if self.steps == 0:
            raise ValueError("the loader gives no batches")

    def _set_weights(self, class_weight: Any, by_row: Tensor | None) -> None:
        """`weights` has one for each row or, with a loader, one for each class."""
        weights = in_use = by_row
        if class_weight is not None:
            if self.examples.has_real_targets:
                raise ValueError("a regression has no classes for class_weight: use sample_weight")
            labels = self.examples.labels()
            by_class = weighting.of_classes(class_weight, labels, self.net.out_features)
            in_use = by_class[labels] if by_row is None else by_class[labels] * by_row
            weights = in_use if self.loader is None else by_class
        self.weights = None
        if weights is not None and in_use is not None:
            self.weights = weighting.scaled(weights, in_use).to(self.net.device, self.net.dtype)

    @torch.no_grad()
    def _prepared(self, x: Tensor, y: Tensor) -> Batch:
        x = self.net.place(x)
        x = self.net.prepare(x if self.augment is None else self.augment(x))
        return x, moved(y, self.net.device)

    @functools.cached_property
    def _held(self) -> Batch:
        """All the rows on the device: prepared, or if they are to be augmented, as they are."""
        batches = ((x, y) for _, x, y in self.examples.batches())
        if self.augment is None:
            batches = (self._prepared(x, y) for x, y in batches)
        inputs, labels = (
            torch.cat(part).to(self.net.device) for part in zip(*batches, strict=True)
        )
        return inputs, labels

    def _weights_at(self, index: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[moved(index, self.net.device)]

    def _shuffled(self, examples: Examples) -> Iterator[Weighted]:
        order = torch.randperm(len(examples), device="cpu")
        if not examples.in_memory:
            for rows in order.tensor_split(self.steps):
                yield *self._prepared(*examples.fetch(rows)), self._weights_at(rows)
            return
        for rows in moved(order, self.net.device).tensor_split(self.steps):
            x, y = (held.index_select(0, rows) for held in self._held)
            if self.augment is not None:
                x, y = self._prepared(x, y)
            yield x, y, self._weights_at(rows)

    def __iter__(self) -> Iterator[Weighted]:
        if self.loader is None:
            yield from self._shuffled(self.examples)
            return
        for batch in self.loader:
            x, y = self._prepared(*checked(*input_and_label(batch), self.targets))
            yield x, y, self._weights_at(y)


@dataclass(frozen=True)
class Jitter:
    """A random affine map of each image, [B, H, W] or [B, C, H, W], on a background of zeros.

    With the image spanning -1 to 1, each of the map's six entries is within `amount` of the
    identity's.
    """

    amount: float

    def __post_init__(self) -> None:
        checks.positive("jitter", self.amount)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() not in (3, 4):
            raise ValueError(f"x has shape {tuple(x.shape)}, but jitter needs a batch of images")
        images = x if x.dim() == 4 else x[:, None]
        identity = torch.eye(2, 3, dtype=x.dtype, device=x.device)
        maps = x.new_empty(len(x), 2, 3).uniform_(-self.amount, self.amount) + identity
        grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False).reshape(x.shape)
