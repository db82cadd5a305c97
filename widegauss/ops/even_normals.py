"""Fixed standard normals that are spread evenly, for integrals over many outputs."""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from widegauss.ops._library import Op


@functools.lru_cache(maxsize=4)
def sobol_normals(points: int, dimensions: int) -> np.ndarray:
    """[points, dimensions]. Those that Sobol's sequence has no dimension for are random."""
    with torch.device("cpu"):
        engine = SobolEngine(min(dimensions, SobolEngine.MAXDIM), scramble=True, seed=0)
        even = engine.draw(points, dtype=torch.float64).numpy()
    rest = np.random.default_rng(0).random((points, dimensions - even.shape[1]))
    uniform = torch.from_numpy(np.hstack([even, rest]))
    return torch.special.ndtri(uniform.clamp(2**-31, 1 - 2**-31)).numpy()


def _latin_normals(pairs: int, dimensions: int) -> np.ndarray:
    """[pairs, dimensions]. With its negative, a column has one value in each of 2 pairs equally
    likely cells. Their place in the cells goes round evenly, so the columns share out the tails."""
    random = np.random.default_rng(0)
    places = (0.5 + np.arange(dimensions) * (math.sqrt(5) - 1) / 2) % 1
    tails = random.permuted(np.arange(pairs)[:, None] + places, axis=0) / (2 * pairs)
    sizes = torch.special.ndtri(torch.from_numpy(tails)).numpy()
    return sizes * random.choice([-1, 1], sizes.shape)


@functools.lru_cache(maxsize=4)
def _mirrored(pairs: int, dimensions: int) -> np.ndarray:
    # In more dimensions than this, Sobol's points repeat their patterns.
    first = sobol_normals(pairs, min(dimensions, max(pairs // 8, 1)))
    left, _, right = np.linalg.svd(first, full_matrices=False)
    uncorrelated = left @ right * math.sqrt(pairs)
    half = np.hstack([uncorrelated, _latin_normals(pairs, dimensions - first.shape[1])])
    return np.vstack([half, -half])


@functools.cache  # never evicted: a captured CUDA graph copies from this address
def _pinned(pairs: int, dimensions: int, dtype: torch.dtype) -> Tensor:
    """Only a copy from pinned memory never waits for the GPU."""
    return torch.from_numpy(_mirrored(pairs, dimensions)).to(dtype).pin_memory()


def _mirrored_like(like: Tensor, pairs: int, dimensions: int) -> Tensor:
    if like.is_cuda and torch.cuda.is_available():
        return _pinned(pairs, dimensions, like.dtype).to(like.device, non_blocking=True)
    normals = torch.from_numpy(_mirrored(pairs, dimensions)).to(like.dtype, copy=True)
    return normals.to(like.device, non_blocking=like.is_cuda)


# An op, since torch.compile cannot trace Sobol's sequence.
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
