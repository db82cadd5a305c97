"""Models as safetensors files, with their priors and what those saw."""

import json
from pathlib import Path

import torch
from torch import nn

from widegauss._utils import files
from widegauss._utils.files import StrPath
from widegauss.nn import description
from widegauss.nn.network import Network, as_network

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"


def save(net: nn.Module, path: StrPath) -> None:
    """Writes `net` to the file `path`, atomically. For a sharded net, every process calls it."""
    network = as_network(net)
    try:
        if (whole := network.whole()) is not None:
            files.write_tensors(
                path, "model", FORMAT_VERSION, whole.state_dict(), description.describe(whole)
            )
    finally:
        network.shards.gather(None)  # the others wait for the file


def load(path: StrPath, *, into: nn.Module | None = None) -> Network:
    """The model in the file or run folder `path`, on the CPU.

    A file holds no code, so a body of your own classes needs `into`: a network made the same way,
    which is filled and returned.
    """
    path = Path(path, MODEL_FILE) if Path(path).is_dir() else path
    tensors, header = files.read_tensors(path, "model", FORMAT_VERSION)
    if into is None and header.get("kind") == "deep" and header.get("body") is None:
        raise ValueError(
            f"the body of the model in {path} is made by its author's code: build the network "
            "again with widegauss.stochastic, and pass it as into="
        )
    try:
        if into is not None:
            net = as_network(into)
            if json.loads(json.dumps(description.describe(net))) != header:
                raise ValueError("`into` has other layers or settings")
        else:
            with torch.device("meta"):  # a header that claims too much allocates nothing
                net = description.build(header)
        net.load_state_dict(tensors, assign=into is None)
    except (KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(
            f"the tensors in {path} do not fit the network described: {error}"
        ) from None
    return net
