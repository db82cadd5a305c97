"""Runs a stochastic body with a fresh draw of its weights for every example.

Each example goes through alone, under vmap, so no noise and no statistic is shared in a batch.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.layers import NOISE, GaussianLinear, NoiseSource
from widegauss.ops.sampling import Draws, Stream

_NOISE_VALUES = 2**22


class _Census:
    """Finds the dense layers that are applied once, to one vector, with weights of their own.

    Only for those is drawing the outputs the same as drawing the weights.
    """

    def __init__(self) -> None:
        self.uses: Counter[Gaussian] = Counter()
        self.on_one_vector: list[GaussianLinear] = []

    def of_weights(self, tensor: Gaussian) -> Tensor:
        self.uses[tensor] += 1
        return torch.zeros_like(tensor.mean)

    def of_outputs(self, layer: GaussianLinear, x: Tensor) -> None:
        if x.numel() == layer.in_features:
            self.on_one_vector.append(layer)

    def shortcuts(self) -> list[GaussianLinear]:
        return [
            layer
            for layer in self.on_one_vector
            if all(self.uses[t] == 1 for t in gaussians(layer))
        ]


class _Given:
    def __init__(self, noise: Mapping[nn.Module, Tensor]) -> None:
        self.noise = dict(noise)

    def of_weights(self, tensor: Gaussian) -> Tensor:
        if tensor not in self.noise:
            raise RuntimeError("the network uses its layers differently from one call to the next")
        return self.noise[tensor].reshape(tensor.mean.shape)

    def of_outputs(self, layer: GaussianLinear, x: Tensor) -> Tensor | None:
        return self.noise.pop(layer, None)


def _run(body: nn.Module, x: Tensor, source: NoiseSource) -> Tensor:
    token = NOISE.set(source)
    try:
        result: Tensor = body(x[None])[0]
    finally:
        NOISE.reset(token)
    return result


class PerExample:
    def __init__(self, body: nn.Module, example: Tensor) -> None:
        self.body, census = body, _Census()
        _run(body, example, census)
        shortcuts = census.shortcuts()
        covered = {tensor for layer in shortcuts for tensor in gaussians(layer)}
        self.sizes: dict[nn.Module, int] = {layer: layer.out_features for layer in shortcuts}
        self.sizes |= {t: t.mean.numel() for t in gaussians(body) if t not in covered}
        try:
            self._mapped(
                example[None],
                [example.new_zeros(1, n, dtype=self.dtype) for n in self.sizes.values()],
            )
            self.vectorised = True
        except RuntimeError:  # control flow that depends on the data: no census can be trusted
            self.sizes, self.vectorised = {t: t.mean.numel() for t in gaussians(body)}, False

    @property
    def dtype(self) -> torch.dtype:
        return next(gaussians(self.body)).mean.dtype

    def _one(self, x: Tensor, noise: Sequence[Tensor]) -> Tensor:
        return _run(self.body, x, _Given(dict(zip(self.sizes, noise, strict=True))))

    def _mapped(self, x: Tensor, noise: list[Tensor]) -> Tensor:
        result: Tensor = torch.vmap(self._one)(x, noise)
        return result

    def __call__(self, x: Tensor, draws: Draws) -> Tensor:
        """[rows, draws, ...]"""
        step, parts = max(1, min(64, _NOISE_VALUES // (draws.count * sum(self.sizes.values())))), []
        for first in range(0, len(x), step):
            rows = x[first : first + step]
            these = Draws(draws.seed, draws.count, draws.example + first, draws.first)
            noise = [
                these.normals(Stream.LAYERS + i, len(rows), n, self.dtype).flatten(0, 1)
                for i, n in enumerate(self.sizes.values())
            ]
            rows = rows.repeat_interleave(draws.count, 0)
            if self.vectorised:
                parts.append(self._mapped(rows, noise))
            else:
                parts.append(
                    torch.stack(
                        [self._one(row, each) for row, *each in zip(rows, *noise, strict=True)]
                    )
                )
        return torch.cat(parts).unflatten(0, (len(x), draws.count))
