"""Fixed standard normals that are spread evenly, for integrals over many outputs.

Exported programs hold the op `mirrored_normals`, so its numbers never change.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from widegauss.ops._library import Op

_PADDING = 32  # kMostLanes, in csrc/math/team.h


def _sobol_normals(pairs: int, dimensions: int) -> np.ndarray:
    """[pairs, dimensions], whose columns are uncorrelated and have the variance 1."""
    with torch.device("cpu"):
        uniform = SobolEngine(dimensions, scramble=True, seed=0).draw(pairs, dtype=torch.float64)
    normals = torch.special.ndtri(uniform.clamp(min=0.5 / 2**SobolEngine.MAXBIT)).numpy()
    left, _, right = np.linalg.svd(normals, full_matrices=False)
    return left @ right * math.sqrt(pairs)


def _latin_normals(pairs: int, dimensions: int) -> np.ndarray:
    """[pairs, dimensions]. With its negative, a column has one value in each of 2 pairs equally
    likely cells. Their place in the cells goes round evenly, so the columns share out the tails."""
    random = np.random.default_rng(0)
    places = (0.5 + np.arange(dimensions) * (math.sqrt(5) - 1) / 2) % 1
    tails = random.permuted(np.arange(pairs)[:, None] + places, axis=0) / (2 * pairs)
    sizes = torch.special.ndtri(torch.from_numpy(tails)).numpy()
    return sizes * random.choice([-1, 1], sizes.shape)


@functools.lru_cache(maxsize=8)
def _table(pairs: int, dimensions: int, dtype: torch.dtype) -> np.ndarray:
    # In more dimensions than this, Sobol's points repeat their patterns.
    even = min(dimensions, max(pairs // 8, 1), SobolEngine.MAXDIM)
    normals = np.hstack([_sobol_normals(pairs, even), _latin_normals(pairs, dimensions - even)])
    padded = normals.take(np.arange(pairs + _PADDING), axis=0, mode="wrap")
    return torch.from_numpy(padded).T.to(dtype).contiguous().numpy()


@functools.cache  # never evicted: a captured CUDA graph copies from this address
def _pinned(pairs: int, dimensions: int, dtype: torch.dtype) -> Tensor:
    """Only a copy from pinned memory never waits for the GPU."""
    return torch.from_numpy(_table(pairs, dimensions, dtype)).pin_memory()


def table_for_kernels(like: Tensor, pairs: int, dimensions: int) -> Tensor:
    """[dimensions, pairs + 32]: one point of each pair, and then the first again. Never write to it."""
    if like.is_cuda and torch.cuda.is_available():
        return _pinned(pairs, dimensions, like.dtype).to(like.device, non_blocking=True)
    table = torch.from_numpy(_table(pairs, dimensions, like.dtype))
    return table.to(like.device, non_blocking=like.is_cuda)


def _mirrored_like(like: Tensor, pairs: int, dimensions: int) -> Tensor:
    half = table_for_kernels(like, pairs, dimensions)[:, :pairs].T
    return torch.cat([half, -half]).contiguous()


# An op, since neither torch.compile nor torch.func can run Sobol's sequence.
_op = Op(
    "mirrored_normals(Tensor like, int pairs, SymInt dimensions) -> Tensor",
    reference=_mirrored_like,
    fake=lambda like, pairs, dimensions: like.new_empty(2 * pairs, dimensions),
    kernel=lambda _, *args: _mirrored_like(*args),
)


def mirrored_normals(like: Tensor, pairs: int, dimensions: int) -> Tensor:
    """[2 pairs, dimensions]: points and their negatives.

    In the first pairs / 8 dimensions, they integrate every cubic exactly.
    """
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    normals: Tensor = _op.overload(empty, pairs, dimensions)
    return normals
