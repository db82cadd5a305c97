"""Philox draws, in the layout of csrc/math/philox.h."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from widegauss.activations import Activation
from widegauss.formulas import tiles

WORD = 2**32 - 1


def _multiply_wide(a: Tensor, b: int) -> tuple[Tensor, Tensor]:
    product = a * b  # wraps round, and so keeps all 64 bits
    return (product >> 32) & WORD, product & WORD


def philox(seed: Tensor, counter: Sequence[Tensor]) -> Tensor:
    """Philox4x32-10 on words held in int64. The four results are a new last dimension."""
    c0, c1, c2, c3 = torch.broadcast_tensors(*counter)
    k0, k1 = seed & WORD, (seed >> 32) & WORD
    for _ in range(10):
        high0, low0 = _multiply_wide(c0, 0xD2511F53)
        high1, low1 = _multiply_wide(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & WORD, (k1 + 0xBB67AE85) & WORD
    return torch.stack([c0, c1, c2, c3], -1)


def standard_normal(
    seed: Tensor, where: Sequence[int], rows: int, count: int, units: int, dtype: torch.dtype
) -> Tensor:
    """[rows, count, units]. `where` is the stream, and the first example, unit and draw."""
    stream, example, unit, draw = where
    extents = (1, rows, units, count)
    if draw % 4 or not all(0 <= at <= 2**32 - n for at, n in zip(where, extents, strict=True)):
        raise ValueError(
            "streams, examples, units and draws are numbered from 0 to 2^32, "
            "and the first draw must be a multiple of 4"
        )
    groups = -(-count // 4)

    def numbers(first: int, size: int) -> Tensor:
        return torch.arange(first, first + size, device=seed.device)

    counter = [
        numbers(unit, units),
        numbers(example, rows)[:, None, None],
        numbers(draw // 4, groups)[:, None],
        numbers(stream, 1),
    ]
    uniform = (philox(seed, counter).double() + 0.5) * 2**-32
    radius = torch.sqrt(-2 * uniform[..., 0::2].log())
    angle = 2 * math.pi * (uniform[..., 1::2] - 0.5)
    normals = torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(-2)
    return normals.mT.flatten(1, 2)[:, :count].to(
        dtype, memory_format=torch.contiguous_format, copy=True
    )


def conditional_moments(
    mean: Tensor,
    var: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    seed: Tensor,
    where: Sequence[int],
    count: int,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """Draws the hidden units, and gives the outputs' means and variances given them."""
    (rows, width), (stream, example, unit, draw) = mean.shape, where
    shape = (rows, count, len(weight_mean))
    centre, spread = (mean.new_zeros(shape, dtype=torch.float64) for _ in range(2))
    var, weight_std = var.expand_as(mean), weight_std.expand_as(weight_mean)
    # A user's function may have a parameter for each unit, so it gets them all at once.
    tile = width if activation.kind is None else tiles.units_in_a_tile(mean, count)
    tile = max(1, min(tile, width))
    step = max(1, tiles.elements_in_a_tile(mean) // max(1, count * tile))
    for first_unit in range(0, width, tile):
        units = slice(first_unit, first_unit + tile)
        means, variances = weight_mean[:, units].double(), weight_std[:, units].double().square()
        for first in range(0, rows, step):
            part = slice(first, first + step)
            mu, sigma = mean[part, None, units], var[part, None, units].sqrt()
            at = (stream, example + first, unit + first_unit, draw)
            y = mu + sigma * standard_normal(seed, at, len(mu), count, mu.shape[-1], mean.dtype)
            phi = activation(y.flatten(0, 1)).reshape(y.shape).double()
            centre[part] += phi @ means.T
            spread[part] += phi.square() @ variances.T
    return centre.to(mean.dtype), spread.to(mean.dtype)
