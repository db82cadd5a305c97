"""The ops behind `expected_cross_entropy` and `class_probabilities`, on checked rows.

Independent logits take one integral. Correlated ones take `pairs` points and their mirror images,
and their covariance is the two tensors of a `Covariance`.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss.formulas import correlated, independent, tilts
from widegauss.formulas.covariance import Covariance
from widegauss.formulas.tiles import elements_in_a_tile
from widegauss.ops._backward import define, define_with_slopes
from widegauss.ops._library import Gradients, Needs
from widegauss.ops.even_normals import even_normals, table_for_kernels

# Beyond this many normals for their own noise, classes share rows and start at other places.
_OWN_NORMALS, _LEAST_OWN_ROWS = 2**21, 64


def _one_for_each_row(M: Tensor, *_: Any) -> Tensor:
    return M.new_empty(M.shape[0])


independent_cross_entropy_op = define_with_slopes(
    "independent_cross_entropy(Tensor M, Tensor D, Tensor target, int ignore_index, bool fine)"
    " -> Tensor",
    reference=independent.independent_cross_entropy,
    fake=_one_for_each_row,
    kernel=lambda kernels, *args, slopes: kernels.independent_cross_entropy.default(*args, slopes),
    batched=["M", "D", "target"],
)


def _independent_backward(kernels: Any, *args: Any, needs: Needs) -> Gradients:
    gradients: Gradients = kernels.independent_probabilities_backward.default(*args)
    return gradients


independent_probabilities_op = define(
    "independent_probabilities(Tensor M, Tensor D, bool softmax, bool fine) -> Tensor",
    reference=independent.independent_probabilities,
    fake=lambda M, *_: M.new_empty(M.shape),
    backward=_independent_backward,
    batched=["M", "D"],
    reads_result=True,
)


def independent_cross_entropy(
    M: Tensor, D: Tensor, labels: Tensor, ignore_index: int, use_kernels: bool
) -> Tensor:
    op = independent_cross_entropy_op if use_kernels else independent.independent_cross_entropy
    loss: Tensor = op(M, D, labels, ignore_index, M.dtype == torch.float64)
    return loss


def independent_probabilities(M: Tensor, D: Tensor, link: str, use_kernels: bool) -> Tensor:
    op = independent_probabilities_op if use_kernels else independent.independent_probabilities
    p: Tensor = op(M, D, link == "softmax", M.dtype == torch.float64)
    return p


def _own_rows(D: Tensor, pairs: int) -> int:
    """How many rows of normals the classes' own noise takes."""
    classes = D.shape[1]
    shared = max(_OWN_NORMALS // pairs, _LEAST_OWN_ROWS, classes // pairs + 1)
    return min(classes, shared)


def _normals(Q: Tensor, D: Tensor, pairs: int) -> Tensor:
    return even_normals(Q, pairs, Q.shape[2], _own_rows(D, pairs))


def _table(Q: Tensor, D: Tensor, pairs: int) -> Tensor:
    return table_for_kernels(Q, pairs, Q.shape[2], _own_rows(D, pairs))


def _plain_cross_entropy(
    M: Tensor, Q: Tensor, D: Tensor, target: Tensor, ignore_index: int, pairs: int
) -> Tensor:
    normals = _normals(Q, D, pairs)
    return correlated.correlated_cross_entropy(M, Covariance(Q, D), target, ignore_index, normals)


def _cross_entropy_kernel(
    kernels: Any,
    M: Tensor,
    Q: Tensor,
    D: Tensor,
    target: Tensor,
    ignore_index: int,
    pairs: int,
    slopes: bool,
) -> Any:
    label = target.clamp(0, M.shape[1] - 1)[:, None]
    direction, offset, moved = (t[:, 0] for t in tilts.toward_errors(M, Covariance(Q, D), label))
    return kernels.correlated_cross_entropy.default(
        moved, Q, D, target, direction, offset, _table(Q, D, pairs), ignore_index, pairs, slopes
    )


_correlated_cross_entropy = define_with_slopes(
    "correlated_cross_entropy(Tensor M, Tensor Q, Tensor D, Tensor target, int ignore_index, "
    "int pairs) -> Tensor",
    reference=_plain_cross_entropy,
    fake=_one_for_each_row,
    kernel=_cross_entropy_kernel,
    batched=["M", "Q", "D", "target"],
    sloped=3,
)


def correlated_cross_entropy(
    M: Tensor, Q: Covariance, labels: Tensor, ignore_index: int, pairs: int, use_kernels: bool
) -> Tensor:
    op = _correlated_cross_entropy if use_kernels else _plain_cross_entropy
    loss: Tensor = op(M, *Q, labels, ignore_index, pairs)
    return loss


def _plain_softmax(
    M: Tensor, Q: Tensor, D: Tensor, tilted: bool, pairs: int
) -> tuple[Tensor, Tensor, Tensor]:
    return correlated.correlated_softmax(M, Covariance(Q, D), tilted, _normals(Q, D, pairs))


def _softmax_kernel(
    kernels: Any, M: Tensor, Q: Tensor, D: Tensor, tilted: bool, pairs: int
) -> tuple[Tensor, ...]:
    average, table = kernels.correlated_softmax.default, _table(Q, D, pairs)
    if not tilted:
        return *average(M, Q, D, table, [], pairs), M.new_empty(len(M), 0)
    parts, rows = [], max(1, elements_in_a_tile(M) // M.shape[1] ** 2)
    for mean, *spreads in zip(M.split(rows), Q.split(rows), D.split(rows), strict=True):
        direction, offset, moved = tilts.toward_each_class(mean, Covariance(*spreads))
        parts.append(average(mean, *spreads, table, [direction, offset, moved.softmax(2)], pairs))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _softmax_backward(kernels: Any, grad: Tensor, *args: Any, needs: Needs) -> Gradients:
    M, Q, D, *_, pairs = args
    backward = kernels.correlated_softmax_backward.default
    gradients: Gradients = backward(grad, M, Q, D, _table(Q, D, pairs), pairs)
    return gradients


def _fake_softmax(M: Tensor, Q: Tensor, D: Tensor, tilted: bool, pairs: int) -> tuple[Tensor, ...]:
    rows, q = M.shape
    return M.new_empty(rows, q), M.new_empty(rows, q), M.new_empty(rows, q if tilted else 0)


_correlated_softmax = define(
    "correlated_softmax(Tensor M, Tensor Q, Tensor D, bool tilted, int pairs)"
    " -> (Tensor, Tensor, Tensor)",
    reference=_plain_softmax,
    fake=_fake_softmax,
    kernel=_softmax_kernel,
    backward=_softmax_backward,
    batched=["M", "Q", "D"],
    kept=2,
)


def correlated_averages(
    M: Tensor, Q: Covariance, tilted: bool, pairs: int, use_kernels: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """See `formulas.correlated.correlated_softmax`."""
    op = _correlated_softmax if use_kernels else _plain_softmax
    plain, square, on_tilted_points = op(M, *Q, tilted, pairs)
    return plain, square, on_tilted_points
