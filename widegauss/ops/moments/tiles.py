"""The kernels of the op `tiled_network_moments`, whose first layer is matrix products.

The forward pass keeps each tile's products while they fit in `kept_bytes`. The backward pass makes
the others again, so the memory does not grow with the width.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss.ops._backward import call_backward
from widegauss.ops._library import Gradients, Needs
from widegauss.ops.arguments import expanded
from widegauss.ops.moments.contraction import compact, contract, contract_backward, summed_like
from widegauss.ops.products import empty, product

_GRAIN = 128  # units
_SMALL = 2**22  # multiply-adds
Units = slice | None  # None is all of them, and spares a small call the making of views


class Budget(NamedTuple):
    kept_bytes: int
    tile_entries: int  # of mu; a tile of the weights may have four times as many


@functools.cache
def budget(device: torch.device) -> Budget:
    """Smaller tiles would fit a cache, but lose more to the fixed cost of each tile's calls."""
    least = 256 * 2**20
    if device.type != "cuda":
        return Budget(least, 2**21)
    # With no GPU, it is being traced for one.
    memory = (
        torch.cuda.get_device_properties(device).total_memory if torch.cuda.is_available() else 0
    )
    return Budget(max(least, memory // 16), max(2**24, memory // 1024))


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
    tiles = torch.sym_min(everything, budget(x.device).kept_bytes // x.element_size())
    return tiles + x.shape[0] if std0.shape[0] == 1 else tiles


def _rows(tensor: Any, units: Units) -> Any:
    """Of a tensor with a row for each unit, or one that they share."""
    return tensor if units is None or tensor.shape[0] == 1 else tensor[units]


def _columns(tensor: Any, units: Units) -> Any:
    return tensor if units is None or tensor is None else tensor[:, units]


class FirstLayer:
    """Gives each tile's mu and v. What fits in `kept` is written there if `filling`, or else read.

    If the units share their deviations, `kept` ends with the variance that those give each row.
    """

    def __init__(self, kernels: Any, net: NetworkTensors, kept: Tensor, *, filling: bool) -> None:
        self.kernels, self.net, self.kept, self.filling = kernels, net, kept.contiguous(), filling
        self.rows, inputs = net.x.shape
        longest = budget(net.x.device).tile_entries // max(self.rows, inputs // 4, 1)
        self.width, self.span = net.mean0.shape[0], max(longest // _GRAIN, 1) * _GRAIN
        self.room, self.shared_v = kept.shape[0], None
        if net.std0.shape[0] == 1:
            if self.room:
                self.room -= self.rows
                self.shared_v = self._in_kept(self.room, 1)
            if filling or self.shared_v is None:
                self.shared_v = self._noise(net.std0, self.shared_v)

    @functools.cached_property
    def squares(self) -> Tensor:
        x = self.net.x
        if self.net.std0.shape[1] == 1:  # the inputs share a deviation
            return torch.linalg.vector_norm(x, dim=1, keepdim=True).square_()
        return x * x

    def _in_kept(self, offset: int, width: int) -> Tensor:
        first = self.kept.storage_offset() + offset
        return self.kept.as_strided((self.rows, width), (width, 1), first)

    def _noise(self, std0: Tensor, out: Tensor | None) -> Tensor:
        return product(self.kernels, self.squares, std0.T, square=True, out=out)

    def _mu(self, units: Units, out: Tensor | None = None) -> Tensor:
        mu = product(self.kernels, self.net.x, _rows(self.net.mean0, units).T, out=out)
        return mu if self.net.bias_mean0 is None else mu.add_(_rows(self.net.bias_mean0, units))

    def _v(self, units: Units, out: Tensor | None = None) -> Tensor:
        v = self.shared_v
        if v is None:
            v = self._noise(_rows(self.net.std0, units), out)
        if self.net.bias_std0 is None:
            return v
        return torch.add(v, compact(_rows(self.net.bias_std0, units)).square(), out=out)

    def tiles(self) -> Iterator[tuple[Units, Tensor, Tensor]]:
        rows, count, filling = self.rows, _products(self.net.std0), self.filling
        for first in range(0, self.width or 1, self.span):
            width = min(self.span, self.width - first)
            units = None if width == self.width else slice(first, first + width)
            if count * rows * (first + width) > self.room:
                mu, v = self._mu(units), self._v(units)
            else:
                mu = self._in_kept(count * rows * first, width)
                if filling:
                    self._mu(units, mu)
                if count == 1:
                    v = self._v(units)
                else:
                    v = self._in_kept(count * rows * first + rows * width, width)
                    if filling:
                        self._v(units, v)
            yield units, mu, expanded(v, mu)

    def backward(self, units: Units, grad_mu: Any, grad_v: Any, grad: NetworkTensors) -> None:
        """Writes the tile's share of the gradients. Those that the tiles share start at zero."""
        kernels, net, std0 = self.kernels, self.net, _rows(self.net.std0, units)
        if grad.mean0 is not None:
            product(kernels, grad_mu.T, net.x, out=_rows(grad.mean0, units))
        if grad.bias_mean0 is not None:
            torch.sum(grad_mu, 0, out=_rows(grad.bias_mean0, units))
        if grad_v is None:
            return
        if grad.bias_std0 is not None:
            twice = 2 * _rows(net.bias_std0, units)
            torch.mul(grad_v.sum(0), twice, out=_rows(grad.bias_std0, units))
        grad_v = summed_like(grad_v, std0.shape[0])
        if grad.std0 is not None:
            out, shared = _rows(grad.std0, units), net.std0.shape[0] == 1
            product(kernels, grad_v.T, self.squares, scale=2, times=std0, out=out, add=shared)
        if grad.x is not None:
            product(kernels, grad_mu, _rows(net.mean0, units), out=grad.x, add=True)
            grad.x.addcmul_(product(kernels, grad_v, std0, square=True), net.x, value=2)


def _is_small(net: NetworkTensors, diagonal: bool) -> bool:
    """Whether the calls from here would cost a CPU more than its fused kernel's extra work."""
    (rows, inputs), (outputs, width) = net.x.shape, net.mean1.shape
    entries = outputs if diagonal else outputs * outputs // 4
    return net.x.is_cpu and (rows + 8) * width * (inputs + entries) <= _SMALL


def _for_fused_kernel(net: NetworkTensors) -> tuple[Any, ...]:
    return net.x, net.mean0, expanded(net.std0, net.mean0), *net[3:]


def forward(kernels: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """M, Q, and what is kept."""
    *tensors, kind, parameter, diagonal, keep = args
    net, options = NetworkTensors(*tensors), (kind, parameter, diagonal)
    kept = empty(kernels, net.x, kept_entries(net.x, net.mean0, net.std0, keep))
    if _is_small(net, diagonal):
        M, Q = kernels.network_moments.default(*_for_fused_kernel(net), *options)
        return M, Q, kept.zero_()
    parts = (
        contract(kernels, mu, v, _columns(net.mean1, units), _columns(net.std1, units), *options)
        for units, mu, v in FirstLayer(kernels, net, kept, filling=True).tiles()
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
    options = (kind, parameter, diagonal)
    if _is_small(net, diagonal):
        inputs = (grad_M, grad_Q, *_for_fused_kernel(net), *options)
        grad = NetworkTensors(
            *call_backward(kernels.network_moments_backward.default, *inputs, needs=needs)
        )
        return grad._replace(std0=grad.std0.sum_to_size(net.std0.shape)) if needed.std0 else grad
    layer = FirstLayer(kernels, net, kept, filling=False)
    tile_needs = (True, needed.x or needed.std0 or needed.bias_std0, needed.mean1, needed.std1)
    is_one_tile = layer.width <= layer.span  # whose gradients of the last layer need no copy
    grad = _room_for_gradients(
        kernels, net, needed._replace(mean1=False, std1=False) if is_one_tile else needs
    )
    for units, mu, v in layer.tiles():
        tile = (mu, v, _columns(net.mean1, units), _columns(net.std1, units), *options)
        rooms = [_columns(grad.mean1, units), _columns(grad.std1, units)]
        grad_mu, grad_v, *of_weights = contract_backward(
            kernels, grad_M, grad_Q, *tile, needs=tile_needs, out=rooms
        )
        layer.backward(units, grad_mu, grad_v, grad)
        for room, found in zip(rooms, of_weights, strict=True):
            if room is not None and found is not None and found is not room:
                room.copy_(found)
    return grad._replace(mean1=of_weights[0], std1=of_weights[1]) if is_one_tile else grad
