"""The few collective operations that training and certifying need, also for one process alone."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")
_PIECE = 2**22


class _Sum(torch.autograd.Function):
    """Every process goes on to the same loss, so each already holds the sum's whole gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, gain: float) -> Tensor:
        ctx.gain = gain
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor, None, None]:
        return grad_total * ctx.gain, None, None


@dataclass(frozen=True)
class Ranks:
    """A process group of torch.distributed, or with `group=None` this process alone."""

    group: Any = None
    device: torch.device | None = None  # where this process keeps its network

    @classmethod
    def of_data(cls, net: nn.Module) -> "Ranks":
        """The processes that split the examples: those of a DistributedDataParallel wrapper."""
        if not isinstance(net, nn.parallel.DistributedDataParallel):
            return cls()
        return cls(net.process_group, next(net.parameters()).device)

    def _on_own_gpu(self) -> AbstractContextManager[Any]:
        """NCCL sends objects through the current GPU, by default the first on every rank."""
        on_gpu = self.device is not None and self.device.type == "cuda"
        return torch.cuda.device(self.device) if on_gpu else nullcontext()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    def share(self, count: int, rank: int | None = None) -> range:
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def sum(self, tensor: Tensor, gain: float = 1.0) -> Tensor:
        """Differentiable, with the gradient multiplied by `gain`."""
        total: Tensor = tensor if self.group is None else _Sum.apply(tensor, self.group, gain)
        return total

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in order of rank."""
        values = [value] * self.size
        if self.group is not None:
            with self._on_own_gpu():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def on_first(self, tensor: Tensor) -> list[Tensor] | None:
        """Every process's tensor, in the first one's host memory; None on the others.

        They pass through its GPU one at a time and in pieces, so that they need no room there.
        """
        shapes = self.gather(tensor.shape)
        carrier = self.device if dist.get_backend(self.group) == "nccl" else "cpu"
        if self.rank > 0:
            for piece in tensor.detach().flatten().split(_PIECE):
                dist.send(piece.to(carrier), dist.get_global_rank(self.group, 0), self.group)
            return None
        found = [tensor.detach().cpu()]
        for rank, shape in enumerate(shapes[1:], 1):
            found.append(torch.empty(shape, dtype=tensor.dtype, device="cpu"))
            for piece in found[-1].view(-1).split(_PIECE):
                received = torch.empty_like(piece, device=carrier)
                dist.recv(received, dist.get_global_rank(self.group, rank), self.group)
                piece.copy_(received)
        return found

    def agree(self, what: str, value: object) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError(f"the processes hold different {what}, but all must hold the same")
