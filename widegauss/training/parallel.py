"""A batch's outputs, from one process or from several that each compute some of its rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from widegauss._utils.ranks import Ranks
from widegauss.nn.network import as_network


class Replicas:
    """`net`, which may be wrapped in DistributedDataParallel. All go on to the same loss."""

    def __init__(self, net: nn.Module) -> None:
        self.network, self.ranks = as_network(net), Ranks.of_data(net)
        if self.ranks.group is not None and net.module is not self.network:
            raise TypeError("DistributedDataParallel must wrap a WideNet or a DeepNet")
        self.call: Any = self.network if self.ranks.group is None else net

    @contextmanager
    def _keeping_buffers(self) -> Iterator[None]:
        """The buffers are the prior, which is as large as the weights and never changes."""
        earlier, self.call.broadcast_buffers = self.call.broadcast_buffers, False
        try:
            yield
        finally:
            self.call.broadcast_buffers = earlier

    def _own_outputs(self, x: Tensor, options: dict[str, Any]) -> list[Tensor]:
        results = self.call(x, prepared=True, **options)
        return [results] if isinstance(results, Tensor) else list(results)

    def outputs(self, x: Tensor, **options: Any) -> list[Tensor]:
        """Of prepared inputs, with the `options` of `Network.forward`."""
        if self.ranks.group is None:
            return self._own_outputs(x, options)
        rows = self.ranks.share(len(x))
        with self._keeping_buffers():
            own = self._own_outputs(x[rows.start : rows.stop], options)
        around = [rows.start, len(x) - rows.stop]
        padded = [nn.functional.pad(t, [0, 0] * (t.dim() - 1) + around) for t in own]
        # DistributedDataParallel averages gradients: right for the KL, which every process has,
        # and undone here for the risk, of which each has a part.
        return [self.ranks.sum(t, gain=self.ranks.size) for t in padded]
