"""Picks or builds the one CUDA library that all of a process's GPUs share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from widegauss.native import architectures, cache, cuda_plan
from widegauss.native.build import BuildError


@dataclass(frozen=True)
class Library:
    path: Path
    codes: list[str]
    gap: str = ""  # why some GPU that was asked for has no code in it

    def runs_on(self, gpu: int) -> bool:
        return architectures.runs_on(self.codes, gpu)


def built_for(gpus: Sequence[int], with_ptx: Collection[int] = ()) -> Library:
    """Needs nvcc, but no GPU. A GPU that is too old for nvcc is left out."""
    toolkit = cuda_plan.find_toolkit()
    codes = architectures.codes_for(toolkit.architectures(), gpus, with_ptx)
    too_old = [f"sm_{gpu}" for gpu in gpus if not architectures.runs_on(codes, gpu)]
    gap = f"CUDA {toolkit.version} cannot compile for {' or '.join(too_old)}" if too_old else ""
    if not codes:
        raise BuildError(gap)
    target = {"architectures": " ".join(codes)}  # not nvcc's version, which a later run lacks
    path = cache.library("cuda", target, lambda: cuda_plan.plan(toolkit, codes))
    return Library(path, codes, gap)


def for_gpus(gpus: Sequence[int]) -> Library:
    """A cached library that serves them all; else a new one; else the best of the cached."""

    def served(library: Library) -> int:
        return sum(library.runs_on(gpu) for gpu in gpus)

    def merit(library: Library) -> tuple[int, int]:
        return served(library), sum(f"sm_{gpu}" in library.codes for gpu in gpus)

    cached = [Library(path, facts["architectures"].split()) for path, facts in cache.built("cuda")]
    best = max(cached, key=merit, default=None)
    if best is not None and served(best) == len(gpus):
        return best
    try:
        return built_for(gpus)
    except BuildError as error:
        if best is None or not served(best):
            raise
        return Library(best.path, best.codes, str(error))
