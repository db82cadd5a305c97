"""Models as safetensors files, with their priors and what those saw."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._migrations import old_files, old_hashes
from widegauss._utils import files
from widegauss._utils.writing import StrPath
from widegauss.activations import Activation, ActivationLike
from widegauss.certificates.certificate import Certificate
from widegauss.features.feature_map import FeatureMap
from widegauss.nn import description
from widegauss.nn.deep import DeepNet
from widegauss.nn.description import build_layer
from widegauss.nn.heads import GaussianHead
from widegauss.nn.network import Network, as_network, unwrapped
from widegauss.nn.scalers import Scaler
from widegauss.nn.single import Probes, SingleNet
from widegauss.nn.wide import WideNet

FORMAT_VERSION = 5
MODEL_FILE = "model.safetensors"
_WIDE_SETTINGS = (
    "in_features", "width", "out_features", "bias", "learn_std", "prior_std", "prior_mean_scale",
    "seed",
)  # fmt: skip


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _contents(net: Network | SingleNet) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the header of its file."""
    if isinstance(net, Network):
        return description.tensors(net), net.describe()
    header = {
        "kind": "single",
        "source": net.source.describe(),
        "input_shape": net.input_shape,
        "input_dtype": str(net.input_dtype).removeprefix("torch."),
        "certificate": json.loads(json.dumps(asdict(net.certified()))),
    }
    tensors = {
        **_prefixed("source/", description.tensors(net.source)),
        **_prefixed("single/", description.tensors(net)),
        **_prefixed("probes/", {} if net.probes is None else vars(net.probes)),
        "rows": net.provenance.get_extra_state(),
    }
    return tensors, header


def save(net: nn.Module, path: StrPath) -> None:
    """Writes a model to a safetensors file, atomically.

    Args:
        net: a stochastic network, or a certified single one. Every process of a sharded one calls.
        path: the file.
    """
    if isinstance(net := unwrapped(net), SingleNet):
        return files.write_tensors(path, "model", FORMAT_VERSION, *_contents(net))
    network = as_network(net)
    try:
        if (whole := network.whole()) is not None:
            files.write_tensors(path, "model", FORMAT_VERSION, *_contents(whole))
    finally:
        network.shards.gather(None)  # the others wait for the file


def _built(described: Mapping[str, Any], activation: ActivationLike) -> Network:
    """A network of that shape, whose tensors are yet to be loaded."""
    specs = described["features"]
    features = None if specs is None else FeatureMap.from_specs(specs)
    net: Network
    if described["kind"] == "wide":
        settings = {name: described[name] for name in _WIDE_SETTINGS}
        net = WideNet(**settings, activation=activation, features=features)
    else:
        hidden = None if described["hidden"] is None else build_layer(described["hidden"])
        head = GaussianHead.of(hidden, activation, build_layer(described["output"]))
        net = DeepNet(build_layer(described["body"]), head, seen=None, features=features)
    if "scaler" in described:
        net.scaler = Scaler.build(**described["scaler"])
    return net


def _new_network(
    version: int,
    tensors: Mapping[str, Tensor],
    header: dict[str, Any],
    activation: ActivationLike | None = None,
) -> Network:
    if activation is None:
        activation = Activation.from_spec(header["activation"])
    with torch.device("meta"):  # a header that claims too much allocates nothing
        net = _built(header, activation)
    old_files.fill(net, tensors, version, assign=True)
    return net


def _network(
    version: int, tensors: Mapping[str, Tensor], header: dict[str, Any], into: nn.Module | None
) -> Network:
    if into is None:
        return _new_network(version, tensors, header)
    net = into.source if isinstance(into, SingleNet) else as_network(into)
    if json.loads(json.dumps(old_files.prepare_to_load(net, version))) != header:
        raise ValueError("`into` has other layers or settings")
    old_files.fill(net, tensors, version, assign=False)
    return net


def _single(
    version: int, source: Network, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> SingleNet:
    net = SingleNet(source, header["input_shape"], getattr(torch, header["input_dtype"]))
    description.fill(net, _under("single/", tensors), assign=False)
    net.provenance.set_extra_state(tensors["rows"])
    old_hashes.upgrade_single(net)
    net.certificate = Certificate.from_dict(header["certificate"], version)
    if probes := _under("probes/", tensors):
        net.probes = Probes(**probes)
    return net


def load(path: StrPath, *, into: nn.Module | None = None) -> Any:
    """Reads a model that `save` wrote, in any released format.

    Args:
        path: the file, or a run's folder.
        into: for a body or an activation of your own, since a file holds no code: a stochastic
            network made the same way, which is filled and returned. For a single network it is
            only the pattern, and is refused unless it gives the function that was certified.

    Returns:
        A `Network` or a `SingleNet`, on the CPU.
    """
    path = Path(path, MODEL_FILE) if Path(path).is_dir() else path
    tensors, header, version = files.read_tensors(path, "model", FORMAT_VERSION)
    is_single = header.get("kind") == "single"
    described = header.get("source", {}) if is_single else header
    if into is None and described.get("kind") == "deep" and described.get("body") is None:
        raise ValueError(
            f"the body of the model in {path} is made by its author's code: build the network "
            "again with widegauss.stochastic, and pass it as into="
        )
    try:
        if not is_single:
            return _network(version, tensors, header, into)
        source = _network(version, _under("source/", tensors), described, into)
        single = _single(version, source, tensors, header)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"the tensors in {path} do not fit the network described: {error}"
        ) from None
    if single.probes is None:  # an older file: from here on, at least, a change is noticed
        single.probes = Probes.of(single)
    elif into is not None:
        single.check_probes()
    return single


def to_state(net: Network | SingleNet) -> dict[str, Any]:
    """What `save` writes of a `WideNet` or its single network, for a pickle to hold.

    It names none of our classes. A user's own activation, which no file can hold, comes along.
    """
    tensors, header = _contents(net)
    source = net.source if isinstance(net, SingleNet) else net
    return {
        "format_version": FORMAT_VERSION,
        "header": json.dumps(header),
        "tensors": tensors,
        "activation": source.head.activation.function,
    }


def from_state(state: Mapping[str, Any]) -> Network | SingleNet:
    """The inverse of `to_state`."""
    files.check_version("the pickled network", version := state["format_version"], FORMAT_VERSION)
    tensors, header = state["tensors"], json.loads(state["header"])
    if header["kind"] != "single":
        return _new_network(version, tensors, header, state["activation"])
    source = _new_network(
        version, _under("source/", tensors), header["source"], state["activation"]
    )
    return _single(version, source, tensors, header)
