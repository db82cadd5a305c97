"""Picks or builds the one CUDA library that all of a process's cards share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from widegauss.native import architectures, cache, cuda_plan
from widegauss.native.build import BuildError


@dataclass(frozen=True)
class Library:
    path: Path
    codes: list[str]
    gap: str = ""  # why some card that was asked for has no code in it

    def runs_on(self, card: int) -> bool:
        return architectures.runs_on(self.codes, card)


def built_for(cards: Sequence[int], with_ptx: Collection[int] = ()) -> Library:
    """Needs nvcc, but no card. A card that is too old for nvcc is left out."""
    toolkit = cuda_plan.find_toolkit()
    codes = architectures.codes_for(toolkit.architectures(), cards, with_ptx)
    too_old = [f"sm_{card}" for card in cards if not architectures.runs_on(codes, card)]
    gap = f"CUDA {toolkit.version} cannot compile for {' or '.join(too_old)}" if too_old else ""
    if not codes:
        raise BuildError(gap)
    target = {"architectures": " ".join(codes)}  # not nvcc's version, which a later run lacks
    path = cache.library("cuda", target, lambda: cuda_plan.plan(toolkit, codes))
    return Library(path, codes, gap)


def for_cards(cards: Sequence[int]) -> Library:
    """A cached library that serves them all; else a new one; else the best of the cached."""

    def served(library: Library) -> int:
        return sum(library.runs_on(card) for card in cards)

    def merit(library: Library) -> tuple[int, int]:
        return served(library), sum(f"sm_{card}" in library.codes for card in cards)

    cached = [Library(path, facts["architectures"].split()) for path, facts in cache.built("cuda")]
    best = max(cached, key=merit, default=None)
    if best is not None and served(best) == len(cards):
        return best
    try:
        return built_for(cards)
    except BuildError as error:
        if best is None or not served(best):
            raise
        return Library(best.path, best.codes, str(error))
