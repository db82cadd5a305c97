"""Gaussian layers that take the place of plain ones."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from widegauss.nn.body import copy_hooks
from widegauss.nn.gaussian import Gaussian
from widegauss.nn.layers import GaussianConv2d, GaussianLayer, GaussianLinear
from widegauss.nn.seals.fixed import own_attributes

# Hooks that only work a layer's weight out from other tensors. Their result is the mean.
_REPARAMETRISATIONS = (BasePruningMethod, SpectralNorm, WeightNorm)


def copied(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode. Torch will not copy a tensor that autograd computed."""
    computed = {
        id(tensor): tensor.detach().clone()
        for layer in module.modules()
        for _, tensor in own_attributes(layer)
        if not tensor.is_leaf
    }
    return copy.deepcopy(module, computed).eval()


def has_own_hooks(layer: nn.Module) -> bool:
    before = layer._forward_pre_hooks.values()
    return bool(layer._forward_hooks) or not all(isinstance(h, _REPARAMETRISATIONS) for h in before)


def tied_groups(module: nn.Module) -> list[set[nn.Module]]:
    """For each parameter that several layers hold, those layers."""
    holders = defaultdict(set)
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            holders[id(parameter)].add(layer)
    return [group for group in holders.values() if len(group) > 1]


def _is_convertible(layer: nn.Module) -> bool:
    """A subclass may do anything, and so may a `forward` that was set on the object."""
    is_conv = type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
    return (type(layer) is nn.Linear or is_conv) and "forward" not in vars(layer)


@dataclass(frozen=True)
class LayerConverter:
    """Makes layers whose prior has the plain layers' weights as its means."""

    prior_std: float
    learn_std: bool
    regression: bool = False

    def _at(self, kind: Any, weight: Tensor, bias: Tensor | None) -> Any:
        fan_in = math.prod(weight.shape[1:])
        unit_bias = None if bias is None else bias * math.sqrt(fan_in)
        unit_weight = weight * math.sqrt(fan_in)
        return kind.at(unit_weight, unit_bias, fan_in, self.prior_std, self.learn_std)

    def _weights(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, _REPARAMETRISATIONS):
                hook(layer, None)
        return layer.weight, layer.bias

    def of(self, layer: nn.Module) -> Any:
        kind = GaussianConv2d if isinstance(layer, nn.Conv2d) else GaussianLinear
        gaussian = self._at(kind, *self._weights(layer))
        if isinstance(layer, nn.Conv2d):
            gaussian.copy_geometry(layer)
        return gaussian

    def output(self, weight: Tensor, bias: Tensor | None) -> GaussianLinear:
        """One logit z becomes two classes, (-z / 2, z / 2)."""
        if len(weight) == 1 and not self.regression:
            weight = torch.cat([-weight, weight]) / 2
            bias = None if bias is None else torch.cat([-bias, bias]) / 2
        gaussian: GaussianLinear = self._at(GaussianLinear, weight, bias)
        return gaussian

    def output_of(self, layer: nn.Module) -> GaussianLinear:
        return self.output(*self._weights(layer))

    def replace_in(self, body: nn.Module, frozen: set[nn.Module]) -> None:
        """A layer or a weight that is used twice stays one. If any holder is frozen, all are."""
        chosen = {layer for layer in body.modules() if _is_convertible(layer)} - frozen - {body}
        groups = tied_groups(body)
        while mixed := [group for group in groups if group & chosen and not group <= chosen]:
            chosen -= set().union(*mixed)
        converted: dict[nn.Module, GaussianLayer] = {}
        tensors: dict[Tensor, Gaussian] = {}
        for name, layer in list(body.named_modules(remove_duplicate=False)):
            if layer in chosen:
                if layer not in converted:
                    converted[layer] = self._stand_in(layer, tensors)
                body.set_submodule(name, converted[layer])

    def _stand_in(self, layer: Any, tensors: dict[Tensor, Gaussian]) -> GaussianLayer:
        gaussian: GaussianLayer = self.of(layer)
        for name in ("weight", "bias"):
            if (plain := getattr(layer, name)) is not None:
                setattr(gaussian, name, tensors.setdefault(plain, getattr(gaussian, name)))
        copy_hooks(layer, gaussian, without=_REPARAMETRISATIONS)
        for name in getattr(layer, "__constants__", ()):  # such as out_channels, for its parent
            if not hasattr(gaussian, name) and hasattr(layer, name):
                setattr(gaussian, name, getattr(layer, name))
        gaussian.stands_in = True
        return gaussian
