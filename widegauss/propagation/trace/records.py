"""Which tensors are noisy, and their variances.

A record belongs to a tensor's storage, and is laid out like it. So a view needs no rule, and sees
what is written to its base.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from widegauss.propagation.model.functions import storage_of
from widegauss.propagation.trace.graph import Graph
from widegauss.propagation.trace.operands import Operand, Weight
from widegauss.propagation.trace.parameters import Parameter


@dataclass
class Record:
    variance: Tensor | None = None  # None after an operation with no rule
    parameter: Parameter | None = None  # if the storage holds elements of one
    selection: Tensor | None = None  # which elements, unless it is the parameter's own storage


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _read(stored: Tensor, tensor: Tensor) -> Tensor:
    """The entries of `stored` that lie where `tensor` lies in its own storage."""
    geometry = _geometry(tensor)
    return stored if _geometry(stored) == geometry else stored.as_strided(*geometry)


def _written(stored: Tensor | None, tensor: Tensor, values: Tensor) -> Tensor:
    """A new tensor like `stored`, with `values` where `tensor` lies."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    if tensor.numel() == size and _geometry(values) == _geometry(tensor):
        return values
    flat = values.new_zeros(size) if stored is None else stored.as_strided((size,), (1,)).clone()
    flat.as_strided(*_geometry(tensor)).copy_(values)
    return flat


class Records:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._by_storage: WeakKeyDictionary[object, Record] = WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Record | None:
        """None if no noise has reached `tensor`."""
        return self._by_storage.get(storage_of(tensor))

    def put(self, tensor: Tensor, record: Record) -> None:
        self._by_storage[storage_of(tensor)] = record

    def put_variance(self, tensor: Tensor, variance: Tensor | None) -> None:
        """Elements of the storage that lie outside `tensor` keep theirs."""
        if self.graph.is_linear:
            self.put(tensor, Record())
            return
        variance = tensor.new_zeros(()) if variance is None else variance.to(tensor.dtype)
        if not self.graph.differentiable:
            variance = variance.detach()
        earlier = self.get(tensor) or Record()
        self.put(tensor, Record(_written(earlier.variance, tensor, variance)))

    def put_weight(self, weight: Weight) -> None:
        selection = _written(None, weight.tensor, weight.index)
        self.put(weight.tensor, Record(parameter=weight.parameter, selection=selection))

    def operand(self, tensor: Tensor) -> Operand:
        record = self.get(tensor)
        if record is None or tensor.grad_fn is None:  # a detached value is a constant
            return Operand(self.graph, tensor)
        if (parameter := record.parameter) is None:
            if record.variance is None:
                return Operand(self.graph, tensor, torch.zeros_like(tensor))
            return Operand(self.graph, tensor, _read(record.variance, tensor))
        if record.selection is None and _geometry(tensor) == _geometry(parameter.mean):
            return Weight(self.graph, tensor, parameter, None)
        stored = parameter.index if record.selection is None else record.selection
        return Weight(self.graph, tensor, parameter, _read(stored, tensor))
