"""A certifiable classifier: a fixed map of the input, a sampled body, and a Gaussian head."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from widegauss._migrations import old_hashes, old_state
from widegauss._utils import checks
from widegauss._utils.hashing import hash_tensors
from widegauss._utils.precision import full_precision, no_autocast
from widegauss._utils.ranks import Ranks
from widegauss.nn import description
from widegauss.nn.base import BaseNetwork, Features, finite
from widegauss.nn.body import run_body
from widegauss.nn.gaussian import gaussians, total_kl
from widegauss.nn.heads import Head
from widegauss.nn.noise import OneDraw
from widegauss.nn.provenance import Provenance
from widegauss.nn.sampling import network as sampling
from widegauss.nn.sampling.head import differentiable_draw
from widegauss.nn.sampling.per_example import PerExample
from widegauss.nn.scalers import Standardize
from widegauss.nn.seals.fixed import fixed_tensors, tensor_attributes
from widegauss.nn.seals.prior import Prior
from widegauss.ops.arguments import Seed, is_diagonal, seed_tensor
from widegauss.ops.class_probabilities import class_probabilities
from widegauss.ops.sampling import Draws, Stream

RULES = ("stochastic", "vote", "mean")
_BODY_DRAWS = 64  # that M and Q take in evaluation mode
_COVARIANCES = 2**22  # entries of Q that `predict_proba` holds at once


class Network(BaseNetwork):
    """x -> features -> scaler -> body -> head. All but the head may be absent.

    Tensors outside the Gaussian layers are frozen, and sealed: moving one would cost infinite KL.
    """

    fixed_seal: Tensor
    shards = Ranks()  # the processes that share the hidden layer
    # Given the body's input, this checks a conversion, and says whether it has now seen enough.
    pending_check: Callable[[Tensor], bool] | None = None

    def __init__(self, features: Features | None, body: nn.Module | None, head: Head) -> None:
        super().__init__()
        if features is not None and not isinstance(features, Features):
            raise TypeError(f"features is a {type(features).__name__}, but must be a FeatureMap")
        self.features, self.body, self.head = features, body, head
        self.scaler = None
        self.provenance = Provenance()
        self._link_provenance()
        self.register_buffer("fixed_seal", self.prior.freeze())
        self.train()

    def _link_provenance(self) -> None:
        self.provenance.gaussians = list(gaussians(self))
        self.register_load_state_dict_post_hook(_after_loading)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if old_state.link_network(self):
            _after_loading(self, None)
        old_hashes.upgrade_network(self)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.scaler is None and (shift := state_dict.get(f"{prefix}scaler.shift")) is not None:
            self.scaler = Standardize(len(shift)).to(self.device, self.dtype)
        old_state.before_loading_network(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def prior(self) -> Prior:
        return Prior(self)

    def describe(self) -> description.Description:
        """Plain data from which `load` builds it again."""
        described = self._describe_layers() | {
            "activation": self.head.activation.spec(),
            "features": None if self.features is None else self.features.specs(),
        }
        # A `Standardize` is described by its tensors.
        if self.scaler is not None and type(self.scaler) is not Standardize:
            described["scaler"] = {"kind": self.scaler.kind, "spec": self.scaler.spec()}
        return described

    def _describe_layers(self) -> description.Description:
        if len(self.head.layers) > 2:
            raise TypeError("a head with several hidden layers must be saved in its WideNet")
        return {
            "kind": "deep",
            "body": description.describe_layer(nn.Sequential() if self.body is None else self.body),
            "hidden": description.describe_layer(self.head.hidden),
            "output": description.describe_layer(self.head.output),
        }

    def weights_hash(self) -> str:
        """SHA-256 of the posterior, the prior, the rows that they saw, and the description."""
        return self.provenance.known_as(self.hash_with_record(self.provenance.as_tensor()))

    def hash_with_record(self, record: Tensor) -> str:
        tensors = description.tensors(self) | {"provenance._extra_state": record}
        return hash_tensors(tensors, self.describe())

    def check_prior(self) -> None:
        """Raises if the prior, or a tensor with no distribution, has moved since it was set."""
        self.prior.check()

    def check_outputs(self) -> None:
        """Raises unless there are enough to classify with."""
        if self.out_features < 2:
            raise ValueError("net has one output, but a classifier needs one for each class")

    def train(self, mode: bool = True) -> Self:
        """What is inside stays in evaluation mode: batch statistics and dropout are never used."""
        super().train(False)
        self.training = mode
        return self

    def _dense_weights(self) -> Tensor:
        return self.head.layers[0].weight.mean

    @property
    def out_features(self) -> int:
        return self.head.output.out_features

    @property
    def sampled_body(self) -> nn.Module | None:
        """The body, if it has weights to draw."""
        return self.body if self.body is not None and any(gaussians(self.body)) else None

    def whole(self) -> "Network | None":
        """The network with all its units; of processes that share one, only the first gets it."""
        return self

    def prepare(self, x: Tensor) -> Tensor:
        """The part of the network that has no randomness, which training computes once."""
        x = self.scaled(x)
        if not torch.compiler.is_compiling() and self.pending_check and self.pending_check(x):
            self.pending_check = None
        if self.body is None or self.sampled_body is not None:
            return x
        return run_body(self.body, x)

    def forward(
        self,
        x: Any,
        *,
        prepared: bool = False,
        sampled: bool = False,
        covariance: str = "full",
        attention_mask: Tensor | None = None,
        draws: int | None = None,
        seed: Seed = 0,
    ) -> Any:
        """The output's mean and covariance.

        A body with stochastic weights has no closed form. In evaluation mode, M and Q are taken
        over 64 draws of it, and hold all its noise. In training mode they are given one fresh draw,
        which is what a loss needs: the steps average over the draws.

        Args:
            x: the inputs [rows, ...], or a tokenizer's dictionary.
            prepared: says that `x` has been through `prepare`.
            sampled: asks for a differentiable draw of the outputs instead.
            covariance: "full" or "diagonal".
            attention_mask: for text.
            draws: how many draws of the body to take, in either mode. 1 is the one fresh draw.
            seed: fixes two or more draws, but for under torch.compile.

        Returns:
            M [rows, q], and Q [rows, q, q] or its diagonal [rows, q]. With `sampled`, [rows, q].
        """
        if attention_mask is not None:
            x = {"input_ids": x, "attention_mask": attention_mask}
        if not prepared:
            x = self.prepare(x if isinstance(x, Tensor) else self.place(x))
        if draws is None:
            draws = 1 if self.training else _BODY_DRAWS
        if (body := self.sampled_body) is not None:
            if checks.size("draws", draws, "draws") > 1 and not sampled:
                return self._over_draws(body, x, covariance, draws, seed)
            x = run_body(body, x)
        if sampled:
            return differentiable_draw(self.head, x, self.shards.sum)
        return self.head(x, self.shards.sum, scale_input=prepared, covariance=covariance)

    def _over_draws(
        self, body: nn.Module, x: Tensor, covariance: str, count: int, seed: Seed
    ) -> tuple[Tensor, Tensor]:
        """The law of total variance: the mean of the head's Q, plus the covariance of its M."""
        bits, means, total = seed_tensor(seed, self.device), [], 0.0
        for number in range(count):
            source = None if torch.compiler.is_compiling() else _seeded_draw(body, bits, number)
            M, Q = self.head(run_body(body, x, source), self.shards.sum, covariance=covariance)
            means.append(M)
            total = total + Q
        drawn = torch.stack(means, -1)
        M = drawn.mean(-1)
        apart = drawn - M[..., None]
        with no_autocast(M):
            between = apart.square().sum(-1) if is_diagonal(covariance) else apart @ apart.mT
        return M, total / count + between / (count - 1)

    def kl(self, dtype: torch.dtype | None = None) -> Tensor:
        """KL(posterior || prior), summed over every weight."""
        return total_kl(gaussians(self), dtype)

    def batch_rows(self) -> int:
        """How many examples to draw for at once. It is the same on every process."""
        return sampling.batch_rows(self.head)

    @torch.no_grad()
    def draw(self, x: Tensor, draws: Draws) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields outputs [rows, some draws, q] of the real network, and their rounding slack."""
        if (body := self.sampled_body) is not None:
            yield from sampling.draw_with_body(self.head, body, self.prepare(x), draws)
        else:
            yield from sampling.draw_head(self.head, self.prepare(x), draws, self.shards.sum)

    def _batches(self, x: Tensor, count: int, seed: Seed) -> Iterator[tuple[Tensor, Draws]]:
        """Some rows at a time, with their draws."""
        if len(x) == 0:
            return
        step = self.batch_rows()
        if isinstance(seed, Tensor) and seed.shape == (len(x),) and seed.dtype == torch.int64:
            if self.sampled_body is not None:
                step = 1
            for rows, seeds in zip(x.split(step), seed.to(self.device).split(step), strict=True):
                yield rows, Draws(seeds.squeeze(0), count)
            return
        bits = seed_tensor(seed, self.device)
        bits = self.shards.sum(bits * (self.shards.rank == 0))  # the first process's
        for first in range(0, len(x), step):
            yield x[first : first + step], Draws(bits, count, first)

    def sample(self, x: Any, *, draws: int | None = None, seed: Seed = None) -> Tensor:
        """The real network's outputs, with its weights drawn afresh for each row.

        Args:
            x: the inputs, [rows, ...].
            draws: how many for each row.
            seed: an integer, or None for torch's global generator. An int64 tensor [rows] gives
                each row the draws that it gets alone.

        Returns:
            [rows, q], or with `draws`, [rows, draws, q].
        """
        x, q = self.checked_rows(x), self.out_features
        count = 1 if draws is None else checks.size("draws", draws, "draws")
        checks.fits_in_memory(f"a sample of shape {(len(x), count, q)}", 8 * len(x) * count * q)
        parts = [torch.empty(0, count, q, dtype=self.dtype, device=self.device)]
        for rows, own in self._batches(x, count, seed):
            parts.append(torch.cat([outputs for outputs, _ in self.draw(rows, own)], 1))
        outputs = torch.cat(parts)
        return outputs[:, 0] if draws is None else outputs

    def _tallies(self, x: Any, count: int, seed: Seed) -> Iterator[Tensor]:
        """For each batch, [rows, q]: how many of `count` draws pick each class."""
        x, count = self.checked_rows(x), checks.size("draws", count, "draws")
        yield torch.zeros(0, self.out_features, dtype=torch.int64, device=self.device)
        for rows, own in self._batches(x, count, seed):
            tally = torch.zeros(len(rows), self.out_features, dtype=torch.int64, device=self.device)
            for outputs, _ in self.draw(rows, own):
                picked = finite(outputs).argmax(2)
                tally.scatter_add_(1, picked, torch.ones_like(picked))
            yield tally

    def votes(self, x: Any, *, draws: int = 101, seed: Seed = None) -> Tensor:
        """[rows, q]: the share of `draws` real networks that pick each class. See `sample`."""
        with full_precision():
            return torch.cat(list(self._tallies(x, draws, seed))).double() / draws

    @torch.no_grad()
    def predict(
        self, x: Any, *, rule: str = "stochastic", draws: int = 101, seed: Seed = None
    ) -> Tensor:
        """A class for each row.

        Args:
            x: the inputs, [rows, ...].
            rule: "stochastic" draws the network once, and is what `Certificate.bound` covers.
                "vote" is the plurality of `draws` such answers, which `vote_bound` covers. "mean"
                is argmax M, which no bound covers.
            draws, seed: as in `sample`.

        Returns:
            int64 [rows].
        """
        self.check_outputs()
        if checks.choice("rule", rule, RULES) == "mean":
            batches = self.checked_rows(x).split(self.batch_rows())
            options = {
                "covariance": "diagonal",
                "draws": draws,
                "seed": 0 if seed is None else seed,
            }
            return torch.cat([finite(self(b, **options)[0]).argmax(-1) for b in batches])
        with full_precision():  # as the certificate computed
            tallies = self._tallies(x, 1 if rule == "stochastic" else draws, seed)
            return torch.cat([tally.argmax(1) for tally in tallies])

    @torch.no_grad()
    def predict_proba(
        self,
        x: Any,
        *,
        link: str = "argmax",
        covariance: str = "full",
        draws: int = 32,
        seed: int | None = None,
    ) -> Tensor:
        """[rows, q]: `class_probabilities` of the output's M and Q. Every entry is positive.

        With "argmax" this is the chance that a drawn network picks each class, as far as its
        output is Gaussian. A body with stochastic weights is averaged over `draws` draws, from
        `seed`. With many classes, `covariance="diagonal"` is much cheaper.
        """
        self.check_outputs()
        x, count = self.checked_rows(x), checks.size("draws", draws, "draws")
        body, q = self.sampled_body, self.out_features
        if body is None:
            count = 1
        else:
            bits = seed_tensor(seed, self.device)
        at_once = min(self.batch_rows(), _COVARIANCES // (q if is_diagonal(covariance) else q * q))
        step, parts = max(1, at_once // count), [x.new_empty(0, q, dtype=self.dtype)]
        for first in range(0, len(x), step):
            rows = self.prepare(x[first : first + step])
            if body is not None:
                rows = PerExample(body, rows[0])(rows, Draws(bits, count, first)).flatten(0, 1)
            M, Q = self.head(rows, self.shards.sum, covariance=covariance)
            p = class_probabilities(finite(M), finite(Q), link)
            parts.append(p.unflatten(0, (-1, count)).mean(1))
        return torch.cat(parts)


def _seeded_draw(body: nn.Module, bits: Tensor, number: int) -> OneDraw:
    """The body's weights in the draw of that number."""
    source, draws = OneDraw(), Draws(bits, 1, number)
    for place, tensor in enumerate(gaussians(body)):
        mean, std = tensor.moments()
        noise = draws.normals(Stream.LAYERS + place, 1, mean.numel(), mean.dtype)
        source.drawn[tensor] = torch.addcmul(mean, std, noise.reshape(mean.shape))
    return source


