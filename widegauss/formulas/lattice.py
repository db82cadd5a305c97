"""The rank-one lattices that `error_probability` integrates on."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor


@functools.lru_cache(maxsize=64)
def lattice_steps(points: int, dimensions: int) -> tuple[int, ...]:
    """A generating vector over `points`, in units of 2^-32.

    It is built one component at a time, each minimising the weighted P2 error among a spread of
    candidates. The weights fall quickly, since the tightest margins come first. Under a random
    shift any vector is unbiased: the choice only sets the variance.
    """
    candidates = np.arange(1, max(points // 2, 1) + 1)
    candidates = candidates[np.gcd(candidates, points) == 1]
    limit = min(256, max(8, 2**22 // points))
    if len(candidates) > limit:  # evenly spaced ones would all be near simple fractions
        spread = np.arange(limit) * (math.sqrt(5) - 1) / 2 % 1
        candidates = candidates[(spread * len(candidates)).astype(int)]
    x = np.outer(candidates, np.arange(points)) % points / points
    bernoulli = 2 * math.pi**2 * (x * x - x + 1 / 6)
    product, steps = np.ones(points), []
    for k in range(dimensions):
        errors = bernoulli @ product
        best = int(np.argmax(errors <= errors.min() + 1e-9))  # ties break alike on every machine
        product *= 1 + 0.3 / (k + 1) ** 2 * bernoulli[best]
        steps.append(int(candidates[best]) * 2**32 // points % 2**32)
    return tuple(steps)


@functools.cache  # never evicted: a captured CUDA graph copies from this address
def _host_steps(points: int, dimensions: int, pinned: bool) -> np.ndarray:
    steps = np.array(lattice_steps(points, dimensions), dtype=np.int64)
    if not pinned:
        return steps
    # Under torch.func a new tensor has no memory to read. A new thread is outside every transform.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: torch.from_numpy(steps).pin_memory().numpy()).result()


def steps_on(device: torch.device, points: int, dimensions: int) -> Tensor:
    """`lattice_steps` as a tensor, without waiting for a GPU.

    Nothing on the GPU is cached: under torch.compile, it could lie in a CUDA graph's pool.
    """
    pinned = device.type == "cuda" and dimensions > 0 and torch.cuda.is_available()
    return torch.from_numpy(_host_steps(points, dimensions, pinned)).to(device, non_blocking=True)
