"""Recognises rows that have been rounded or rescaled, which their hashes cannot.

A row's sketch is the direction of a few fixed random projections of it. In an independent sample,
a row's nearest sketch is seldom much closer than its second nearest: a ratio under r has a chance
of about r at most. In an altered copy, almost every row has one that is.
"""

import torch
from torch import Tensor

from widegauss.data.examples import Examples
from widegauss.ops.sampling import Draws, Stream
from widegauss.reference.arguments import seed_tensor

SKETCH_SIZE = 16
_UNIT = 2**30  # sketches are kept as integers
_FEWEST, _MOST = 32, 64
_RATIO, _SHARE = 0.25, 0.75


def _projection(examples: Examples) -> Tensor:
    draws = Draws(seed_tensor(0, torch.device("cpu")), SKETCH_SIZE)
    return draws.normals(Stream.SKETCH, 1, examples[0][0].numel(), torch.float64)[0].T


def _sketches(x: Tensor, projection: Tensor) -> Tensor:
    projected = x.cpu().reshape(len(x), -1).double().nan_to_num(0.0) @ projection
    return (torch.nn.functional.normalize(projected, eps=1e-300) * _UNIT).round()


def sample_sketches(examples: Examples) -> Tensor:
    """The distinct sketches of a few rows, evenly spread."""
    x, _ = examples.spread(_MOST)
    return _sketches(x, _projection(examples)).long().unique(dim=0)


def holds_copies(examples: Examples, sketches: Tensor) -> bool:
    """Whether most of `sketches` have a twin of their own in `examples`. Too few cannot tell."""
    if len(sketches) < _FEWEST:
        return False
    known, projection = sketches.double(), _projection(examples)
    distances, rows = known.new_full((len(known), 2), torch.inf), sketches.new_zeros(len(known), 2)
    for first, x, _ in examples.batches():
        found = torch.cdist(
            known, _sketches(x, projection), compute_mode="donot_use_mm_for_euclid_dist"
        )
        numbers = torch.arange(first, first + len(x), device="cpu").expand_as(found)
        distances, places = torch.cat([distances, found], 1).topk(2, largest=False)
        rows = torch.cat([rows, numbers], 1).gather(1, places)
    twins = rows[distances[:, 0] < _RATIO * distances[:, 1], 0]
    return len(twins.unique()) >= _SHARE * len(sketches)
