"""One ordinary network, taken from a stochastic one, and the probes that recognise it."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from widegauss._migrations import old_hashes
from widegauss._utils.hashing import hash_tensors
from widegauss._utils.precision import full_precision
from widegauss.activations import Activation
from widegauss.data.row_record import RowRecord
from widegauss.nn import description
from widegauss.nn.base import BaseNetwork, finite
from widegauss.nn.body import copy_hooks, run_body
from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.layers import GaussianConv2d, GaussianLayer
from widegauss.nn.network import Network
from widegauss.nn.provenance import Provenance
from widegauss.nn.scalers import check_features
from widegauss.nn.seals.fixed import tensor_attributes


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


class SingleNet(BaseNetwork):
    """A deterministic module from raw input to logits, which `certify_single` makes.

    `source` is the stochastic network that it came from, which `verify` needs. `provenance`
    records the rows that it learned from. Neither is a child, so it exports as a plain module.
    """

    source: Network
    probes: "Probes | None" = None  # taken when it is certified

    def __init__(
        self, source: Network, input_shape: Iterable[int], input_dtype: torch.dtype
    ) -> None:
        """It starts at the posterior's means, and so has seen the rows that trained those."""
        super().__init__()
        source = copy.deepcopy(source).requires_grad_(False)
        vars(self).update(source=source, provenance=Provenance())
        rows = source.provenance.rows
        self.provenance.rows = RowRecord(rows.seen | rows.trained, splits=rows.splits)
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        old_hashes.upgrade_single(self)

    def train(self, mode: bool = True) -> Self:
        """It is always in evaluation mode, which is what its certificate covers."""
        return super().train(False)

    def _dense_weights(self) -> Tensor:
        return self.layers[0].weight  # type: ignore[return-value]

    @property
    def out_features(self) -> int:
        return self.source.out_features

    @property
    def is_regression(self) -> bool:
        return self.out_features == 1 or bool(self.certificate and self.certificate.real_targets)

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
        """The class with the largest logit, for each row; for a regression, the outputs.

        It computes as the certificate did, with no TF32 or autocast. `forward` follows torch's
        settings, as any module does.
        """
        rows = self.checked_rows(x)
        with full_precision():
            outputs = (finite(self(batch)) for batch in rows.split(self.source.batch_rows()))
            return torch.cat([each if self.is_regression else each.argmax(-1) for each in outputs])

    def weights_hash(self) -> str:
        """SHA-256 of its tensors, of the rows that it learned from, and of its description."""
        return self.provenance.known_as(self.hash_with_record(self.provenance.as_tensor()))

    def hash_with_record(self, record: Tensor) -> str:
        tensors = description.tensors(self) | {"/rows": record}
        features = None if self.features is None else self.features.specs()
        scaler = None if self.scaler is None else self.scaler.spec()
        return hash_tensors(tensors, [self.source.describe(), features, scaler])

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


_ROWS = 6  # in each batch
_TOLERANCE = 1e-3  # of the size of a row's logits
_SIGN_FLIPS = 0.25  # the share of rows in which rounding may flip a unit of `sign`


def made_up_batches(net: Any, rows: int) -> list[Tensor]:
    """Three batches for a network on the CPU. Floats are standardised, within 0 to 1, or pixels."""
    generator, dtype = torch.Generator().manual_seed(0), net.input_dtype
    shape = (rows, *net.input_shape)
    with torch.device("cpu"):
        own = None if net.scaler is None else net.scaler.made_up_rows(3 * rows, generator)
        if own is not None:
            return list(own.split(rows))
        if not dtype.is_floating_point:
            return [torch.randint(2, shape, generator=generator, dtype=dtype) for _ in range(3)]
        return [
            torch.randn(shape, generator=generator, dtype=dtype),
            torch.rand(shape, generator=generator, dtype=dtype),
            torch.randint(256, shape, generator=generator, dtype=dtype),
        ]


def _on_cpu(net: SingleNet) -> SingleNet:
    """On a GPU, an index out of range would end the process's use of the device."""
    if net.device.type == "cpu":
        return net.eval()
    given = {
        id(tensor): tensor.cpu() for tensor in tensor_attributes(net).values() if tensor.is_cuda
    }
    return copy.deepcopy(net, {id(net.source): net.source, **given}).cpu().eval()


def _logits(net: SingleNet, x: Tensor) -> Tensor:
    with torch.device("cpu"), torch.no_grad(), full_precision():
        logits: Tensor = net(x.clone())
    return logits


@dataclass(frozen=True)
class Probes:
    """The logits of a few made-up inputs, by which a single network's function is recognised.

    A hash covers tensors. It does not cover a module's code, its Python numbers or its hooks.
    """

    inputs: Tensor
    logits: Tensor

    @classmethod
    def of(cls, net: SingleNet) -> Self | None:
        """None if the network takes none of the made-up batches."""
        net, inputs, logits = _on_cpu(net), [], []
        for x in made_up_batches(net, _ROWS):
            with suppress(Exception):  # a module may raise anything on values it was not made for
                logits.append(_logits(net, x))
                inputs.append(x)
        return cls(torch.cat(inputs), torch.cat(logits)) if inputs else None

    def match(self, net: SingleNet) -> bool:
        """Whether `net` gives these logits, up to rounding."""
        try:
            found = _logits(_on_cpu(net), self.inputs.cpu())
        except Exception:
            return False
        logits = self.logits.cpu()
        if found.shape != logits.shape:
            return False
        sizes = logits.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        close = (found - logits).abs() <= _TOLERANCE * sizes.maximum(sizes.median())
        same = (close | ~(found.isfinite() | logits.isfinite())).all(1)
        spare = _SIGN_FLIPS if net.source.head.activation.name == "sign" else 0
        return int((~same).sum()) <= spare * len(same)
