"""The few collective operations that training and certifying need, also for one process alone."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


class _Sum(torch.autograd.Function):
    """Every process goes on to the same loss, so each already holds the sum's whole gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, gain: float) -> Tensor:
        ctx.gain = gain
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, by_total: Tensor) -> tuple[Tensor, None, None]:
        return by_total * ctx.gain, None, None


@dataclass(frozen=True)
class Ranks:
    """A process group of torch.distributed, or with `group=None` this process alone."""

    group: Any = None

    @classmethod
    def of_data(cls, net: nn.Module) -> "Ranks":
        """The processes that split the examples: those of a DistributedDataParallel wrapper."""
        return cls(
            net.process_group if isinstance(net, nn.parallel.DistributedDataParallel) else None
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self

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
            dist.all_gather_object(values, value, group=self.group)
        return values

    def agree(self, what: str, value: object) -> None:
        if any(other != value for other in self.gather(value)):
            raise ValueError(f"the processes hold different {what}, but all must hold the same")
