"""A last layer whose noise does not reach the features, even if an embedding shares its weight."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from threading import Event
from typing import Any

import torch
from torch import nn

from widegauss.propagation.model.copies import copied
from widegauss.propagation.model.functions import storage_of, tensors_in
from widegauss.propagation.model.generators import OwnGenerators, seeded
from widegauss.propagation.model.model import Model
from widegauss.propagation.model.pure import Outputs, Tensors
from widegauss.propagation.noise.forms import Noise

# From a module, the noise on its parameters, its outputs, and `is_head` as in `Model`.
Maker = Callable[[nn.Module, dict[str, Noise], Outputs, bool], Model]


def _swap(key: str, has_run: Event, layer: nn.Module, *_: Any) -> None:
    held = layer._parameters
    held[key], held[f"noisy_{key}"] = held[f"noisy_{key}"], held[key]
    has_run.set()


def _layers(module: nn.Module, names: Iterable[str]) -> tuple[nn.Module, ...]:
    every = dict(module.named_modules(remove_duplicate=False))
    return tuple(every[name.rpartition(".")[0]] for name in names)


def can_be_hooked(module: nn.Module, names: Iterable[str]) -> bool:
    return not any(isinstance(layer, torch.jit.ScriptModule) for layer in _layers(module, names))


class _Uses(OwnGenerators):
    """Counts the operations that combine each of `tensors` with others, in TorchScript too.
    What is made from one of them alone, such as its transpose, stands for it."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(seeded(0))
        self.names = {storage_of(tensor): name for name, tensor in tensors.items()}
        self.uses: Counter[str | None] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        read = {self.names.get(storage_of(tensor)) for tensor in tensors_in((args, kwargs))}
        if len(read) > 1:
            self.uses.update(read)
        elif name := next(iter(read), None):
            self.names |= dict.fromkeys(map(storage_of, tensors_in(result)), name)
        return result


def used_once(model: Model) -> Model:
    """Where no hook marks the last layer, only a parameter's sole use is surely that layer's."""
    noisy = {name: model.own(name) for name in model.noisy_parameters}
    model(noisy, counter := _Uses(noisy))
    for name in noisy:
        if counter.uses[name] != 1:
            raise ValueError(
                f"the model uses {name} {counter.uses[name]} times, and propagate cannot tell "
                "which is the posterior's last layer: pass the eager model, neither scripted nor "
                "exported, and have it call that layer as a module"
            )
    return model


def with_fixed_features(
    make: Maker, module: nn.Module, noises: dict[str, Noise], outputs: Outputs
) -> Model:
    """Each noisy parameter gets a twin, which has the noise, and takes the parameter's place while
    the layer runs. A model that never calls the layer, as an exported one, has the twin there for
    good."""
    (module, layers), outputs = copied((module, _layers(module, noises)), outputs, lambda t: t)
    paths = {id(layer): f"{path}." * bool(path) for path, layer in module.named_modules()}
    keys, has_run = [name.rpartition(".")[2] for name in noises], Event()
    places = list(zip(layers, keys, noises.values(), strict=True))
    for layer, key, _ in places:
        layer._parameters[f"noisy_{key}"] = layer._parameters[key].clone()
        layer.register_forward_pre_hook(partial(_swap, key, has_run), prepend=True)
        layer.register_forward_hook(partial(_swap, key, has_run), prepend=True)
    twins = {f"{paths[id(layer)]}noisy_{key}": noise for layer, key, noise in places}
    model = make(module, twins, outputs, True)
    if has_run.is_set():
        return model
    for layer, key, _ in places:
        layer._parameters[key] = layer._parameters.pop(f"noisy_{key}")
    in_place = {paths[id(layer)] + key: noise for layer, key, noise in places}
    return used_once(make(module, in_place, outputs, False))
