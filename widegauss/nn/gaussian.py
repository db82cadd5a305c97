"""A tensor of independent Gaussian weights, with its prior."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._migrations import old_state
from widegauss._utils import checks
from widegauss._utils.hashing import seal
from widegauss._utils.precision import widened
from widegauss.ops import arguments
from widegauss.ops.kl import total_gaussian_kl
from widegauss.ops.sampling import Stream, standard_normal


def prior_means(seed: int, tensor: int, rows: int, units: range, scale: float) -> Tensor:
    """scale * N(0, 1) as [rows, units], the same on every machine and for any cut of units."""
    device = torch.get_default_device()
    if device.type == "cpu":  # with the prior, a gradient and Adam's two averages
        checks.fits_in_memory(
            f"a layer of {rows:,} x {len(units):,} weights", 20 * rows * len(units)
        )
    if device.type != "meta":
        checks.size("the width of a layer", max(rows, len(units)), "width")
    out = torch.zeros(rows, len(units))
    if scale and device.type != "meta":
        bits, step = arguments.seed_tensor(seed, device), max(1, 2**22 // rows)
        for first in range(0, len(units), step):
            where, count = (
                [int(Stream.PRIOR), tensor, units[first], 0],
                len(units[first : first + step]),
            )
            out[:, first : first + step] = (
                scale * standard_normal(bits, where, 1, rows, count, torch.float64)[0]
            )
    return out


def _as_float(count: int, like: Tensor) -> Tensor:
    """A whole number of any size as (mantissa, exponent), rounded up."""
    exponent = max(0, count.bit_length() - 62)
    return torch.tensor([-(-count >> exponent), exponent], device=like.device)


class Gaussian(nn.Module):
    """Weights (mean + std * noise) / sqrt(fan_in), which start at their prior.

    `mean` and `std` are of unit scale, so one learning rate suits any width. A learned `std` is
    `prior_std * exp(log_std_ratio)`. Two buffers follow the prior wherever it is copied:
    `prior_seal` shows whether it has been changed, or parted from the record of the rows that it
    saw, and `prior_choices` is the size of the family that it was picked from.
    """

    prior_mean: Tensor
    prior_std: Tensor
    prior_seal: Tensor
    prior_choices: Tensor

    def __init__(self, mean: Tensor, std: float, fan_in: int, learn_std: bool) -> None:
        super().__init__()
        self.scale = 1 / math.sqrt(fan_in)
        self.mean = nn.Parameter(mean.detach().clone(memory_format=torch.contiguous_format))
        self.log_std_ratio = nn.Parameter(torch.zeros_like(self.mean)) if learn_std else None
        self.register_buffer("prior_mean", self.mean.detach().clone())
        self.register_buffer("prior_std", mean.new_full((), checks.positive("prior_std", std)))
        self.register_buffer("prior_seal", self.seal_for(None))
        self.register_buffer("prior_choices", _as_float(1, mean))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        old_state.upgrade_gaussian(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        old_state.before_loading_gaussian(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def seal_for(self, fingerprint: Tensor | None) -> Tensor:
        """The seal that this prior would have, had it seen the rows with this fingerprint."""
        prior = {"mean": self.prior_mean, "std": self.prior_std}
        if fingerprint is not None:
            prior["seen"] = fingerprint
        return seal(prior).to(self.mean.device)

    def prior_is_intact(self, fingerprint: Tensor | None = None) -> bool:
        """Whether it is unchanged, and saw either no rows or those with this fingerprint."""
        if fingerprint is not None and torch.equal(self.prior_seal, self.seal_for(fingerprint)):
            return True
        return torch.equal(self.prior_seal, self.seal_for(None))

    @property
    def choices(self) -> int:
        mantissa, exponent = self.prior_choices.tolist()
        return int(mantissa << exponent)

    @choices.setter
    def choices(self, count: int) -> None:
        self.prior_choices = _as_float(count, self.mean)

    @property
    def std(self) -> Tensor:
        if self.log_std_ratio is None:
            return self.prior_std
        return self.prior_std * self.log_std_ratio.exp()

    def exact_std(self, index: Any = ...) -> Tensor:
        """A slice of `std` in float64. A float32 `exp` would differ from device to device."""
        if self.log_std_ratio is None:
            return self.prior_std.double()
        return self.prior_std.double() * self.log_std_ratio[index].double().exp()

    def moments(self) -> tuple[Tensor, Tensor]:
        """The weights' true means and standard deviations."""
        return self.mean * self.scale, self.std * self.scale

    def exact_moments(self, index: slice | tuple[slice, ...]) -> tuple[Tensor, Tensor]:
        """A slice of `moments()` in float64, the same on every device."""
        std = self.exact_std(index).to(self.mean.dtype)
        return (self.mean[index] * self.scale).double(), (std * self.scale).double()

    def kl(self, dtype: torch.dtype | None = None) -> Tensor:
        return total_kl([self], dtype)

    def extra_repr(self) -> str:
        return f"{tuple(self.mean.shape)}, learn_std={self.log_std_ratio is not None}"


def gaussians(module: nn.Module) -> Iterator[Gaussian]:
    """Each Gaussian tensor in `module`, once, however often it is used."""
    return (child for child in module.modules() if isinstance(child, Gaussian))


def total_kl(tensors: Iterable[Gaussian], dtype: torch.dtype | None = None) -> Tensor:
    """In one launch each way."""
    operands = [(t.mean, t.log_std_ratio, t.prior_mean, t.prior_std) for t in tensors]
    if not operands:
        raise ValueError("the module has no Gaussian layer: convert it with widegauss.stochastic")
    dtype = dtype or widened(operands[0][0].dtype)
    lists: list[Any] = [
        [t if t is None or t.dtype == dtype else t.to(dtype) for t in column]
        for column in zip(*operands, strict=True)
    ]
    return total_gaussian_kl(*lists)
