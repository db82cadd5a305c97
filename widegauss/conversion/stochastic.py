"""`stochastic`: converts a plain module to a stochastic network."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._migrations import old_state
from widegauss._utils import checks
from widegauss.conversion.check import ENOUGH_ROWS, SameFunction
from widegauss.conversion.layers import LayerConverter, copied
from widegauss.conversion.tail import Split, split_tail, whole_as_body
from widegauss.data.examples import Examples
from widegauss.losses import Loss, Outside, as_loss
from widegauss.nn.base import BaseNetwork, Features
from widegauss.nn.deep import DeepNet, declared_rows
from widegauss.nn.heads import GaussianHead, Head, LinearHead


def _frozen_layers(module: nn.Module, freeze: bool | Collection[str]) -> set[nn.Module]:
    parts = dict(module.named_modules(remove_duplicate=False))
    if isinstance(freeze, bool):
        return set(parts.values()) if freeze else set()
    names = [freeze] if isinstance(freeze, str) else freeze
    for name in names:
        if name not in parts:
            raise ValueError(
                f"freeze names {name!r}, which the module lacks.{checks.nearest(name, parts)}"
            )
    return {layer for name in names for layer in parts[name].modules()}


@dataclass(frozen=True)
class _Conversion:
    converter: LayerConverter
    freeze: bool | Collection[str]
    last: str | None
    wide_head: bool | str
    keeps_whole: bool  # a head of the user's goes on top

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(old_state.of_conversion(state))

    def _head(self, split: Split) -> Head:
        if split.output is None:
            like = next(split.body.parameters())
            passing = torch.eye(split.classes, dtype=like.dtype, device=like.device)
            return LinearHead(self.converter.output(passing, None))
        output = self.converter.output_of(split.output)
        if split.hidden is None or split.activation is None:
            return LinearHead(output)
        return GaussianHead.of(self.converter.of(split.hidden), split.activation, output)

    def __call__(self, module: nn.Module) -> tuple[nn.Module, Head | None]:
        module = copied(module)
        frozen = _frozen_layers(module, self.freeze)
        for part in module.modules():  # its fused path takes plain layers only
            if isinstance(part, nn.TransformerEncoderLayer):
                frozen |= set(part.modules())
        if self.keeps_whole:
            body, head = whole_as_body(module), None
        else:
            split = split_tail(module, self.last, wide=self.wide_head)
            body, head = split.body, self._head(split)
        self.converter.replace_in(body, frozen)
        return body, head


def _check_on_seen_rows(net: DeepNet, check: SameFunction, seen: Examples) -> bool:
    """They may be from before the feature map, from after it, or from another task altogether."""
    x = seen.spread(ENOUGH_ROWS)[0]
    x = x if x.dtype in (torch.int32, torch.int64) else x.to(net.dtype)
    for features in (net.features, None):
        try:
            inputs: Tensor = x if features is None else features(x)
            check.expected(inputs)
        except (IndexError, RuntimeError, ValueError):
            continue
        return check(inputs)
    return False


def stochastic(
    module: nn.Module,
    *,
    seen: Any,
    held_out: Any = None,
    prior_std: float = 0.05,
    learn_std: bool = False,
    freeze: bool | Collection[str] = False,
    head: Head | str | None = None,
    features: Features | None = None,
    wide_head: bool | str = False,
    loss: Loss | None = None,
) -> DeepNet:
    """A stochastic copy of a module, with its present weights as the prior's mean.

    The head is the module's closing Linear, activation and Linear, or its closing Linear alone. One
    logit becomes two classes. With its noise off, the copy must be the same function. That is
    checked on the seen rows or on the first that it meets, and a copy that differs is refused.

    Args:
        module: a plain classifier or regression. It is left as it was.
        seen: the data that its weights saw, as (x, y) or a Dataset. None says that they saw nothing
            of the sample to be certified.
        held_out: the rest of that sample, which must have been split at random.
        prior_std: each `Linear` and `Conv2d` weight gets the deviation `prior_std / sqrt(fan_in)`.
            All else is frozen.
        learn_std: whether the deviations are trained too.
        freeze: True freezes the whole body, and a list of names those submodules.
        head: a `GaussianHead` to put on top of the module, or the name of its last Linear if
            torch.fx cannot trace it.
        features: a `FeatureMap` to apply first.
        wide_head: which activations may go into the head, beside ReLU, LeakyReLU and exact GELU.
            "all" admits any that has a kernel. True leaves out GELU's tanh form, ELU, CELU, SELU,
            ReLU6 and Hardtanh. A saved network loads into one made with the same choice.
        loss: `Outside` says that it is a regression, whose one output stays one. So do
            floating-point targets in `seen`.

    Returns:
        A `DeepNet`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}, but must be a plain nn.Module")
    for part in module.modules():
        if isinstance(part, BaseNetwork):
            raise TypeError(f"module holds a {type(part).__name__}, but must be a plain nn.Module")
    if not isinstance(head, Head | str | None):
        raise TypeError(f"head is a {type(head).__name__}, but must be a GaussianHead or a name")
    if isinstance(wide_head, str):
        checks.choice("wide_head", wide_head, ["all"])
    regression = isinstance(as_loss(loss), Outside)
    seen = declared_rows("seen", seen, regression)
    held_out = declared_rows("held_out", held_out, regression)
    regression |= seen is not None and seen.has_real_targets
    converter = LayerConverter(checks.positive("prior_std", prior_std), bool(learn_std), regression)
    last = head if isinstance(head, str) else None
    convert = _Conversion(converter, freeze, last, wide_head, keeps_whole=isinstance(head, Head))
    body, own_head = convert(module)
    net = DeepNet(
        body,
        head if isinstance(head, Head) else own_head,  # type: ignore[arg-type]
        seen=seen,
        held_out=held_out,
        features=features,
        head_was_learned=own_head is not None,
    )
    check = SameFunction(copied(module), convert, regression=regression)
    if seen is None or not _check_on_seen_rows(net, check, seen):
        net.pending_check = check
    return net
