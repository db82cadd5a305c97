"""Checks and shapes of the ops' arguments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.precision import widened
from widegauss.activations import Activation
from widegauss.formulas.covariance import Covariance
from widegauss.formulas.linear import nan_if_negative
from widegauss.ops.low_rank import LowRank

Operand = Tensor | float
Seed = int | Tensor | None


class ArgumentChecker:
    """Checks an op's arguments against its first tensor, which sets their dtype and device."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
        self.name, self.dtype, self.device = name, widened(tensor.dtype), tensor.device
        if self.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, "
                "but must be float32, float64, float16 or bfloat16"
            )

    def same_device(self, name: str, value: Tensor) -> None:
        if value.device != self.device:
            raise ValueError(f"{name} is on {value.device}, but {self.name} is on {self.device}")

    def tensor(self, name: str, value: Operand, *, widen: bool = True) -> Tensor:
        """`value` as a tensor. As in torch, one with no dimensions counts as a number."""
        if isinstance(value, Tensor) and value.dtype == self.dtype and value.device == self.device:
            return value
        if isinstance(value, int | float):
            return torch.full((), value, dtype=self.dtype, device=self.device)
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor or a number")
        if value.dim() == 0 and value.is_floating_point():
            return value.to(self.device, self.dtype)
        self.same_device(name, value)
        if widened(value.dtype) != self.dtype:
            raise TypeError(
                f"{name} has dtype {value.dtype}, but {self.name} calls for {self.dtype}"
            )
        return value.to(self.dtype) if widen and value.dtype != self.dtype else value

    def broadcastable(
        self, name: str, value: Operand, owner: str, shape: Sequence[int], *, widen: bool = True
    ) -> Tensor:
        """`tensor`, for a value that must broadcast to `shape`. It is not expanded."""
        tensor = self.tensor(name, value, widen=widen)
        if tensor.shape != shape and not broadcasts(tensor.shape, shape):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, "
                f"which does not broadcast to {owner}'s {tuple(shape)}"
            )
        return tensor

    def low_rank(self, name: str, value: LowRank, shape: Sequence[int]) -> LowRank:
        """The covariance of outputs of that shape, with NaN where its diagonal is negative."""
        factor = self.tensor(f"{name}.factor", value.factor)
        diagonal = self.tensor(f"{name}.diagonal", value.diagonal)
        if factor.shape[:-1] != shape:
            raise ValueError(
                f"{name}.factor has shape {tuple(factor.shape)}, "
                f"but {self.name} calls for ({', '.join(map(str, shape))}, rank)"
            )
        if diagonal.shape != shape:
            raise ValueError(
                f"{name}.diagonal has shape {tuple(diagonal.shape)}, "
                f"but {self.name} calls for {tuple(shape)}"
            )
        return LowRank(factor, nan_if_negative(diagonal))

    def layer(
        self, names: tuple[str, str], mean: Tensor, std: Operand, below: str, inputs: int
    ) -> tuple[Tensor, Tensor]:
        mean = self.tensor(names[0], mean)
        if mean.dim() != 2 or mean.shape[1] != inputs or mean.shape[0] < 1:
            raise ValueError(
                f"{names[0]} has shape {tuple(mean.shape)}, but must have shape "
                f"(outputs, {inputs}), with at least one output, to follow {below}"
            )
        return mean, self.broadcastable(names[1], std, names[0], mean.shape)

    def bias(self, name: str, value: Operand | None, outputs: int) -> Tensor | None:
        return None if value is None else self.broadcastable(name, value, "the layer", (outputs,))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    extra = len(to) - len(shape)
    return extra >= 0 and all(size == 1 or size == to[extra + i] for i, size in enumerate(shape))


def units(name: str, tensor: Tensor) -> int:
    """The size of the last dimension."""
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimensions, but must have shape (..., features)")
    return tensor.shape[-1]


def rows_of(tensor: Tensor, kept: int = 1) -> Tensor:
    """All but the last `kept` dimensions as one."""
    if tensor.dim() == kept + 1:
        return tensor
    cut = tensor.dim() - kept
    return tensor.reshape(math.prod(tensor.shape[:cut]), *tensor.shape[cut:])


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


def has_kernel(phi: Activation) -> bool:
    """A user's own function has none, so the reference implementation runs."""
    return phi.kind is not None


