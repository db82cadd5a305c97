"""What the ops of moments have in common."""

from typing import Any

from torch import Tensor

from widegauss.activations import Activation

ACTIVATION = ["int kind", "float parameter"]


def has_kernel(phi: Activation) -> bool:
    """A user's own function has none, and its moments are the reference's."""
    return phi.kind is not None


def twin_options(kind: int, parameter: float, diagonal: bool) -> dict[str, Any]:
    return {
        "activation": Activation.from_kind(kind, parameter),
        "covariance": "diagonal" if diagonal else "full",
    }


def fake_moments(rows: int, weight: Tensor, diagonal: bool) -> tuple[Tensor, Tensor]:
    q = weight.shape[0]
    return weight.new_empty(rows, q), weight.new_empty((rows, q) if diagonal else (rows, q, q))


def expanded(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.expand_as(like)


def as_matrix(std: Tensor) -> Tensor:
    """A number or a vector as one row."""
    return std if std.dim() == 2 else std.reshape(1, std.numel())


def batched(like: Tensor, M: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    """M and Q with the leading dimensions of `like`."""
    if like.dim() == 2:
        return M, Q
    return M.reshape(*like.shape[:-1], M.shape[1]), Q.reshape(*like.shape[:-1], *Q.shape[1:])
