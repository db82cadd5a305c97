"""Fixed standard normals that are spread evenly, for integrals over many outputs.

A table holds one point of each pair, and the other is its negative. Both tables here are ops, since
neither torch.compile nor torch.func can run Sobol's sequence.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from widegauss.ops._library import Op

_PADDING = 32  # kMostLanes, in csrc/math/team.h
_UNCORRELATED, _ROUNDS = 128, 8  # how many dimensions are made so, and in how many rounds
_CELLS = 2**SobolEngine.MAXBIT
Table = Callable[..., np.ndarray]


def _sobol(pairs: int, dimensions: int, scramble: bool) -> np.ndarray:
    """Uniforms, [pairs, at most `dimensions`]. Beyond those, the points repeat their patterns."""
    even = min(dimensions, max(pairs // 8, 1), SobolEngine.MAXDIM)
    with torch.device("cpu"):
        engine = SobolEngine(even or 1, scramble=scramble, seed=0)
        return engine.draw(pairs, dtype=torch.float64).numpy()[:, :even]


def _quantiles(uniform: np.ndarray) -> np.ndarray:
    return torch.special.ndtri(torch.from_numpy(uniform).clamp(min=0.5 / _CELLS)).numpy()


def _latin(pairs: int, dimensions: int, random: np.random.Generator) -> np.ndarray:
    """Negative normals, [pairs, dimensions]. A column has one in each of `pairs` equally likely
    cells. Their place in the cells goes round evenly, so the columns share out the tails."""
    places = (0.5 + np.arange(dimensions) * (math.sqrt(5) - 1) / 2) % 1
    tails = random.permuted(np.arange(pairs)[:, None] + places, axis=0) / (2 * pairs)
    return torch.special.ndtri(torch.from_numpy(tails)).numpy()


def _even(pairs: int, rank: int, own: int) -> np.ndarray:
    """[rank + own, pairs + 32]: each row goes round again, as the kernels read it.

    The first dimensions are the most even. In turns, each is made uncorrelated with those before
    it, and is given one value in each cell again. The last `own` are in a random order, so one that
    starts at another place is as good as a new one. No dimension depends on how many follow it, so
    a masked class, which comes last, changes nothing for the others.
    """
    shifts, orders, signs = np.random.default_rng(0).spawn(3)
    cells = (_sobol(pairs, rank, scramble=False) * _CELLS).astype(int)
    sobol = _quantiles((cells ^ shifts.integers(_CELLS, size=cells.shape[1])) / _CELLS)
    latin = _latin(pairs, rank + own - sobol.shape[1], orders)
    normals = np.hstack([sobol, latin * signs.choice([-1, 1], latin.T.shape).T])
    first = normals[:, : min(_UNCORRELATED, (pairs + 1) // 2)]
    sizes = np.sort(-_latin(pairs, first.shape[1], orders), axis=0)
    for _ in range(_ROUNDS):
        basis, triangle = np.linalg.qr(first)
        ranks = abs(basis).argsort(0).argsort(0)
        first[:] = np.take_along_axis(sizes, ranks, 0) * np.sign(basis * triangle.diagonal())
    return normals.take(np.arange(pairs + _PADDING), axis=0, mode="wrap").T


def _mirrored(pairs: int, dimensions: int) -> np.ndarray:
    """[2 pairs, dimensions]. Programs exported by 0.3 and 0.4 hold these very numbers."""
    sobol, random = _quantiles(_sobol(pairs, dimensions, scramble=True)), np.random.default_rng(0)
    latin = _latin(pairs, dimensions - sobol.shape[1], random)
    left, _, right = np.linalg.svd(sobol, full_matrices=False)
    half = np.hstack([left @ right * math.sqrt(pairs), latin * random.choice([-1, 1], latin.shape)])
    return np.vstack([half, -half])


@functools.lru_cache(maxsize=8)
def _cached(table: Table, sizes: tuple[int, ...], dtype: torch.dtype) -> np.ndarray:
    return torch.from_numpy(table(*sizes)).to(dtype).contiguous().numpy()


@functools.cache  # never evicted: a captured CUDA graph copies from this address
def _pinned(table: Table, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Only a copy from pinned memory never waits for the GPU."""
    return torch.from_numpy(_cached(table, sizes, dtype)).pin_memory()


def _beside(table: Table, like: Tensor, *sizes: int) -> Tensor:
    """On a CPU, the result is the cache's own memory."""
    key = (table, sizes, like.dtype)
    pins = like.is_cuda and torch.cuda.is_available()
    host = _pinned(*key) if pins else torch.from_numpy(_cached(*key))
    return host.to(like.device, non_blocking=like.is_cuda)


def _register(schema: str, table: Table, shape: Callable[..., tuple[int, int]]) -> Op:
    return Op(
        schema,
        reference=lambda *args: _beside(table, *args).clone(),
        fake=lambda like, *sizes: like.new_empty(shape(*sizes)),
        kernel=lambda _, *args: _beside(table, *args).clone(),
    )


_op = _register(
    "even_normals(Tensor like, int pairs, SymInt rank, SymInt own) -> Tensor",
    _even,
    lambda pairs, rank, own: (rank + own, pairs + _PADDING),
)
_register(
    "mirrored_normals(Tensor like, int pairs, SymInt dimensions) -> Tensor",
    _mirrored,
    lambda pairs, dimensions: (2 * pairs, dimensions),
)


def table_for_kernels(like: Tensor, pairs: int, rank: int, own: int) -> Tensor:
    """[rank + own, pairs + 32], inside an op's kernel. It must not be written to."""
    return _beside(_even, like, pairs, rank, own)


def even_normals(like: Tensor, pairs: int, rank: int, own: int) -> Tensor:
    """[rank + own, pairs]: the same numbers, under any of torch's transforms."""
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    normals: Tensor = _op.overload(empty, pairs, rank, own)
    return normals[:, :pairs]
