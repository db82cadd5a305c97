"""The kernels of the op `tiled_network_moments`, whose first layer is matrix products.

The forward pass keeps each tile's products while they fit in `KEPT_BYTES`. The backward pass makes
the others again, so the memory does not grow with the width.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss.ops._library import Gradients, Needs
from widegauss.ops.moments.contraction import compact, contract, contract_backward, summed_like
from widegauss.ops.products import empty, product

KEPT_BYTES = 256 * 2**20
# The entries in a tile of mu. A tile of the weights may have four times as many. Smaller tiles
# would fit a CPU's cache, but lose more to the fixed cost of each tile's calls.
TILE_ENTRIES = {"cpu": 2**21, "cuda": 2**24}
_GRAIN = 128  # units


class NetworkTensors(NamedTuple):
    """The op's tensors, or their gradients. `std0` is a matrix that broadcasts to `mean0`."""

    x: Any
    mean0: Any
    std0: Any
    mean1: Any
    std1: Any
    bias_mean0: Any
    bias_std0: Any


def _products(std0: Tensor) -> int:
    """How many of mu and v take a full matrix product, and so are worth keeping."""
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

    def __init__(self, kernels: Any, net: NetworkTensors, kept: Tensor) -> None:
        self.kernels, self.net, self.kept = kernels, net, kept
        if net.std0.shape[1] == 1:  # the inputs share a deviation
            self.squares = torch.linalg.vector_norm(net.x, dim=1, keepdim=True).square_()
        else:
            self.squares = net.x * net.x

    def _slices(self) -> list[slice]:
        width, (rows, inputs) = self.net.mean0.shape[0], self.net.x.shape
        longest = TILE_ENTRIES[self.net.x.device.type] // max(rows, inputs // 4, 1)
        span = max(longest // _GRAIN, 1) * _GRAIN
        return [slice(first, min(first + span, width)) for first in range(0, width or 1, span)]

    def _mu(self, units: slice, out: Tensor | None = None) -> Tensor:
        mu = product(self.kernels, self.net.x, self.net.mean0[units].T, out=out)
        return mu if self.net.bias_mean0 is None else mu.add_(self.net.bias_mean0[units])

    def _v(self, units: slice, out: Tensor | None = None) -> Tensor:
        std0 = _rows(self.net.std0, units)
        v = product(self.kernels, self.squares, std0.T, square=True, out=out)
        if self.net.bias_std0 is None:
            return v
        return torch.add(v, compact(self.net.bias_std0[units]).square(), out=out)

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

    def backward(self, units: slice, grad_mu: Any, grad_v: Any, grad: NetworkTensors) -> None:
        """Writes the tile's share of the gradients. Those that the tiles share start at zero."""
        kernels, net, std0 = self.kernels, self.net, _rows(self.net.std0, units)
        if grad.mean0 is not None:
            product(kernels, grad_mu.T, net.x, out=grad.mean0[units])
        if grad.bias_mean0 is not None:
            torch.sum(grad_mu, 0, out=grad.bias_mean0[units])
        if grad_v is None:
            return
        if grad.bias_std0 is not None:
            torch.mul(grad_v.sum(0), 2 * net.bias_std0[units], out=grad.bias_std0[units])
        grad_v = summed_like(grad_v, std0.shape[0])
        if grad.std0 is not None:
            out, shared = _rows(grad.std0, units), net.std0.shape[0] == 1
            product(kernels, grad_v.T, self.squares, scale=2, times=std0, out=out, add=shared)
        if grad.x is not None:
            product(kernels, grad_mu, net.mean0[units], out=grad.x, add=True)
            grad.x.addcmul_(product(kernels, grad_v, std0, square=True), net.x, value=2)


def forward(kernels: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """M, Q, and what is kept."""
    *tensors, kind, parameter, diagonal, keep = args
    net = NetworkTensors(*tensors)
    kept = empty(kernels, net.x, kept_entries(net.x, net.mean0, net.std0, keep))
    parts = (
        contract(kernels, mu, v, net.mean1[:, units], net.std1[:, units], kind, parameter, diagonal)
        for units, mu, v in FirstLayer(kernels, net, kept).tiles(filling=True)
    )
    M, Q = next(parts)
    for more_M, more_Q in parts:
        M += more_M
        Q += more_Q
    return M, Q, kept


def _room_for_gradients(kernels: Any, net: NetworkTensors, needs: Needs) -> NetworkTensors:
    pairs = zip(net, needs, strict=True)
    grad = NetworkTensors(*[empty(kernels, t, *t.shape) if needed else None for t, needed in pairs])
    if grad.x is not None:
        grad.x.zero_()
    if grad.std0 is not None and grad.std0.shape[0] == 1:
        grad.std0.zero_()
    return grad


def backward(kernels: Any, grad_M: Tensor, grad_Q: Tensor, *args: Any, needs: Needs) -> Gradients:
    *tensors, kept, kind, parameter, diagonal, _keep = args
    net, needed = NetworkTensors(*tensors), NetworkTensors(*needs)
    grad, layer = _room_for_gradients(kernels, net, needs), FirstLayer(kernels, net, kept)
    tile_needs = (True, needed.x or needed.std0 or needed.bias_std0, needed.mean1, needed.std1)
    for units, mu, v in layer.tiles(filling=False):
        tile = (mu, v, net.mean1[:, units], net.std1[:, units], kind, parameter, diagonal)
        rooms = [None if t is None else t[:, units] for t in (grad.mean1, grad.std1)]
        grad_mu, grad_v, *of_weights = contract_backward(
            kernels, grad_M, grad_Q, *tile, needs=tile_needs, out=rooms
        )
        layer.backward(units, grad_mu, grad_v, grad)
        for room, found in zip(rooms, of_weights, strict=True):
            if room is not None and found is not None and found is not room:
                room.copy_(found)
    return grad
