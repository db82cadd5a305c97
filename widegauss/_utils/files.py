"""This package's safetensors files, with their format's version and a checksum."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from widegauss._utils.hashing import hash_tensors
from widegauss._utils.writing import StrPath, write_atomically
from widegauss.version import __version__


def check_version(path: StrPath, found: object, known: int) -> None:
    if type(found) is not int or found < 1:
        raise ValueError(
            f"{path} has format version {found!r}, but it must be a whole number from 1"
        )
    if found > known:
        raise ValueError(
            f"{path} has format version {found!r}, but widegauss {__version__} reads "
            f"versions up to {known}: a later release may read it"
        )


def write_tensors(
    path: StrPath, kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    dense = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, t in tensors.items()
    }
    metadata = {
        "format": f"widegauss.{kind}",
        "format_version": str(version),
        "header": json.dumps(header),
        "sha256": hash_tensors(dense, header),
    }
    write_atomically(path, safetensors.torch.save(dense, metadata))


def read_tensors(
    path: StrPath, kind: str, version: int
) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """The tensors, the header, and the file's format version, which is at most `version`."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {kind} file {path}")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"widegauss.{kind}":
                raise ValueError(f"{path} is a safetensors file, but not a widegauss {kind}")
            found = json.loads(metadata["format_version"])
            check_version(path, found, version)
            header = json.loads(metadata["header"])
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is cut off, or is not a widegauss {kind}: {error}") from None
    if hash_tensors(tensors, header) != metadata.get("sha256"):
        raise ValueError(f"the weights or settings in {path} were changed: its checksum is wrong")
    return tensors, header, found
