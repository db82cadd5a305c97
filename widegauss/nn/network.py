"""What every certifiable classifier is: a fixed map, a sampled body, and a Gaussian head."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.ranks import Ranks
from widegauss.features import FeatureMap
from widegauss.nn.body import run_body
from widegauss.nn.fixed import fixed_tensors, tensor_attributes
from widegauss.nn.gaussian import gaussians, total_kl
from widegauss.nn.heads import Head
from widegauss.nn.pipeline import Pipeline, finite
from widegauss.nn.prior import Prior
from widegauss.nn.provenance import Provenance
from widegauss.nn.sampling import networks as sampling
from widegauss.nn.sampling.per_example import PerExample
from widegauss.nn.scalers import Standardize
from widegauss.ops.class_probabilities import class_probabilities
from widegauss.ops.sampling import Draws
from widegauss.reference.arguments import Seed, is_diagonal, seed_tensor

_COVARIANCES = 2**22  # entries of Q that `predict_proba` holds at once


class Network(Pipeline):
    """x -> features -> scaler -> body -> head. All but the head may be absent.

    Tensors outside the Gaussian layers are frozen, and sealed: moving one would cost infinite KL.
    """

    fixed_seal: Tensor
    shards = Ranks()  # the processes that share the hidden layer
    # Given the body's input, this checks a conversion, and says whether it has now seen enough.
    pending_check: Callable[[Tensor], bool] | None = None

    def __init__(self, features: FeatureMap | None, body: nn.Module | None, head: Head) -> None:
        super().__init__()
        if features is not None and not isinstance(features, FeatureMap):
            raise TypeError(f"features is a {type(features).__name__}, but must be a FeatureMap")
        self.features, self.body, self.head = features, body, head
        self.scaler = None
        self.provenance = Provenance(list(gaussians(self)))
        self.register_buffer("fixed_seal", self.prior.freeze())
        self.register_load_state_dict_post_hook(_after_loading)
        self.train()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self.provenance.carriers:  # pickled in format 1
            self.provenance.carriers = list(gaussians(self))
            self.register_load_state_dict_post_hook(_after_loading)
            self.prior.settle(from_format1=True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if self.scaler is None and (shift := state_dict.get(f"{prefix}scaler.shift")) is not None:
            self.scaler = Standardize(len(shift)).to(self.device, self.dtype)
        record = state_dict.get(f"{prefix}provenance._extra_state")
        self._loaded_format1 = record is not None and Provenance.is_first_layout(record)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def prior(self) -> Prior:
        return Prior(self)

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
    ) -> Any:
        """The output's M and Q, given one draw of the body's weights if it has any.

        Q leaves out the noise of that draw, over which `predict_proba` averages.
        `prepared` says that `x` has been through `prepare`. `sampled` gives a differentiable draw
        of the outputs instead. Text may come with its mask, or as a tokenizer's dictionary.
        """
        if attention_mask is not None:
            x = {"input_ids": x, "attention_mask": attention_mask}
        if not prepared:
            x = self.prepare(x if isinstance(x, Tensor) else self.place(x))
        if (body := self.sampled_body) is not None:
            x = run_body(body, x)
        if sampled:
            return self.head.rsample(x, self.shards.sum)
        return self.head(x, self.shards.sum, scale_input=prepared, covariance=covariance)

    def kl(self, dtype: torch.dtype | None = None) -> Tensor:
        """KL(posterior || prior), summed over every weight."""
        return total_kl(gaussians(self), dtype)

    def batch_rows(self) -> int:
        """How many examples to draw for at once. It is the same on every process."""
        return sampling.batch_rows(self)

    def draw(self, x: Tensor, draws: Draws) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields outputs [rows, some draws, q] of the real network, and their rounding slack."""
        return sampling.draw(self, x, draws)

    def sample(self, x: Any, *, draws: int | None = None, seed: Seed = None) -> Tensor:
        """The real network's outputs, drawn afresh for each row: [rows, q] or [rows, draws, q].

        Here and below, a tensor with a seed for each row gives it the draws that it gets alone.
        """
        return sampling.sample(self, x, draws, seed)

    def votes(self, x: Any, *, draws: int = 101, seed: Seed = None) -> Tensor:
        """[rows, q]: the share of `draws` real networks that pick each class."""
        return sampling.votes(self, x, draws, seed)

    def predict(
        self, x: Any, *, rule: str = "stochastic", draws: int = 101, seed: Seed = None
    ) -> Tensor:
        """A class for each row.

        "stochastic" draws the network once, and is what `Certificate.bound` covers. "vote" is the
        plurality of `draws` such answers, which `vote_bound` covers. "mean" is argmax M, which no
        bound covers.
        """
        return sampling.predict(self, x, rule, draws, seed)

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


def _after_loading(net: Network, _keys: Any) -> None:
    if not any(tensor.is_meta for tensor in (*net.parameters(), *net.buffers())):
        net.prior.settle(from_format1=vars(net).pop("_loaded_format1"))


def kl(module: nn.Module) -> Tensor:
    """KL(posterior || prior), summed over every Gaussian weight in `module`."""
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
