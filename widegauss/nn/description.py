"""Layers as plain data and named tensors, which files hold and certificates hash.

Recipes describe layers in the same way. A kind's name and settings never change.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.nn.body import has_hooks
from widegauss.nn.layers import GaussianConv2d, GaussianLayer, GaussianLinear
from widegauss.nn.seals.fixed import tensor_attributes

Description = dict[str, Any]
_ATTRIBUTE = "attribute/"  # before the name of a tensor that is no parameter or buffer
_NORM = "num_features eps momentum affine track_running_stats"
_POOL = "kernel_size stride padding ceil_mode"
# Each kind's class, and the attributes that are also its constructor's arguments.
PLAIN: dict[str, tuple[type[nn.Module], str]] = {
    "linear": (nn.Linear, "in_features out_features bias"),
    "conv2d": (
        nn.Conv2d,
        "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode",
    ),
    "batch_norm1d": (nn.BatchNorm1d, _NORM),
    "batch_norm2d": (nn.BatchNorm2d, _NORM),
    "layer_norm": (nn.LayerNorm, "normalized_shape eps elementwise_affine bias"),
    "max_pool2d": (nn.MaxPool2d, f"{_POOL} dilation"),
    "avg_pool2d": (nn.AvgPool2d, f"{_POOL} count_include_pad divisor_override"),
    "adaptive_avg_pool2d": (nn.AdaptiveAvgPool2d, "output_size"),
    "flatten": (nn.Flatten, "start_dim end_dim"),
    "unflatten": (nn.Unflatten, "dim unflattened_size"),
    "dropout": (nn.Dropout, "p"),
    "identity": (nn.Identity, ""),
    "relu": (nn.ReLU, ""),
    "leaky_relu": (nn.LeakyReLU, "negative_slope"),
    "gelu": (nn.GELU, "approximate"),
    "silu": (nn.SiLU, ""),
    "sigmoid": (nn.Sigmoid, ""),
    "tanh": (nn.Tanh, ""),
}
_GAUSSIAN = {"gaussian_linear": GaussianLinear, "gaussian_conv2d": GaussianConv2d}


def _gaussian(layer: GaussianLayer) -> Description:
    outputs, inputs, *kernel = layer.weight.mean.shape
    shared = {"bias": layer.bias is not None, "learn_std": layer.weight.log_std_ratio is not None}
    if not isinstance(layer, GaussianConv2d):
        return {"kind": "gaussian_linear", "in_features": inputs, "out_features": outputs, **shared}
    sizes = {
        "in_channels": inputs * layer.geometry["groups"],
        "out_channels": outputs,
        "kernel_size": kernel,
    }
    return {"kind": "gaussian_conv2d", **sizes, **layer.geometry, **shared}


def describe_leaf(layer: nn.Module | None) -> Description | None:
    """None for anything but a layer of a known kind."""
    if isinstance(layer, GaussianLayer) and type(layer) in _GAUSSIAN.values():
        return _gaussian(layer)
    for kind, (cls, names) in PLAIN.items():
        if type(layer) is cls:
            settings = {name: getattr(layer, name) for name in names.split()}
            if "bias" in settings:
                settings["bias"] = settings["bias"] is not None
            return {"kind": kind, **settings}
    return None


def describe_layer(layer: nn.Module | None) -> Description | None:
    """None for a layer that only the user's own code can make."""
    if layer is None or has_hooks(layer) or "forward" in vars(layer):
        return None
    if type(layer) is not nn.Sequential:
        return describe_leaf(layer)
    tensors = [id(tensor) for tensor in layer.state_dict(keep_vars=True).values()]
    numbered = list(layer._modules) == [str(i) for i in range(len(layer))]
    children = [describe_layer(child) for child in layer]
    if None in children or len(set(tensors)) < len(tensors) or not numbered:
        return None
    return {"kind": "sequential", "layers": children}


def _within_memory(kind: str, make: Callable[[], nn.Module]) -> nn.Module:
    if torch.get_default_device().type == "cpu":
        with torch.device("meta"):
            weights = sum(tensor.numel() for tensor in make().parameters())
        checks.fits_in_memory(f"a {kind} layer of {weights:,} weights", 24 * weights)
    return make()


def build_layer(description: Mapping[str, Any]) -> Any:
    settings = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in description.items()
    }
    kind = checks.choice(
        "a layer's kind", settings.pop("kind", None), [*PLAIN, *_GAUSSIAN, "sequential"]
    )
    if kind == "sequential":
        return nn.Sequential(*map(build_layer, settings["layers"]))
    if kind in _GAUSSIAN:
        return _GAUSSIAN[kind](**settings)
    cls, names = PLAIN[kind]
    for key in settings:
        checks.choice(f"a setting of {kind}", key, names.split())
    return _within_memory(kind, lambda: cls(**settings))


def tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its state dictionary, and the tensors that it holds as plain attributes."""
    attributes = {_ATTRIBUTE + name: t for name, t in tensor_attributes(module).items()}
    state = {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor)}
    return state | attributes


@torch.no_grad()
def fill(module: nn.Module, saved: Mapping[str, Tensor], *, assign: bool) -> None:
    """Loads what `tensors` gave."""
    state = dict(saved)
    for name, attribute in tensor_attributes(module).items():
        attribute.copy_(state.pop(_ATTRIBUTE + name).reshape(attribute.shape))
    module.load_state_dict(state, assign=assign)
