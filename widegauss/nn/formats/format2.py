"""How formats 2 and 3 hold a network.

Beyond format 1 it holds several hidden layers, any scaler, a body's tensor attributes, the exact
keys of rows, the rows that the posterior was trained on, and each tensor's `prior_choices`.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils.hashing import hash_tensors
from widegauss.nn.fixed import tensor_attributes
from widegauss.nn.formats import format1
from widegauss.nn.formats.layers import Description, describe_layer
from widegauss.nn.network import Network
from widegauss.nn.scalers import Scaler, Standardize
from widegauss.nn.table import TableEncoder
from widegauss.nn.wide import WideNet

_ATTRIBUTE = "attribute/"
_FORMAT2_COLUMN = ("name", "categories", "constant")


def describe(net: Network) -> Description:
    shared = {
        "activation": net.head.activation.spec(),
        "features": None if net.features is None else net.features.specs(),
    }
    if net.scaler is not None and type(net.scaler) is not Standardize:  # which its tensors describe
        shared["scaler"] = {"kind": net.scaler.kind, "spec": net.scaler.spec()}
    if isinstance(net, WideNet):
        return {"kind": "wide", **net.settings(), **shared}
    if len(net.head.layers) > 2:
        raise TypeError("a head with several hidden layers must be saved in its WideNet")
    return {
        "kind": "deep",
        "body": describe_layer(nn.Sequential() if net.body is None else net.body),
        "hidden": describe_layer(net.head.hidden),
        "output": describe_layer(net.head.output),
        **shared,
    }


def tensors(module: nn.Module) -> dict[str, Tensor]:
    attributes = {_ATTRIBUTE + name: t for name, t in tensor_attributes(module).items()}
    state = {name: t for name, t in module.state_dict().items() if isinstance(t, Tensor)}
    return state | attributes


def weights_hash(net: Network) -> str:
    """SHA-256 of the posterior, the prior, what they saw, and the network's description."""
    return hash_tensors(tensors(net), describe(net))


def hashes_with_format2_schema(net: Network) -> list[str]:
    """What `weights_hash` may have been for a table's network, before its schema grew.

    Format 2 kept the decimal mark only if it was declared.
    """
    if not isinstance(net.scaler, TableEncoder):
        return []
    schema, description, found = net.scaler.schema, describe(net), []
    columns = [{key: each[key] for key in _FORMAT2_COLUMN} for each in schema["columns"]]
    for decimal in (None, schema["decimal"]):
        old = {"target": schema["target"], "classes": schema["classes"], "decimal": decimal}
        description["scaler"]["spec"]["schema"] = {**old, "columns": columns}
        found.append(hash_tensors(tensors(net), description))
    return found


def build(description: Mapping[str, Any]) -> Network:
    """A network of that shape, whose tensors are yet to be loaded."""
    net = format1.build(description)
    if "scaler" in description:
        net.scaler = Scaler.build(**description["scaler"])
    return net


@torch.no_grad()
def fill(module: nn.Module, saved: Mapping[str, Tensor], *, assign: bool) -> None:
    state = dict(saved)
    for name, attribute in tensor_attributes(module).items():
        attribute.copy_(state.pop(_ATTRIBUTE + name).reshape(attribute.shape))
    module.load_state_dict(state, assign=assign)
