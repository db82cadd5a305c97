"""One ordinary network, taken from a stochastic one."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from widegauss._utils.hashing import hash_tensors
from widegauss._utils.precision import full_precision
from widegauss.activations import Activation
from widegauss.nn.body import copy_hooks, run_body
from widegauss.nn.formats import format2
from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.layers import GaussianConv2d, GaussianLayer
from widegauss.nn.network import Network
from widegauss.nn.pipeline import Pipeline, finite
from widegauss.nn.probes import Probes
from widegauss.nn.provenance import Provenance, joined
from widegauss.nn.scalers import check_features


class Apply(nn.Module):
    """An activation as a layer."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.custom = activation.function  # a child, if it is a module

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x)

    def extra_repr(self) -> str:
        return self.activation.name


def _plain(layer: GaussianLayer, weights: dict[Gaussian, nn.Parameter]) -> nn.Module:
    outputs, inputs, *kernel = layer.weight.mean.shape
    plain: Any
    if isinstance(layer, GaussianConv2d):
        channels = inputs * layer.geometry["groups"]
        plain = nn.Conv2d(channels, outputs, tuple(kernel), **layer.geometry, device="meta")  # type: ignore[arg-type]
    else:
        plain = nn.Linear(inputs, outputs, device="meta")
    plain.weight = weights[layer.weight]
    plain.bias = None if layer.bias is None else weights[layer.bias]
    copy_hooks(layer, plain)
    return plain


class SingleNet(Pipeline):
    """A deterministic module from raw input to logits, which `certify_single` makes.

    `source` is the stochastic network that it came from, which `verify` needs. `provenance` holds
    every row that it learned from. Neither is a child, so the module exports as a plain one.
    """

    # How to read a saved certificate. The certificates are built on this layer, so they set it.
    read_certificate: ClassVar[Callable[[dict[str, Any], int], Any]]
    source: Network
    provenance: Provenance
    probes: Probes | None = None  # taken when it is certified; format 2 has none

    def __init__(
        self, source: Network, input_shape: Iterable[int], input_dtype: torch.dtype
    ) -> None:
        """It starts at the posterior's means, and so has seen the rows that trained those."""
        super().__init__()
        source = copy.deepcopy(source).requires_grad_(False)
        vars(self).update(source=source, provenance=Provenance())
        self.provenance.seen = joined(source.provenance.trained, source.provenance.seen)
        self.provenance.sketches = source.provenance.sketches
        self.input_shape, self.input_dtype = tuple(input_shape), input_dtype
        self.certificate: Any = None
        weights = {t: nn.Parameter(t.moments()[0], requires_grad=False) for t in gaussians(source)}
        self._weights = list(weights.values())
        plain = {
            id(layer): _plain(layer, weights)
            for layer in source.modules()
            if isinstance(layer, GaussianLayer)
        }
        parts = (
            source.features,
            source.scaler,
            source.body,
            source.head.layers,
            source.head.activation,
        )
        self.features, self.scaler, self.body, dense, activation = copy.deepcopy(parts, plain)
        self.layers = nn.Sequential()
        for layer in dense[:-1]:
            self.layers.extend([layer, Apply(activation)])
        self.layers.append(dense[-1])
        self.train()

    def train(self, mode: bool = True) -> Self:
        """It is always in evaluation mode, which is what its certificate covers."""
        return super().train(False)

    def _dense_weights(self) -> Tensor:
        return self.layers[0].weight  # type: ignore[return-value]

    @property
    def out_features(self) -> int:
        return self.source.out_features

    @torch.no_grad()
    def set_weights(self, unit_scale: Iterable[Tensor]) -> None:
        """From one tensor for each of `gaussians(source)`, rounded once to this network's dtype."""
        for weight, tensor, values in zip(
            self._weights, gaussians(self.source), unit_scale, strict=True
        ):
            weight.copy_(values.double() * tensor.scale)

    def weights(self) -> list[Tensor]:
        """One for each of `gaussians(source)`."""
        return list(self._weights)

    def forward(self, x: Any, *, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is not None:
            x = {"input_ids": x, "attention_mask": attention_mask}
        return self.from_scaled(
            self.scaled(self._cast(x) if isinstance(x, Tensor) else self.place(x))
        )

    def from_scaled(self, x: Tensor) -> Tensor:
        """The part that follows the feature map and the scaler."""
        if self.body is not None:
            x = run_body(self.body, x)
        logits: Tensor = self.layers(check_features(x, self._dense_weights().shape[1]))
        return logits

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """The class with the largest logit, for each row.

        It computes as the certificate did, with no TF32 or autocast. `forward` follows torch's
        settings, as any module does.
        """
        rows = self.checked_rows(x)
        with full_precision():
            batches = rows.split(self.source.batch_rows())
            return torch.cat([finite(self(batch)).argmax(-1) for batch in batches])

    def weights_hash(self) -> str:
        """SHA-256 of its tensors, of the rows that it learned from, and of its description."""
        tensors = format2.tensors(self) | {"/rows": self.provenance.get_extra_state()}
        features = None if self.features is None else self.features.specs()
        scaler = None if self.scaler is None else self.scaler.spec()
        return hash_tensors(tensors, [format2.describe(self.source), features, scaler])

    def certified(self) -> Any:
        """Its certificate, if this is still the function that the certificate is about."""
        if self.certificate is None or self.certificate.weights_hash != self.weights_hash():
            raise ValueError(
                "the network's weights are not those that were certified: they have been trained, "
                "cast or replaced since"
            )
        self.check_probes()
        return self.certificate

    def check_probes(self) -> None:
        if self.probes is not None and not self.probes.match(self):
            raise ValueError(
                "the network is not the function that was certified: it gives other logits on the "
                "recorded probe inputs, so a hook, a constant or the code of a module differs"
            )
