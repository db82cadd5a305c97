"""Runs a stochastic body with a fresh draw of its weights for every example.

Each example goes through alone, under vmap, so no noise and no statistic is shared in a batch.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from widegauss.nn.body import run_body
from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.layers import GaussianLinear
from widegauss.nn.noise import NoNoise, Source
from widegauss.ops.sampling import Draws, Stream

_NOISE_VALUES = 2**22
_MOST_ROWS = 64


class _UseCounter(NoNoise):
    """Finds the dense layers that are applied once, to one vector, with weights of their own.

    Only for those is drawing the outputs the same as drawing the weights.
    """

    def __init__(self) -> None:
        self.uses: Counter[Gaussian] = Counter()
        self.on_one_vector: list[GaussianLinear] = []

    def weights(self, tensor: Gaussian) -> Tensor:
        self.uses[tensor] += 1
        return super().weights(tensor)

    def output_noise(self, layer: GaussianLinear, x: Tensor) -> None:
        if x.numel() == layer.in_features:
            self.on_one_vector.append(layer)

    def shortcuts(self) -> list[GaussianLinear]:
        return [
            layer
            for layer in self.on_one_vector
            if all(self.uses[tensor] == 1 for tensor in layer.tensors())
        ]


class _Given(Source):
    def __init__(self, noise: Mapping[nn.Module, Tensor]) -> None:
        self.noise = dict(noise)

    def weights(self, tensor: Gaussian) -> Tensor:
        if tensor not in self.noise:
            raise RuntimeError("the network uses its layers differently from one call to the next")
        mean, std = tensor.moments()
        return torch.addcmul(mean, std, self.noise[tensor].reshape(mean.shape))

    def output_noise(self, layer: GaussianLinear, x: Tensor) -> Tensor | None:
        return self.noise.pop(layer, None)


class PerExample:
    def __init__(self, body: nn.Module, example: Tensor) -> None:
        self.body, counter = body, _UseCounter()
        self.dtype = next(gaussians(body)).mean.dtype
        run_body(body, example[None], counter)
        shortcuts = counter.shortcuts()
        covered = {tensor for layer in shortcuts for tensor in layer.tensors()}
        # How many normals each layer's outputs, or each other tensor, takes in one draw.
        self.sizes: dict[nn.Module, int] = {layer: layer.out_features for layer in shortcuts}
        self.sizes |= {t: t.mean.numel() for t in gaussians(body) if t not in covered}
        silence = [example.new_zeros(1, size, dtype=self.dtype) for size in self.sizes.values()]
        try:
            self._mapped(example[None], silence)
            self.run = self._mapped
        except (
            RuntimeError
        ):  # control flow that depends on the data: no count of uses can be trusted
            self.sizes = {t: t.mean.numel() for t in gaussians(body)}
            self.run = self._looped

    def _one(self, x: Tensor, noise: Sequence[Tensor]) -> Tensor:
        return run_body(self.body, x[None], _Given(dict(zip(self.sizes, noise, strict=True))))[0]

    def _mapped(self, x: Tensor, noise: list[Tensor]) -> Tensor:
        result: Tensor = torch.vmap(self._one)(x, noise)
        return result

    def _looped(self, x: Tensor, noise: list[Tensor]) -> Tensor:
        return torch.stack([self._one(row, own) for row, *own in zip(x, *noise, strict=True)])

    def __call__(self, x: Tensor, draws: Draws) -> Tensor:
        """[rows, draws, ...]"""
        normals_per_row = draws.count * sum(self.sizes.values())
        step, parts = max(1, min(_MOST_ROWS, _NOISE_VALUES // normals_per_row)), []
        for first in range(0, len(x), step):
            rows = x[first : first + step]
            these = Draws(draws.seed, draws.count, draws.example + first, draws.first)
            noise = [
                these.normals(Stream.LAYERS + i, len(rows), size, self.dtype).flatten(0, 1)
                for i, size in enumerate(self.sizes.values())
            ]
            parts.append(self.run(rows.repeat_interleave(draws.count, 0), noise))
        return torch.cat(parts).unflatten(0, (len(x), draws.count))
