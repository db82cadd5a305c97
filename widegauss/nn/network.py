"""What every certifiable classifier is: a fixed map, a sampled body, and a Gaussian head."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.hashing import seal
from widegauss._utils.ranks import Ranks
from widegauss.data.examples import as_tensor
from widegauss.features import FeatureMap
from widegauss.nn.gaussian import fixed_tensors, gaussians, total_kl
from widegauss.nn.head import GaussianHead
from widegauss.nn.per_example import PerExample
from widegauss.nn.provenance import Provenance
from widegauss.ops.sampling import Draws
from widegauss.reference import arguments
from widegauss.reference.arguments import Seed

RULES = ("stochastic", "vote", "mean")
_HIDDEN_VALUES, _OUTPUT_VALUES = 2**21, 2**20  # held at once while drawing


class Standardize(nn.Module):
    """(x - shift) / scale for each feature. `learn_prior` fits it, on the prior's rows alone."""

    shift: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift) / self.scale


class Network(nn.Module):
    """x -> features -> scaler -> body -> head. All but the head may be absent.

    Tensors outside the Gaussian layers are frozen, and sealed: moving one would cost infinite KL.
    """

    fixed_seal: Tensor
    shards = Ranks()  # the processes that share the hidden layer

    def __init__(
        self, features: FeatureMap | None, body: nn.Module | None, head: GaussianHead
    ) -> None:
        super().__init__()
        if features is not None and not isinstance(features, FeatureMap):
            raise TypeError(f"features is a {type(features).__name__}, but must be a FeatureMap")
        self.features, self.body, self.head = features, body, head
        self.scaler: Standardize | None = None
        self.provenance = Provenance()
        for tensor in self._fixed().values():
            tensor.requires_grad_(False)
        self.register_buffer("fixed_seal", self._seal())
        self.train()

    def _fixed(self) -> dict[str, Tensor]:
        return {name: t for name, t in fixed_tensors(self).items() if name != "fixed_seal"}

    def _seal(self) -> Tensor:
        return seal(self._fixed()).to(self.device)

    def check_prior(self) -> None:
        """Raises if the prior, or a tensor with no distribution, has moved since it was set."""
        stamp = self.provenance.stamp()
        if not all(tensor.prior_is_intact(stamp) for tensor in gaussians(self)):
            raise ValueError(
                "the prior was changed after it was set (by hand, or by a cast to 16 bits), or "
                "was taken out of the network that records which rows it saw, so it may depend on "
                "the data: pass that whole network, and use learn_prior or "
                "stochastic(..., seen=...) to move a prior"
            )
        if not torch.equal(self.fixed_seal, self._seal()):
            raise ValueError(
                "a deterministic parameter or buffer (of a BatchNorm, a LayerNorm or a frozen "
                "layer) has moved since the prior was set, which makes the KL infinite"
            )

    def train(self, mode: bool = True) -> Self:
        """The body stays in evaluation mode: batch statistics and dropout are never used."""
        super().train(mode)
        if self.body is not None:
            self.body.eval()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.scaler is None and (shift := state_dict.get(f"{prefix}scaler.shift")) is not None:
            self.scaler = Standardize(len(shift)).to(self.device, self.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def out_features(self) -> int:
        return self.head.output.out_features

    @property
    def device(self) -> torch.device:
        return self.head.output.weight.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return self.head.output.weight.mean.dtype

    @property
    def sampled_body(self) -> nn.Module | None:
        """The body, if it has weights to draw."""
        return self.body if self.body is not None and any(gaussians(self.body)) else None

    def whole(self) -> "Network | None":
        """The network with all its units; of processes that share one, only the first gets it."""
        return self

    def place(self, x: Any) -> Tensor:
        """`x` on this network's device, in its dtype. A body's token numbers stay integers."""
        x = as_tensor("x", x).to(self.device)
        return (
            x
            if self.body is not None and x.dtype in (torch.int32, torch.int64)
            else x.to(self.dtype)
        )

    def prepare(self, x: Tensor) -> Tensor:
        """The part of the network that has no randomness, which training computes once."""
        if self.features is not None:
            x = self.features(x).to(self.dtype)
        if self.body is None and x.dim() > 2 and x.shape[-1] != self.head.in_features:
            x = x.flatten(1)
        if self.scaler is not None:
            x = self.scaler(self.head.check_input(x))
        return self.body(x) if self.body is not None and self.sampled_body is None else x

    def forward(self, x: Tensor, *, prepared: bool = False, sampled: bool = False) -> Any:
        """The output's M and Q, given one draw of the body's weights if it has any.

        `prepared` says that `x` has been through `prepare`. `sampled` gives a differentiable draw
        of the outputs instead.
        """
        x = x if prepared else self.prepare(x)
        if (body := self.sampled_body) is not None:
            x = body(x)
        if sampled:
            return self.head.rsample(x, self.shards.sum)
        return self.head(x, self.shards.sum, scale_input=prepared)

    def kl(self, dtype: torch.dtype | None = None) -> Tensor:
        """KL(posterior || prior), summed over every weight."""
        return total_kl(gaussians(self), dtype)

    def batch_rows(self) -> int:
        """How many examples to draw for at once. It is the same on every process."""
        return max(1, min(1024, int(_HIDDEN_VALUES * self.head.output.weight.scale**2)))

    @torch.no_grad()
    def draw(self, x: Tensor, draws: Draws) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields outputs [rows, some draws, q] of the real network, and their rounding slack.

        Every example and every draw has weights of its own.
        """
        x = self.prepare(x)
        if (body := self.sampled_body) is None:
            sampler = self.head.sampler(x, self.shards.sum)
            step = max(4, _OUTPUT_VALUES // (len(x) * self.out_features) // 4 * 4)
        else:
            per_example, step = PerExample(body, x[0]), 4
        for first in range(0, draws.count, step):
            some = Draws(
                draws.seed, min(step, draws.count - first), draws.example, draws.first + first
            )
            if body is None:
                outputs, slack = sampler(some)
                yield outputs, slack[:, None]
                continue
            # Each draw has its own input to the head. The kernel numbers draws in fours, so the
            # head's draw k is the first of group k.
            each = [
                self.head.sampler(below)(Draws(draws.seed, 1, draws.example, 4 * (some.first + k)))
                for k, below in enumerate(per_example(x, some).unbind(1))
            ]
            yield (
                torch.cat([outputs for outputs, _ in each], 1),
                torch.stack([slack for _, slack in each], 1),
            )

    def _draws_by_batch(self, x: Any, count: int, seed: Seed) -> Iterator[Iterator[Tensor]]:
        x, bits = self.place(x), arguments.seed_tensor(seed, self.device)
        if x.dim() < 2:
            raise ValueError(f"x has shape {tuple(x.shape)}, but must have shape (examples, ...)")
        if not x.isfinite().all():
            raise ValueError("x holds NaN or infinity")
        bits, step = self.shards.sum(bits * (self.shards.rank == 0)), self.batch_rows()
        for first in range(0, len(x), step):
            yield (
                outputs
                for outputs, _ in self.draw(x[first : first + step], Draws(bits, count, first))
            )

    def sample(self, x: Any, *, draws: int | None = None, seed: Seed = None) -> Tensor:
        """The real network's outputs, drawn afresh for each row: [rows, q] or [rows, draws, q]."""
        count = 1 if draws is None else checks.whole("draws", draws)
        parts = [torch.cat(list(batch), 1) for batch in self._draws_by_batch(x, count, seed)]
        outputs = (
            torch.cat(parts)
            if parts
            else torch.empty(0, count, self.out_features, dtype=self.dtype, device=self.device)
        )
        return outputs[:, 0] if draws is None else outputs

    def votes(self, x: Any, *, draws: int = 101, seed: Seed = None) -> Tensor:
        """[rows, q]: the share of `draws` real networks that pick each class."""
        q = self.out_features
        parts = [torch.empty(0, q, dtype=torch.float64, device=self.device)]
        for batch in self._draws_by_batch(x, checks.whole("draws", draws), seed):
            counts = [nn.functional.one_hot(outputs.argmax(2), q).sum(1) for outputs in batch]
            parts.append(torch.stack(counts).sum(0))
        return torch.cat(parts) / draws

    @torch.no_grad()
    def predict(
        self, x: Any, *, rule: str = "stochastic", draws: int = 101, seed: Seed = None
    ) -> Tensor:
        """A class for each row.

        "stochastic" draws the network once, and is what `Certificate.bound` covers. "vote" is the
        plurality of `draws` such answers, which `vote_bound` covers. "mean" is argmax M, which no
        bound covers.
        """
        if checks.choice("rule", rule, RULES) == "mean":
            return torch.cat(
                [self(rows)[0].argmax(-1) for rows in self.place(x).split(self.batch_rows())]
            )
        return self.votes(x, draws=1 if rule == "stochastic" else draws, seed=seed).argmax(1)


def kl(module: nn.Module) -> Tensor:
    """KL(posterior || prior), summed over every Gaussian weight in `module`."""
    return module.kl() if isinstance(module, Network) else total_kl(gaussians(module))


def as_network(module: nn.Module) -> Network:
    """`module` as a Network that shares its parameters."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    if isinstance(module, Network):
        return module
    layers = list(module) if type(module) is nn.Sequential else [module]
    if not layers or not isinstance(layers[-1], GaussianHead):
        raise TypeError(
            f"net is a {type(module).__name__}, but must be a WideNet, a DeepNet (see "
            "widegauss.stochastic), or an nn.Sequential that ends in a GaussianHead"
        )
    if fixed := fixed_tensors(module):
        raise ValueError(
            f"{next(iter(fixed))} is deterministic, and if training moved it the KL is infinite: "
            "before training, wrap the network as widegauss.nn.DeepNet(body, head, seen=...)"
        )
    return Network(None, nn.Sequential(*layers[:-1]) if layers[:-1] else None, layers[-1])
