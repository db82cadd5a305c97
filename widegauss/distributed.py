"""A WideNet whose hidden units are split over processes."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.files import StrPath
from widegauss._utils.ranks import Ranks
from widegauss.nn import saving
from widegauss.nn.gaussian import Gaussian, gaussians, total_kl
from widegauss.nn.wide import WideNet


def _unit_dimension(name: str) -> int | None:
    """The dimension of a state_dict entry that runs over hidden units."""
    if name.rpartition(".")[2] not in ("mean", "log_std_ratio", "prior_mean"):
        return None
    return (
        0
        if name.startswith("head.hidden.")
        else 1
        if name.startswith("head.output.weight.")
        else None
    )


def _fill(net: WideNet, state: dict[str, Tensor]) -> None:
    """Loads a state whose prior was checked before it was cut or joined, and seals it anew."""
    net.load_state_dict(state, assign=True)
    for tensor in gaussians(net):
        tensor.prior_seal = tensor._seal(net.provenance.stamp())


class ShardedWideNet(WideNet):
    """A WideNet of which this process makes and holds only its slice of the hidden units.

    M, Q and the KL are sums over units, so a step exchanges batch x (q + q^2) + 1 numbers. Every
    process must make the same calls with the same data, and gets the results of the whole network.
    In a loop of your own, give `error_probability` the same seed on each. Inputs get only their
    own slice's share of the gradient.
    """

    def __init__(self, *args: Any, group: Any = None, **kwargs: Any) -> None:
        """Takes the arguments of WideNet, and a process group (by default, all processes)."""
        if not dist.is_initialized():
            raise RuntimeError(
                "call torch.distributed.init_process_group before making a ShardedWideNet"
            )
        self.shards = Ranks(dist.group.WORLD if group is None else group)
        super().__init__(*args, **kwargs)

    def _own_units(self, width: int) -> range:
        return self.shards.share(checks.whole("width", width, self.shards.size))

    def kl(self, dtype: torch.dtype | None = None) -> Tensor:
        shared: Gaussian | None = self.head.output.bias  # every process has a copy
        total = self.shards.sum(total_kl((t for t in gaussians(self) if t is not shared), dtype))
        return total if shared is None else total + shared.kl(dtype)

    def check_prior(self) -> None:
        problem = None
        try:
            super().check_prior()
        except ValueError as error:
            problem = str(error)
        if problem := next(filter(None, self.shards.gather(problem)), None):
            raise ValueError(problem)

    def whole(self) -> WideNet | None:
        """The plain WideNet, in the first process's host memory; None on the others."""
        self.check_prior()
        own = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        copies = [t.tolist() for name, t in own.items() if name.startswith("head.output.bias.")]
        self.shards.agree("output biases", copies)
        states: Any = [None] * self.shards.size if self.shards.rank == 0 else None
        dist.gather_object(
            own, states, dist.get_global_rank(self.shards.group, 0), self.shards.group
        )
        if states is None:
            return None
        for name in own:
            dimension = _unit_dimension(name)
            own[name] = (
                own[name].clone()
                if dimension is None
                else torch.cat([state[name] for state in states], dimension)
            )
        with torch.device("meta"):
            net = WideNet(**self.settings())
        _fill(net, own)
        return net

    @classmethod
    def of(cls, net: WideNet, *, group: Any = None) -> Self:
        """This process's slice of `net`."""
        if type(net) is not WideNet:
            raise TypeError(f"net is a {type(net).__name__}, but only a WideNet can be sharded")
        net.check_prior()
        with torch.device("meta"):
            shard = cls(**net.settings(), group=group)
        units, state = shard.head.units, net.state_dict()
        for name, tensor in state.items():
            dimension = _unit_dimension(name)
            part = (
                tensor if dimension is None else tensor.narrow(dimension, units.start, len(units))
            )
            state[name] = part.clone(memory_format=torch.contiguous_format)
        _fill(shard, state)
        return shard

    @classmethod
    def load(cls, path: StrPath, *, group: Any = None) -> Self:
        """This process's slice of a saved WideNet, however many processes saved it."""
        return cls.of(saving.load(path), group=group)  # type: ignore[arg-type]
