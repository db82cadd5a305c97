"""A tensor of independent Gaussian weights, with its prior."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from widegauss import ops
from widegauss._utils import checks
from widegauss._utils.hashing import seal
from widegauss.ops.sampling import Stream, standard_normal
from widegauss.reference import arguments


def prior_means(seed: int, tensor: int, rows: int, units: range, scale: float) -> Tensor:
    """scale * N(0, 1) as [rows, units], the same on every machine and for any cut of units."""
    device = torch.get_default_device()
    if device.type == "cpu":  # with the prior, a gradient and Adam's two averages
        checks.fits_in_memory(
            f"a layer of {rows:,} x {len(units):,} weights", 20 * rows * len(units)
        )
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


class Gaussian(nn.Module):
    """Weights (mean + std * noise) / sqrt(fan_in), which start at their prior.

    `mean` and `std` are of unit scale, so one learning rate suits any width. A learned `std` is
    `prior_std * exp(log_std_ratio)`. `prior_seal` shows whether the prior has been changed, or
    parted from the record of the rows that it saw.
    """

    prior_mean: Tensor
    prior_std: Tensor
    prior_seal: Tensor

    def __init__(self, mean: Tensor, std: float, fan_in: int, learn_std: bool) -> None:
        super().__init__()
        self.scale = 1 / math.sqrt(fan_in)
        self.mean = nn.Parameter(mean.detach().clone(memory_format=torch.contiguous_format))
        self.log_std_ratio = nn.Parameter(torch.zeros_like(self.mean)) if learn_std else None
        self.register_buffer("prior_mean", self.mean.detach().clone())
        self.register_buffer("prior_std", mean.new_full((), checks.positive("prior_std", std)))
        self.register_buffer("prior_seal", self._seal())

    def _seal(self, stamp: Tensor | None = None) -> Tensor:
        sealed = {"mean": self.prior_mean, "std": self.prior_std}
        return seal(sealed if stamp is None else {**sealed, "seen": stamp}).to(self.mean.device)

    def prior_is_intact(self, stamp: Tensor | None = None) -> bool:
        """Whether it is as sealed, having seen either no rows or those that `stamp` stands for."""
        if stamp is not None and torch.equal(self.prior_seal, self._seal(stamp)):
            return True
        return torch.equal(self.prior_seal, self._seal())

    @torch.no_grad()
    def _adopt_prior(self, stamp: Tensor | None) -> None:
        """Makes the present means the prior's. `stamp` stands for the rows that they saw."""
        self.prior_mean.copy_(self.mean)
        if self.log_std_ratio is not None:
            self.log_std_ratio.zero_()
        self.prior_seal = self._seal(stamp)

    @property
    def std(self) -> Tensor:
        return (
            self.prior_std
            if self.log_std_ratio is None
            else self.prior_std * self.log_std_ratio.exp()
        )

    def moments(self) -> tuple[Tensor, Tensor]:
        """The weights' true means and standard deviations."""
        return self.mean * self.scale, self.std * self.scale

    def exact_moments(self, index: slice | tuple[slice, ...]) -> tuple[Tensor, Tensor]:
        """A slice of `moments()`, in float64."""
        std = (
            self.prior_std
            if self.log_std_ratio is None
            else self.prior_std * self.log_std_ratio[index].exp()
        )
        return (self.mean[index] * self.scale).double(), (std * self.scale).double()

    def kl(self, dtype: torch.dtype | None = None) -> Tensor:
        operands = (self.mean, self.std, self.prior_mean, self.prior_std)
        return ops.gaussian_kl(*[t if dtype is None else t.to(dtype) for t in operands])

    def extra_repr(self) -> str:
        return f"{tuple(self.mean.shape)}, learn_std={self.log_std_ratio is not None}"


def gaussians(module: nn.Module) -> Iterator[Gaussian]:
    """Each Gaussian tensor in `module`, once, however often it is used."""
    return (child for child in module.modules() if isinstance(child, Gaussian))


def total_kl(tensors: Iterator[Gaussian], dtype: torch.dtype | None = None) -> Tensor:
    terms = [tensor.kl(dtype) for tensor in tensors]
    if not terms:
        raise ValueError("the module has no Gaussian layer: convert it with widegauss.stochastic")
    return sum(terms[1:], terms[0])


def fixed_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that have no distribution."""
    return {
        name: tensor
        for prefix, child in module.named_modules()
        if not isinstance(child, Gaussian)
        for name, tensor in (
            *child.named_parameters(prefix, recurse=False),
            *child.named_buffers(prefix, recurse=False),
        )
    }
