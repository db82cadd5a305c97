"""`network_moments` in tiles of the width, with the first layer on the BLAS.

The forward pass keeps each tile's products while they fit in `KEPT_BYTES`. The backward pass makes
the others again, so the memory does not grow with the width.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss.ops import products
from widegauss.ops._registration.dispatch import wanted
from widegauss.ops.moments.contraction import contract, contract_backward
from widegauss.reference.arguments import no_autocast

KEPT_BYTES = 256 * 2**20
# The entries in a tile of mu, or of the weights. A CPU's stay in its cache, and a card's fill it.
TILE_ENTRIES = {"cpu": 2**20, "cuda": 2**24}
_GRAIN = 128  # units


class Network(NamedTuple):
    """The op's tensors, or their gradients. `std0` is a matrix that broadcasts to `mean0`."""

    x: Any
    mean0: Any
    std0: Any
    mean1: Any
    std1: Any
    bias_mean0: Any
    bias_std0: Any


def _products(std0: Tensor) -> int:
    """How many of mu and v take a whole matrix product, and so are worth keeping."""
    return 2 if std0.shape[0] > 1 and std0.shape[1] > 1 else 1


def kept_entries(x: Tensor, mean0: Tensor, std0: Tensor, keep: bool) -> Any:
    if not keep:
        return 0
    everything = _products(std0) * x.shape[0] * mean0.shape[0]
    return torch.sym_min(everything, KEPT_BYTES // x.element_size())


def _rows(std0: Tensor, units: slice) -> Tensor:
    return std0 if std0.shape[0] == 1 else std0[units]


class FirstLayer:
    """Gives each tile's mu and v."""

    def __init__(self, net: Network, kept: Tensor) -> None:
        self.net, self.kept = net, kept
        self.squares = products.summed_like(net.x * net.x, net.std0.shape[1])

    def _slices(self) -> list[slice]:
        width = self.net.mean0.shape[0]
        longest = TILE_ENTRIES[self.net.x.device.type] // max(*self.net.x.shape, 1)
        span = max(longest // _GRAIN, 1) * _GRAIN
        return [slice(first, min(first + span, width)) for first in range(0, width or 1, span)]

    def _mu(self, units: slice, out: Tensor | None = None) -> Tensor:
        mu = torch.mm(self.net.x, self.net.mean0[units].T, out=out)
        return mu if self.net.bias_mean0 is None else mu.add_(self.net.bias_mean0[units])

    def _v(self, units: slice, out: Tensor | None = None) -> Tensor:
        v = torch.mm(self.squares, _rows(self.net.std0, units).square().T, out=out)
        if self.net.bias_std0 is None:
            return v
        return torch.add(v, products.compact(self.net.bias_std0[units]).square(), out=out)

    def tiles(self, *, filling: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """The tiles that fit in `kept` are written there if `filling`, and otherwise read."""
        rows, count = self.net.x.shape[0], _products(self.net.std0)
        for units in self._slices():
            begin, end = count * rows * units.start, count * rows * units.stop
            if end > self.kept.shape[0]:
                mu, v = self._mu(units), self._v(units)
            else:
                slots = self.kept[begin:end].view(count, rows, units.stop - units.start)
                mu = self._mu(units, slots[0]) if filling else slots[0]
                if count == 1:
                    v = self._v(units)
                else:
                    v = self._v(units, slots[1]) if filling else slots[1]
            yield units, mu, v.expand_as(mu)

    def pull_back(self, units: slice, by_mu: Tensor, by_v: Tensor | None, by: Network) -> None:
        """Writes the tile's share of the gradients. Those that the tiles share start at zero."""
        net, std0 = self.net, _rows(self.net.std0, units)
        if by.mean0 is not None:
            torch.mm(by_mu.T, net.x, out=by.mean0[units])
        if by.bias_mean0 is not None:
            torch.sum(by_mu, 0, out=by.bias_mean0[units])
        if by_v is None:
            return
        if by.bias_std0 is not None:
            torch.mul(by_v.sum(0), 2 * net.bias_std0[units], out=by.bias_std0[units])
        by_v = products.summed_like(by_v, std0.shape[0])
        if by.std0 is not None and net.std0.shape[0] == 1:
            by.std0.addcmul_(torch.mm(by_v.T, self.squares), std0, value=2)
        elif by.std0 is not None:
            by.std0[units].addmm_(by_v.T, self.squares, beta=0, alpha=2).mul_(std0)
        if by.x is not None:
            by.x.addmm_(by_mu, net.mean0[units])
            by.x.addcmul_(torch.mm(by_v, std0.square()), net.x, value=2)


def forward(ops: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """M, Q, and what is kept. `args` are a `Network`, the options of `contract`, and `keep`."""
    net, (*options, keep) = Network(*args[:7]), args[7:]
    kept = products.empty(ops, net.x, kept_entries(net.x, net.mean0, net.std0, keep))
    with no_autocast(net.x):
        parts = (
            contract(ops, mu, v, net.mean1[:, units], net.std1[:, units], *options)
            for units, mu, v in FirstLayer(net, kept).tiles(filling=True)
        )
        M, Q = next(parts)
        for more_M, more_Q in parts:
            M += more_M
            Q += more_Q
    return M, Q, kept


def _room_for_gradients(ops: Any, net: Network, needs: int) -> Network:
    by = Network(
        *[products.empty(ops, t, *t.shape) if needs >> i & 1 else None for i, t in enumerate(net)]
    )
    if by.x is not None:
        by.x.zero_()
    if by.std0 is not None and by.std0.shape[0] == 1:
        by.std0.zero_()
    return by


def backward(ops: Any, by_M: Tensor, by_Q: Tensor, *args: Any) -> list[Tensor]:
    net, (kept, kind, parameter, diagonal, _, needs) = Network(*args[:7]), args[7:]
    by = _room_for_gradients(ops, net, needs)
    wants_v = any(t is not None for t in (by.x, by.std0, by.bias_std0))
    tile_needs = 1 | wants_v << 1 | (by.mean1 is not None) << 2 | (by.std1 is not None) << 3
    with no_autocast(net.x):
        layer = FirstLayer(net, kept)
        for units, mu, v in layer.tiles(filling=False):
            weights = net.mean1[:, units], net.std1[:, units]
            found = iter(
                contract_backward(
                    ops, by_M, by_Q, mu, v, *weights, kind, parameter, diagonal, tile_needs
                )
            )
            layer.pull_back(units, next(found), next(found) if wants_v else None, by)
            for by_weights in (by.mean1, by.std1):
                if by_weights is not None:
                    by_weights[:, units] = next(found)
    return [by[i] for i in wanted(needs)]