def is_diagonal(covariance: str) -> bool:
    return checks.choice("covariance", covariance, ("full", "diagonal")) == "diagonal"


def hidden_and_layer(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    bias_mean: Operand | None,
    bias_std: Operand | None,
    *,
    widen: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The tensors of `output_moments` and `linear_moments`, checked but not expanded."""
    check = ArgumentChecker("mean", mean)
    names = ("weight_mean", "weight_std")
    weight_mean, weight_std = check.layer(
        names, weight_mean, weight_std, "mean", units("mean", mean)
    )
    outputs = weight_mean.shape[0]
    return (
        check.tensor("mean", mean, widen=widen),
        check.broadcastable("var", var, "mean", mean.shape, widen=widen),
        weight_mean,
        weight_std,
        check.bias("bias_mean", bias_mean, outputs),
        check.bias("bias_std", bias_std, outputs),
    )


def seed_tensor(seed: Seed, device: torch.device) -> Tensor:
    """64 bits on `device`. None takes them from torch's global generator."""
    if seed is None:
        return torch.randint(0, 2**62, (), device=device)
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64 or seed.numel() != 1:
            raise TypeError(
                f"seed has dtype {seed.dtype} and shape {tuple(seed.shape)}, but must be one int64"
            )
        return seed.reshape(()).to(device)
    bits = checks.integer("seed", seed, -(2**63), 2**64 - 1)
    return torch.full((), bits - 2**64 if bits >= 2**63 else bits, dtype=torch.int64, device=device)


def lattice_seed(seed: Seed, M: Tensor) -> Tensor:
    """Two classes need no randomness, so they leave the global generator alone."""
    return seed_tensor(0 if seed is None and M.shape[-1] == 2 else seed, M.device)


def logits(
    check: ArgumentChecker, M: Tensor, Q: Tensor | LowRank
) -> tuple[Tensor, Tensor | LowRank]:
    """M and Q with one batch dimension. Q is full, a diagonal of M's shape, or a `LowRank`."""
    classes = units("M", M)
    if classes < 2:
        raise ValueError(f"M has shape {tuple(M.shape)}, but there must be at least two classes")
    flat = rows_of(check.tensor("M", M))
    if isinstance(Q, LowRank):
        factor, diagonal = check.low_rank("Q", Q, M.shape)
        return flat, LowRank(rows_of(factor, 2), rows_of(diagonal))
    Q = check.tensor("Q", Q)
    if Q.shape != (M.shape if Q.dim() == M.dim() else (*M.shape, classes)):
        raise ValueError(
            f"Q has shape {tuple(Q.shape)}, but M calls for {(*M.shape, classes)}, "
            f"or {tuple(M.shape)} for its diagonal alone"
        )
    return flat, rows_of(Q, Q.dim() - M.dim() + 1)


def covariance(Q: Tensor | LowRank) -> Covariance:
    """A full or low-rank Q with one batch dimension, as the softmax ops take it."""
    return Covariance(*Q) if isinstance(Q, LowRank) else Covariance(Q, Q.new_empty(Q.shape[0], 0))


def as_independent_pair(Q: Tensor) -> Tensor:
    """For two classes, variances [rows, 2] that give their difference the variance that Q does."""
    own = nan_if_negative(Q.diagonal(0, 1, 2)).sum(1)
    difference = own - Q[:, 0, 1] - Q[:, 1, 0]
    is_rounding = (difference < 0) & (difference > -32 * torch.finfo(Q.dtype).eps * own)
    return (torch.where(is_rounding, 0.0, difference) / 2)[:, None].expand(-1, 2)


def classification(M: Tensor, Q: Tensor, target: Tensor, points: int) -> tuple[Tensor, ...]:
    """M, Q and target with one batch dimension. Q is full, or a diagonal of M's shape."""
    check = ArgumentChecker("M", M)
    flat, spread = logits(check, M, Q)
    if isinstance(spread, LowRank):
        raise TypeError("Q is a LowRank, but must be a tensor here: Q.dense() gives the matrix")
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}, but must be a tensor of labels")
    if target.is_floating_point() or target.is_complex():
        raise TypeError(f"target has dtype {target.dtype}, but labels must be integers")
    check.same_device("target", target)
    if target.shape != M.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but M calls for {tuple(M.shape[:-1])}"
        )
    checks.integer("points", points, 1, 2**24)
    return flat, spread, rows_of(target.long(), 0)