def _after_loading(net: Network, _keys: Any) -> None:
    if not any(tensor.is_meta for tensor in (*net.parameters(), *net.buffers())):
        old_state.after_loading_network(net)
        old_hashes.upgrade_network(net)
        net.prior.restore_marks()


def kl(module: nn.Module) -> Tensor:
    """KL(posterior || prior), summed over every Gaussian weight.

    Args:
        module: any module that holds Gaussian layers.

    Returns:
        A differentiable tensor with no dimensions.
    """
    return module.kl() if isinstance(module, Network) else total_kl(gaussians(module))


def unwrapped(module: nn.Module) -> nn.Module:
    """What DistributedDataParallel or torch.compile wrapped."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    return getattr(module, "_orig_mod", module)


def as_network(module: nn.Module) -> Network:
    """`module` as a Network that shares its parameters."""
    module = unwrapped(module)
    if isinstance(module, Network):
        return module
    layers = list(module) if type(module) is nn.Sequential else [module]
    if not layers or not isinstance(layers[-1], Head):
        raise TypeError(
            f"net is a {type(module).__name__}, but must be a WideNet, a DeepNet (see "
            "widegauss.stochastic), or an nn.Sequential that ends in a GaussianHead"
        )
    if fixed := fixed_tensors(module) | tensor_attributes(module):
        raise ValueError(
            f"{next(iter(fixed))} is deterministic, and if training moved it the KL is infinite: "
            "before training, wrap the network as widegauss.nn.DeepNet(body, head, seen=...)"
        )
    return Network(None, nn.Sequential(*layers[:-1]) if layers[:-1] else None, layers[-1])
