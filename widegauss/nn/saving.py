"""Models as safetensors files, with their priors and what those saw."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import files
from widegauss._utils.files import StrPath
from widegauss.nn.formats import format1, format2
from widegauss.nn.network import Network, as_network, unwrapped
from widegauss.nn.probes import Probes
from widegauss.nn.single import SingleNet

FORMAT_VERSION = 3
MODEL_FILE = "model.safetensors"
# Format 3 adds a single network's probes, and keys to a table's schema. It holds weights as 2 does.
_FORMATS = {1: format1, 2: format2, 3: format2}


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _save_single(net: SingleNet, path: StrPath) -> None:
    header = {
        "kind": "single",
        "source": format2.describe(net.source),
        "input_shape": net.input_shape,
        "input_dtype": str(net.input_dtype).removeprefix("torch."),
        "certificate": json.loads(json.dumps(asdict(net.certified()))),
    }
    tensors = {
        **_prefixed("source/", format2.tensors(net.source)),
        **_prefixed("single/", format2.tensors(net)),
        **_prefixed("probes/", {} if net.probes is None else vars(net.probes)),
        "rows": net.provenance.get_extra_state(),
    }
    files.write_tensors(path, "model", FORMAT_VERSION, tensors, header)


def save(net: nn.Module, path: StrPath) -> None:
    """Writes `net` to the file `path`, atomically. For a sharded net, every process calls it."""
    if isinstance(net := unwrapped(net), SingleNet):
        return _save_single(net, path)
    network = as_network(net)
    try:
        if (whole := network.whole()) is not None:
            tensors, header = format2.tensors(whole), format2.describe(whole)
            files.write_tensors(path, "model", FORMAT_VERSION, tensors, header)
    finally:
        network.shards.gather(None)  # the others wait for the file


def _network(
    version: int, tensors: Mapping[str, Tensor], header: dict[str, Any], into: nn.Module | None
) -> Network:
    reader = _FORMATS[version]
    if into is None:
        with torch.device("meta"):  # a header that claims too much allocates nothing
            net: Network = reader.build(header)
    else:
        net = into.source if isinstance(into, SingleNet) else as_network(into)
        if version == 1:
            format1.untie(net)
        if json.loads(json.dumps(reader.describe(net))) != header:
            raise ValueError("`into` has other layers or settings")
    reader.fill(net, tensors, assign=into is None)
    return net


def _single(
    version: int, source: Network, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> SingleNet:
    net = SingleNet(source, header["input_shape"], getattr(torch, header["input_dtype"]))
    format2.fill(net, _under("single/", tensors), assign=False)
    net.provenance.set_extra_state(tensors["rows"])
    net.certificate = SingleNet.read_certificate(header["certificate"], version)
    if probes := _under("probes/", tensors):
        net.probes = Probes(**probes)
    return net


def load(path: StrPath, *, into: nn.Module | None = None) -> Any:
    """The model in the file or run folder `path`, on the CPU: a `Network` or a `SingleNet`.

    A file holds no code, so a body or an activation of your own needs `into`: a stochastic network
    made the same way, which is filled and returned. For a single network it is only the pattern,
    and is refused unless it gives the function that was certified.
    """
    path = Path(path, MODEL_FILE) if Path(path).is_dir() else path
    tensors, header, version = files.read_versioned(path, "model", FORMAT_VERSION)
    is_single = header.get("kind") == "single"
    description = header.get("source", {}) if is_single else header
    if into is None and description.get("kind") == "deep" and description.get("body") is None:
        raise ValueError(
            f"the body of the model in {path} is made by its author's code: build the network "
            "again with widegauss.stochastic, and pass it as into="
        )
    try:
        if not is_single:
            return _network(version, tensors, header, into)
        source = _network(version, _under("source/", tensors), description, into)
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
