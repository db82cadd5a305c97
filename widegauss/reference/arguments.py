"""Checks and broadcasting of the ops' tensors, shared with their references."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss._utils import checks

Operand = Tensor | float
Seed = int | Tensor | None
DEFAULT_POINTS = 32  # with ten classes, a smaller error than that of 10,000 random draws
HALVES = (torch.float16, torch.bfloat16)


class GaussianTensor(NamedTuple):
    mean: Tensor
    log_std_ratio: Tensor | None
    prior_mean: Tensor
    prior_std: Tensor


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    kind = "cpu" if like.is_cpu else like.device.type
    on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if on else nullcontext()


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else dtype


def float64_device(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64, so that part of a computation goes to the CPU."""
    return torch.device("cpu") if device.type == "mps" else device


def exact(tensor: Tensor) -> Tensor:
    """In float64, on `float64_device`."""
    return tensor.to(float64_device(tensor.device)).double()


class Lead:
    """An op's first tensor, which sets the dtype and the device of the others."""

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

    def take(self, name: str, value: Operand, *, widen: bool = True) -> Tensor:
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

    def fitting(
        self, name: str, value: Operand, owner: str, shape: Sequence[int], *, widen: bool = True
    ) -> Tensor:
        """`take`, for a value that must broadcast to `shape`. It is not expanded."""
        tensor = self.take(name, value, widen=widen)
        if tensor.shape != shape and not broadcasts(tensor.shape, shape):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, "
                f"which does not broadcast to {owner}'s {tuple(shape)}"
            )
        return tensor

    def layer(
        self, names: tuple[str, str], mean: Tensor, std: Operand, below: str, inputs: int
    ) -> tuple[Tensor, Tensor]:
        mean = self.take(names[0], mean)
        if mean.dim() != 2 or mean.shape[1] != inputs or mean.shape[0] < 1:
            raise ValueError(
                f"{names[0]} has shape {tuple(mean.shape)}, but must have shape "
                f"(outputs, {inputs}), with at least one output, to follow {below}"
            )
        return mean, self.fitting(names[1], std, names[0], mean.shape)

    def bias(self, name: str, value: Operand | None, outputs: int) -> Tensor | None:
        return None if value is None else self.fitting(name, value, "the layer", (outputs,))


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    extra = len(to) - len(shape)
    return extra >= 0 and all(size == 1 or size == to[extra + i] for i, size in enumerate(shape))


def units(name: str, tensor: Tensor) -> int:
    if tensor.dim() == 0:
        raise ValueError(f"{name} has no dimensions, but must have shape (..., features)")
    return tensor.shape[-1]


def rows_of(tensor: Tensor, kept: int = 1) -> Tensor:
    """All but the last `kept` dimensions as one."""
    if tensor.dim() == kept + 1:
        return tensor
    cut = tensor.dim() - kept
    return tensor.reshape(math.prod(tensor.shape[:cut]), *tensor.shape[cut:])


def nan_if_negative(var: Tensor) -> Tensor:
    """As a factor, the NaN reaches the gradients too."""
    return var * torch.where(var < 0, math.nan, 1.0)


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
    lead = Lead("mean", mean)
    names = ("weight_mean", "weight_std")
    weight_mean, weight_std = lead.layer(
        names, weight_mean, weight_std, "mean", units("mean", mean)
    )
    outputs = weight_mean.shape[0]
    return (
        lead.take("mean", mean, widen=widen),
        lead.fitting("var", var, "mean", mean.shape, widen=widen),
        weight_mean,
        weight_std,
        lead.bias("bias_mean", bias_mean, outputs),
        lead.bias("bias_std", bias_std, outputs),
    )


