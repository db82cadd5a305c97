"""Fixed standard normals that are spread evenly, for integrals over many outputs."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from widegauss.ops._library import Op

_CELLS = 2**SobolEngine.MAXBIT  # of the unit interval
_TABLE = 2**20  # entries of the largest table of Sobol's points that is cached


def _sobol_cells(points: int, dimensions: int) -> np.ndarray:
    """[points, dimensions]: the cell that each coordinate of Sobol's points lies in."""

    def draw() -> np.ndarray:
        with torch.device("cpu"):
            engine = SobolEngine(dimensions, scramble=True, seed=0)
            return engine.draw(points, dtype=torch.float64).mul_(_CELLS).int().numpy()

    with ThreadPoolExecutor(1) as outside_transforms:  # under torch.func, the engine does not run
        return outside_transforms.submit(draw).result()


_cached_cells = functools.lru_cache(maxsize=4)(_sobol_cells)


class SobolNormals:
    """A table [points, dimensions] in float64, which makes its rows when they are asked for.

    It holds up to 1,024 dimensions of Sobol's sequence, and the first are the most even. Each
    further block of dimensions takes the same points in a random order, and flips random bits in
    each column. That leaves a block as even as the first, and independent of the others.
    """

    def __init__(self, points: int, dimensions: int, device: torch.device) -> None:
        width = min(dimensions, 1024, max(_TABLE // points, 128))
        cells = (_cached_cells if points * width <= _TABLE else _sobol_cells)(points, width)
        random = np.random.default_rng(0)
        order = np.arange(points)[:, None].repeat(math.ceil(dimensions / width), 1)
        order[:, 1:] = random.permuted(order[:, 1:], axis=0)
        flips = random.integers(_CELLS, size=dimensions, dtype=np.int32)
        flips[:width] = 0
        self.cells, self.order, self.flips = (
            torch.as_tensor(array, device=device) for array in (cells, order, flips)
        )

    def __getitem__(self, points: slice) -> Tensor:
        cells = self.cells[self.order[points]].flatten(1)[:, : len(self.flips)] ^ self.flips
        middles = cells.double().sub_((_CELLS - 1) / 2).mul_(2 / _CELLS)  # from -1 to 1
        return middles.erfinv_().mul_(math.sqrt(2))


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
    cells = _sobol_cells(pairs, min(dimensions, max(pairs // 8, 1), SobolEngine.MAXDIM))
    first = torch.special.ndtri(torch.from_numpy(cells.clip(min=0.5) / _CELLS)).numpy()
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
