"""How format 1 described and hashed a network. Its certificates hold those hashes.

So this names each field itself, and asks a network for nothing that may grow. Never change what
it gives; tests/fixtures pins it.
"""

import copy
from typing import Any

from torch import Tensor, nn

from widegauss._migrations.old_records import OldRecord
from widegauss._utils.hashing import hash_tensors, seal
from widegauss.nn.description import Description, describe_leaf
from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.scalers import Standardize

_GAUSSIAN_FIELDS = ("mean", "log_std_ratio", "prior_mean", "prior_std", "prior_seal")
_WIDE_SETTINGS = (
    "in_features", "width", "out_features", "bias", "learn_std", "prior_std", "prior_mean_scale",
    "seed",
)  # fmt: skip
_LAYER_KINDS = (
    "gaussian_linear", "gaussian_conv2d", "linear", "conv2d", "batch_norm1d", "batch_norm2d",
    "layer_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "flatten", "unflatten",
    "dropout", "identity", "relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh",
)  # fmt: skip


def can_hold(net: Any) -> bool:
    known_scaler = net.scaler is None or type(net.scaler) is Standardize
    return known_scaler and len(net.head.layers) <= 2 and net.head.activation.kind is not None


def _layer(layer: nn.Module | None) -> Description | None:
    if type(layer) is not nn.Sequential:
        leaf = describe_leaf(layer)
        return leaf if leaf is not None and leaf["kind"] in _LAYER_KINDS else None
    children = [_layer(child) for child in layer]
    names = [name for name, _ in layer.named_children()]
    shares_weights = len(list(layer.parameters())) < len(
        list(layer.named_parameters(remove_duplicate=False))
    )
    if None in children or shares_weights or names != [str(i) for i in range(len(children))]:
        return None
    return {"kind": "sequential", "layers": children}


def describe(net: Any) -> Description:
    activation = net.head.activation
    shared = {
        "activation": {"name": activation.name, "parameter": activation.parameter},
        "features": None if net.features is None else net.features.specs(),
    }
    if hasattr(net, "settings"):  # a WideNet
        settings = net.settings()
        return {"kind": "wide", **{name: settings[name] for name in _WIDE_SETTINGS}, **shared}
    return {
        "kind": "deep",
        "body": _layer(nn.Sequential() if net.body is None else net.body),
        "hidden": _layer(net.head.hidden),
        "output": _layer(net.head.output),
        **shared,
    }


def _tensors_of(prefix: str, module: nn.Module | None) -> dict[str, Tensor]:
    """The state of the user's own layers is as torch gives it."""
    if module is None:
        return {}
    modules = module.named_modules(prefix=prefix, remove_duplicate=False)
    ours = {name for name, child in modules if isinstance(child, Gaussian)}
    kept = {}
    for name, tensor in module.state_dict(prefix=f"{prefix}.").items():
        owner, _, field = name.rpartition(".")
        if owner not in ours or field in _GAUSSIAN_FIELDS:
            kept[name] = tensor
    return kept


def tensors(net: Any, record: Tensor) -> dict[str, Tensor]:
    found = {
        **_tensors_of("body", net.body),
        **_tensors_of("head.hidden", net.head.hidden),
        **_tensors_of("head.output", net.head.output),
        "fixed_seal": seal(net.prior.fixed_tensors()),
        "provenance._extra_state": record,
    }
    if isinstance(net.scaler, Standardize):
        found |= {"scaler.shift": net.scaler.shift, "scaler.scale": net.scaler.scale}
    return found


def hash_with(net: Any, record: OldRecord) -> str:
    return hash_tensors(tensors(net, record.as_format1()), describe(net))


def hash_with_digests(net: Any) -> str:
    """With today's record. `former_hashes` maps it to the hash that covered the rows' keys."""
    return hash_tensors(tensors(net, net.provenance.as_tensor()), describe(net))


def weights_hash(net: Any) -> str | None:
    """None for a network that this format cannot hold."""
    if not can_hold(net):
        return None
    if net.prior.saw_rows:
        return net.provenance.former_hashes.get(hash_with_digests(net))
    return hash_with(net, OldRecord(choices=net.provenance._choices))


def untie(net: Any) -> None:
    """Layers that shared a weight each had a Gaussian of their own in this format."""
    met: set[nn.Module] = set()
    for layer in list(net.modules()):
        for name, tensor in list(layer.named_children()):
            if isinstance(tensor, Gaussian) and tensor in met:
                setattr(layer, name, copy.deepcopy(tensor))
            met.add(tensor)
    net.provenance.gaussians = list(gaussians(net))
