"""From the arguments of `propagate` to a `Model`, with checks of its noise and its seed."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.propagation.model.head import can_be_hooked, used_once, with_fixed_features
from widegauss.propagation.model.model import Model
from widegauss.propagation.model.pure import Outputs, PureFunction
from widegauss.propagation.noise.forms import Independent, Noise
from widegauss.propagation.noise.posteriors import is_over_last_layer, noise_of

Std = Tensor | float
WeightStd = Std | Mapping[str, Std | Noise] | None
InputStd = Std | tuple[Any, ...] | Mapping[str, Any] | None


def checked_seed(seed: int | None) -> int:
    """None takes one from torch's global generator."""
    if seed is None:
        return int(torch.randint(2**62, (), device="cpu"))
    return checks.integer("seed", seed, 0, 2**64 - 1)


def checked_model(
    module: nn.Module,
    x: Any,
    weight_std: WeightStd,
    input_std: InputStd,
    dropout: bool,
    outputs: Outputs,
    posterior: Any,
    copies_parameters: bool,
    **options: Any,
) -> Model:
    """From the arguments of `propagate`, and the `options` of a `Model`."""

    def make(module: nn.Module, weight_std: WeightStd, outputs: Outputs, is_head: bool) -> Model:
        function = PureFunction(module, x, dropout, outputs, copies_parameters)
        noises = _checked_noises(module, function, weight_std, input_std)
        return Model(function, noises, is_head=is_head, **options)

    if posterior is None or not isinstance(module, nn.Module):
        return make(module, weight_std, outputs, False)
    if weight_std is not None:
        raise ValueError("weight_std and posterior both give the noise on the weights: pass one")
    noises = noise_of(posterior, module)
    if is_over_last_layer(posterior) and can_be_hooked(module, noises):
        return with_fixed_features(make, module, noises, outputs)
    every = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    model = make(module, {first_names[id(every[n])]: e for n, e in noises.items()}, outputs, False)
    return used_once(model) if is_over_last_layer(posterior) else model


def _checked_noises(
    model: nn.Module, function: PureFunction, weight_std: WeightStd, input_std: InputStd
) -> dict[str, Noise]:
    """By the names of their tensors in `function`, which is made of `model`."""
    given = [(label, f"model.{n}", std) for label, n, std in _weight_noises(model, weight_std)]
    for label, name, std in function.inputs.stds(input_std):
        if isinstance(std, Noise):
            raise TypeError(f"{label} is a {type(std).__name__}, which is only for weight_std")
        given.append((label, name, std))
    noises = {
        name: _checked_noise(label, noise, name.removeprefix("model."), function.tensors[name])
        for label, name, noise in given
    }
    _check_values([(label, noises[name]) for label, name, _ in given])
    return noises


def _checked_noise(label: str, noise: Std | Noise, owner: str, mean: Tensor) -> Noise:
    if not mean.is_floating_point():
        raise TypeError(
            f"{label} is given, but {owner} has dtype {mean.dtype}, so cannot have Gaussian noise"
        )
    if mean.layout != torch.strided:
        raise TypeError(
            f"{label} is given, but {owner} is sparse, and noise would fill it: pass it dense"
        )
    return (noise if isinstance(noise, Noise) else Independent(noise)).checked(label, owner, mean)


def _check_values(noises: list[tuple[str, Noise]]) -> None:
    """With one read from the device for all of them."""
    tensors = [
        (label if noise.is_independent else f"{label}.{field}", field == "std", tensor.detach())
        for label, noise in noises
        for field, tensor in noise.tensors.items()
        if tensor.numel() and tensor.is_floating_point()
    ]
    if not tensors:
        return
    device = tensors[0][2].device
    ends = torch.stack([torch.stack(tensor.aminmax()).to(device) for *_, tensor in tensors])
    for (label, is_std, _), (least, most) in zip(tensors, ends.tolist(), strict=True):
        if not -math.inf < least <= most < math.inf or (is_std and least < 0):
            raise ValueError(f"{label} has an entry that is {'negative, ' * is_std}infinite or NaN")
    sizes = {noise.common_size: label for label, noise in noises if noise.common_size}
    if len(sizes) > 1:
        found = " and ".join(f"{label} has {size}" for size, label in sizes.items())
        raise ValueError(
            f"every Factor of a call has the same z, so needs as many columns, but {found}: "
            "add columns of zeros"
        )


def _weight_noises(model: nn.Module, weight_std: WeightStd) -> list[tuple[str, str, Std | Noise]]:
    """For each deviation: its name in an error, the name of its parameter, and its value."""
    parameters = dict(model.named_parameters())
    if weight_std is None:
        return []
    if not isinstance(weight_std, Mapping):
        if isinstance(weight_std, Noise):
            raise TypeError(
                f"weight_std is a {type(weight_std).__name__}, which is for one parameter: pass a "
                "dictionary with the names of model.named_parameters()"
            )
        if isinstance(weight_std, Tensor) and weight_std.dim() > 0:
            raise ValueError(
                f"weight_std has shape {tuple(weight_std.shape)}, but must be one number, or a "
                "dictionary with the names of model.named_parameters()"
            )
        if not parameters:
            raise ValueError("weight_std is given, but the model has no parameters")
        return [("weight_std", name, weight_std) for name in parameters]
    if unknown := [name for name in weight_std if name not in parameters]:
        name = unknown[0]
        tied = dict(model.named_parameters(remove_duplicate=False)).get(name)
        first = [f" It is tied to {own!r}." for own, p in parameters.items() if p is tied]
        raise ValueError(
            f"weight_std names {name!r}, which is not in model.named_parameters()."
            + (first[0] if first else checks.nearest(name, parameters))
        )
    return [(f"weight_std[{name!r}]", name, std) for name, std in weight_std.items()]
