"""The logits of a few made-up inputs, by which a single network's function is recognised.

A hash covers tensors. It does not cover a module's code, its Python numbers or its hooks.
"""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from widegauss._utils.precision import full_precision
from widegauss.nn.fixed import tensor_attributes
from widegauss.nn.table import TableEncoder

if TYPE_CHECKING:
    from widegauss.nn.single import SingleNet

_ROWS = 6  # in each batch
_TOLERANCE = 1e-3  # of the size of a row's logits
_SIGN_FLIPS = 0.25  # the share of rows in which rounding may flip a unit of `sign`


def made_up_batches(net: "SingleNet", rows: int) -> list[Tensor]:
    """Three batches for a network on the CPU. Floats are standardised, within 0 to 1, or pixels."""
    generator, dtype = torch.Generator().manual_seed(0), net.input_dtype
    shape = (rows, *net.input_shape)
    with torch.device("cpu"):
        if isinstance(net.scaler, TableEncoder):
            return list(net.scaler.made_up_rows(3 * rows, generator).split(rows))
        if not dtype.is_floating_point:
            return [torch.randint(2, shape, generator=generator, dtype=dtype) for _ in range(3)]
        return [
            torch.randn(shape, generator=generator, dtype=dtype),
            torch.rand(shape, generator=generator, dtype=dtype),
            torch.randint(256, shape, generator=generator, dtype=dtype),
        ]


def _on_cpu(net: "SingleNet") -> "SingleNet":
    """On a GPU, an index out of range would end the process's use of the device."""
    if net.device.type == "cpu":
        return net.eval()
    given = {
        id(tensor): tensor.cpu() for tensor in tensor_attributes(net).values() if tensor.is_cuda
    }
    return copy.deepcopy(net, {id(net.source): net.source, **given}).cpu().eval()


def _logits(net: "SingleNet", x: Tensor) -> Tensor:
    with torch.device("cpu"), torch.no_grad(), full_precision():
        logits: Tensor = net(x.clone())
    return logits


@dataclass(frozen=True)
class Probes:
    inputs: Tensor
    logits: Tensor

    @classmethod
    def of(cls, net: "SingleNet") -> Self | None:
        """None if the network takes none of the made-up batches."""
        net, inputs, logits = _on_cpu(net), [], []
        for x in made_up_batches(net, _ROWS):
            with suppress(Exception):  # a module may raise anything on values it was not made for
                logits.append(_logits(net, x))
                inputs.append(x)
        return cls(torch.cat(inputs), torch.cat(logits)) if inputs else None

    def match(self, net: "SingleNet") -> bool:
        """Whether `net` gives these logits, up to rounding."""
        try:
            found = _logits(_on_cpu(net), self.inputs.cpu())
        except Exception:
            return False
        logits = self.logits.cpu()
        if found.shape != logits.shape:
            return False
        sizes = logits.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        close = (found - logits).abs() <= _TOLERANCE * sizes.maximum(sizes.median())
        same = (close | ~(found.isfinite() | logits.isfinite())).all(1)
        spare = _SIGN_FLIPS if net.source.head.activation.name == "sign" else 0
        return int((~same).sum()) <= spare * len(same)
