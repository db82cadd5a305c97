"""A WideNet whose hidden units are split over processes."""

import copy
import weakref
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch imports it once a group exists, it keeps that group for ever
from torch import Tensor

from widegauss import saving
from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss._utils.writing import StrPath
from widegauss.nn.gaussian import Gaussian, gaussians, total_kl
from widegauss.nn.heads import GaussianHead, Head
from widegauss.nn.wide import WideNet


def _unit_dimension(name: str) -> int | None:
    """The dimension of a state_dict entry that runs over hidden units."""
    if name.rpartition(".")[2] not in ("mean", "log_std_ratio", "prior_mean"):
        return None
    if name.startswith("head.hidden."):
        return 0
    return 1 if name.startswith("head.output.weight.") else None


def _fill(net: WideNet, state: dict[str, Tensor], source: WideNet) -> None:
    """Loads a state whose prior was checked before it was cut or joined, and seals it anew."""
    net.scaler = copy.deepcopy(source.scaler)
    net.provenance.rows = source.provenance.rows  # with their keys, which no state holds
    net.load_state_dict(state, assign=True)
    net.prior.seal_gaussians()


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
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not in group, so it holds no slice of the network")
        # Only a group that nothing holds stops its threads, which may abort an exiting process.
        self._group = weakref.ref(dist.group.WORLD if group is None else group)
        super().__init__(*args, **kwargs)

    @property
    def shards(self) -> Ranks:  # type: ignore[override]
        return Ranks(self._live_group(), self.device)

    def _live_group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError(
                "the process group of this ShardedWideNet was destroyed: "
                "save the network, or call whole(), before destroy_process_group"
            )
        return group

    def _make_head(self, inputs: int, widths: list[Any], outputs: int, **options: Any) -> Head:
        if len(widths) > 1:
            raise ValueError(f"width is {widths}, but only one hidden layer can be sharded")
        ranks = Ranks(self._live_group())
        units = ranks.share(checks.integer("width", widths[0], ranks.size))
        return GaussianHead(inputs, widths[0], outputs, units=units, **options)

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
        state = self.state_dict()
        copies = [t.tolist() for name, t in state.items() if name.startswith("head.output.bias.")]
        self.shards.agree("output biases", copies)
        for name, tensor in state.items():
            if (dimension := _unit_dimension(name)) is None:
                state[name] = tensor.to("cpu", copy=True)
            elif (slices := self.shards.on_first(tensor)) is not None:
                state[name] = torch.cat(slices, dimension)
        if self.shards.rank > 0:
            return None
        with torch.device("meta"):
            net = WideNet(**self.settings())
        _fill(net, state, self)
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
        _fill(shard, state, net)
        return shard

    @classmethod
    def load(cls, path: StrPath, *, group: Any = None) -> Self:
        """This process's slice of a saved WideNet, however many processes saved it."""
        return cls.of(saving.load(path), group=group)
