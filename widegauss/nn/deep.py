"""Deep networks that are Gaussian given their lower layers (Clerico et al., AISTATS 2022)."""

import copy
import math
from collections.abc import Collection
from typing import Any

from torch import nn

from widegauss._utils import checks
from widegauss.data.examples import Examples, as_examples
from widegauss.features import FeatureMap
from widegauss.nn.gaussian import gaussians
from widegauss.nn.head import GaussianHead
from widegauss.nn.layers import GaussianConv2d, GaussianLayer, GaussianLinear
from widegauss.nn.network import Network
from widegauss.nn.tail import split_tail


def _rows(name: str, rows: Any) -> Examples:
    if isinstance(rows, str | bool):
        raise TypeError(f"{name} is {rows!r}, but must be (x, y), a Dataset, or None for no rows")
    return as_examples(*rows) if isinstance(rows, tuple) else as_examples(rows)


class DeepNet(Network):
    """A body, whose Gaussian layers are sampled and whose other tensors are frozen, under a head.

    `seen` is the data that the present weights saw, as (x, y) or a Dataset; None says that they
    saw nothing of the sample to be certified. `held_out` is the rest of that sample, needed only
    if equal rows occur in both.
    """

    def __init__(
        self,
        body: nn.Module,
        head: GaussianHead,
        *,
        seen: Any,
        held_out: Any = None,
        features: FeatureMap | None = None,
    ) -> None:
        if not isinstance(head, GaussianHead):
            raise TypeError(f"head is a {type(head).__name__}, but must be a GaussianHead")
        if seen is None and held_out is not None:
            raise ValueError(
                "held_out is the rest of the sample that `seen` came from, but seen is None"
            )
        super().__init__(features, body, head)
        if seen is not None:
            rest = None if held_out is None else _rows("held_out", held_out)
            self.provenance.record(_rows("seen", seen), rest)
            for tensor in gaussians(self):
                if tensor.prior_is_intact():
                    tensor.prior_seal = tensor._seal(self.provenance.stamp())


def _gaussian(layer: nn.Module, prior_std: float, learn_std: bool) -> Any:
    """The Gaussian twin of a plain layer. A subclass may do anything, so it has none."""
    if not (
        type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.padding_mode == "zeros")
    ):
        return None
    fan_in = math.prod(layer.weight.shape[1:])
    bias = None if layer.bias is None else layer.bias * math.sqrt(fan_in)
    start = (layer.weight * math.sqrt(fan_in), bias, fan_in, prior_std, learn_std)
    if isinstance(layer, nn.Linear):
        return GaussianLinear.at(*start)
    twin = GaussianConv2d.at(*start)
    twin.copy_geometry(layer)
    return twin


def _convert(body: nn.Module, frozen: set[nn.Module], prior_std: float, learn_std: bool) -> None:
    twins: dict[nn.Module, GaussianLayer | None] = {}
    for name, layer in list(body.named_modules(remove_duplicate=False))[1:]:
        if layer not in twins:  # a layer used twice stays one layer
            twins[layer] = None if layer in frozen else _gaussian(layer, prior_std, learn_std)
        if (twin := twins[layer]) is not None:
            body.set_submodule(name, twin)


def stochastic(
    module: nn.Module,
    *,
    seen: Any,
    held_out: Any = None,
    prior_std: float = 0.05,
    learn_std: bool = False,
    freeze: bool | Collection[str] = False,
    head: GaussianHead | str | None = None,
    features: FeatureMap | None = None,
) -> DeepNet:
    """A stochastic copy of `module`, with its present weights as the prior's mean.

    Each `Linear` and `Conv2d` weight gets the deviation `prior_std / sqrt(fan_in)`, and all else is
    frozen. `freeze=True` freezes the whole body, and a list of names those submodules. `seen` and
    `held_out` are as in `DeepNet`.

    The head is the module's closing Linear, activation and Linear, or its closing Linear alone.
    Give `head` a GaussianHead to put a new one on top of the module instead, or the name of the
    last Linear if torch.fx cannot trace the module.
    """
    if not isinstance(module, nn.Module) or isinstance(module, Network):
        raise TypeError(f"module is a {type(module).__name__}, but must be a plain nn.Module")
    checks.positive("prior_std", prior_std)
    module = copy.deepcopy(module).eval()
    parts = dict(module.named_modules(remove_duplicate=False))
    names = (
        [""] * freeze
        if isinstance(freeze, bool)
        else [freeze]
        if isinstance(freeze, str)
        else freeze
    )
    for name in names:
        if name not in parts:
            raise ValueError(
                f"freeze names {name!r}, which the module lacks.{checks.nearest(name, parts)}"
            )
    frozen = {layer for name in names for layer in parts[name].modules()}
    # Such a layer's fast path reads its children's weights, which a Gaussian layer does not have.
    frozen |= {
        layer
        for part in parts.values()
        if isinstance(part, nn.TransformerEncoderLayer)
        for layer in part.modules()
    }
    if isinstance(head, GaussianHead):
        body: nn.Module = module if type(module) is nn.Sequential else nn.Sequential(module)
    else:
        body, hidden, activation, output = split_tail(module, head)
        below = None if hidden is None else _gaussian(hidden, prior_std, learn_std)
        head = GaussianHead.of(below, activation, _gaussian(output, prior_std, learn_std))
    _convert(body, frozen, prior_std, learn_std)
    return DeepNet(body, head, seen=seen, held_out=held_out, features=features)
