"""Networks as plain data, for saved models and recipes. Nothing is pickled."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import nn

from widegauss._utils import checks
from widegauss._utils.hashing import hash_tensors
from widegauss.activations import Activation
from widegauss.features import FeatureMap
from widegauss.nn.deep import DeepNet
from widegauss.nn.head import GaussianHead
from widegauss.nn.layers import GaussianConv2d, GaussianLayer, GaussianLinear
from widegauss.nn.network import Network
from widegauss.nn.wide import WideNet

_NORM = "num_features eps momentum affine track_running_stats"
_POOL = "kernel_size stride padding ceil_mode"
# Each kind's class, and the attributes that are also its constructor's arguments.
_PLAIN: dict[str, tuple[type[nn.Module], str]] = {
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


def _describe_layer(layer: nn.Module | None) -> dict[str, Any] | None:
    """None for a layer that only the user's own code can make."""
    if isinstance(layer, GaussianLayer) and type(layer) in _GAUSSIAN.values():
        outputs, inputs, *kernel = layer.weight.mean.shape
        shared = {
            "bias": layer.bias is not None,
            "learn_std": layer.weight.log_std_ratio is not None,
        }
        if not isinstance(layer, GaussianConv2d):
            return {
                "kind": "gaussian_linear",
                "in_features": inputs,
                "out_features": outputs,
                **shared,
            }
        sizes = {
            "in_channels": inputs * layer.geometry["groups"],
            "out_channels": outputs,
            "kernel_size": kernel,
        }
        return {"kind": "gaussian_conv2d", **sizes, **layer.geometry, **shared}
    if type(layer) is nn.Sequential:
        layers = [_describe_layer(child) for child in layer]
        names = [name for name, _ in layer.named_children()]
        repeated = len(list(layer.parameters())) != len(
            list(layer.named_parameters(remove_duplicate=False))
        )
        if None in layers or repeated or names != [str(i) for i in range(len(layers))]:
            return None
        return {"kind": "sequential", "layers": layers}
    for kind, (cls, names_) in _PLAIN.items():
        if type(layer) is cls:
            values = {name: getattr(layer, name) for name in names_.split()}
            return {
                "kind": kind,
                **values,
                **({"bias": values["bias"] is not None} if "bias" in values else {}),
            }
    return None


def build_layer(description: Mapping[str, Any]) -> Any:
    settings = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in description.items()
    }
    kind = checks.choice(
        "a layer's kind", settings.pop("kind", None), [*_PLAIN, *_GAUSSIAN, "sequential"]
    )
    if kind == "sequential":
        return nn.Sequential(*map(build_layer, settings["layers"]))
    if kind in _GAUSSIAN:
        return _GAUSSIAN[kind](**settings)
    cls, names = _PLAIN[kind]
    for key in settings:
        checks.choice(f"a setting of {kind}", key, names.split())
    return cls(**settings)


def describe(net: Network) -> dict[str, Any]:
    shared = {
        "activation": asdict(net.head.activation),
        "features": None if net.features is None else net.features.specs(),
    }
    if isinstance(net, WideNet):
        return {"kind": "wide", **net.settings(), **shared}
    layers = {
        "body": nn.Sequential() if net.body is None else net.body,
        "hidden": net.head.hidden,
        "output": net.head.output,
    }
    return {
        "kind": "deep",
        **{name: _describe_layer(layer) for name, layer in layers.items()},
        **shared,
    }


def build(description: Mapping[str, Any]) -> Network:
    """A network of that shape, whose tensors are yet to be loaded."""
    settings = dict(description)
    activation, specs = Activation(**settings.pop("activation")), settings.pop("features")
    features = None if specs is None else FeatureMap.from_specs(specs)
    if settings.pop("kind") == "wide":
        return WideNet(**settings, activation=activation, features=features)
    hidden = None if settings["hidden"] is None else build_layer(settings["hidden"])
    head = GaussianHead.of(hidden, activation, build_layer(settings["output"]))
    return DeepNet(build_layer(settings["body"]), head, seen=None, features=features)


def weights_hash(net: Network) -> str:
    """SHA-256 of the posterior, the prior, what it saw, and the network's description."""
    return hash_tensors(net.state_dict(), describe(net))