def network(
    x: Tensor,
    mean0: Tensor,
    std0: Operand,
    mean1: Tensor,
    std1: Operand,
    biases: Sequence[Operand | None],
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The tensors of `network_moments`, and its four biases, checked but not expanded."""
    lead = Lead("x", x)
    mean0, std0 = lead.layer(("mean0", "std0"), mean0, std0, "x", units("x", x))
    mean1, std1 = lead.layer(("mean1", "std1"), mean1, std1, "mean0", mean0.shape[0])
    return [lead.take("x", x), mean0, std0, mean1, std1], [
        lead.bias("bias_mean0", biases[0], mean0.shape[0]),
        lead.bias("bias_std0", biases[1], mean0.shape[0]),
        lead.bias("bias_mean1", biases[2], mean1.shape[0]),
        lead.bias("bias_std1", biases[3], mean1.shape[0]),
    ]


def kl_operands(
    mean: Tensor, std: Operand, prior_mean: Operand, prior_std: Operand
) -> list[Tensor]:
    lead = Lead("mean", mean)
    return [
        lead.take("mean", mean),
        lead.fitting("std", std, "mean", mean.shape),
        lead.fitting("prior_mean", prior_mean, "mean", mean.shape),
        lead.fitting("prior_std", prior_std, "mean", mean.shape),
    ]


def gaussian_tensors(
    means: Sequence[Tensor],
    log_std_ratios: Sequence[Tensor | None],
    prior_means: Sequence[Tensor],
    prior_stds: Sequence[Tensor],
) -> list[GaussianTensor]:
    """The lists of `total_gaussian_kl`, checked."""
    lengths = [len(each) for each in (means, log_std_ratios, prior_means, prior_stds)]
    if min(lengths) == 0 or min(lengths) != max(lengths):
        raise ValueError(
            f"means, log_std_ratios, prior_means and prior_stds have the lengths {lengths}, "
            "but must have one length, of 1 or more"
        )
    lead = Lead("means[0]", means[0])

    def take(name: str, value: Tensor, shape: Sequence[int]) -> Tensor:
        tensor = lead.take(name, value)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but must have {tuple(shape)}"
            )
        return tensor

    tensors = []
    for i, ratio in enumerate(log_std_ratios):
        mean = lead.take(f"means[{i}]", means[i])
        if ratio is not None:
            ratio = take(f"log_std_ratios[{i}]", ratio, mean.shape)
        prior_mean = take(f"prior_means[{i}]", prior_means[i], mean.shape)
        prior_std = take(f"prior_stds[{i}]", prior_stds[i], ())
        tensors.append(GaussianTensor(mean, ratio, prior_mean, prior_std))
    return tensors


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
    bits = checks.whole("seed", seed, -(2**63), 2**64 - 1)
    return torch.full((), bits - 2**64 if bits >= 2**63 else bits, dtype=torch.int64, device=device)


def lattice_seed(seed: Seed, M: Tensor) -> Tensor:
    """Two classes need no randomness, so they leave the global generator alone."""
    return seed_tensor(0 if seed is None and M.shape[-1] == 2 else seed, M.device)


def label_and_rivals(target: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each row's label [rows, 1], brought into range, and its other classes [rows, classes - 1]."""
    label = target.clamp(0, classes - 1)[:, None]
    others = torch.arange(classes - 1, device=target.device)
    return label, others + (others >= label)


def classification(M: Tensor, Q: Tensor, target: Tensor, points: int) -> tuple[Tensor, ...]:
    """M, Q and target with one batch dimension. Q is full, or a diagonal of M's shape."""
    lead = Lead("M", M)
    classes = units("M", M)
    if classes < 2:
        raise ValueError(f"M has shape {tuple(M.shape)}, but there must be at least two classes")
    Q = lead.take("Q", Q)
    if Q.shape != (M.shape if Q.dim() == M.dim() else (*M.shape, classes)):
        raise ValueError(
            f"Q has shape {tuple(Q.shape)}, but M calls for {(*M.shape, classes)}, "
            f"or {tuple(M.shape)} for its diagonal alone"
        )
    if not isinstance(target, Tensor):
        raise TypeError(f"target is a {type(target).__name__}, but must be a tensor of labels")
    if target.is_floating_point() or target.is_complex():
        raise TypeError(f"target has dtype {target.dtype}, but labels must be integers")
    lead.same_device("target", target)
    if target.shape != M.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but M calls for {tuple(M.shape[:-1])}"
        )
    checks.whole("points", points, 1, 2**24)
    Q = rows_of(Q, Q.dim() - target.dim())
    return rows_of(lead.take("M", M)), Q, rows_of(target.long(), 0)
