"""Writing files whole or not at all, and reading this package's safetensors files."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from widegauss._utils.hashing import hash_tensors
from widegauss.version import __version__

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yields a file to write, which becomes `path` on success.

    After a crash or a full disk, `path` holds either all of it or what it held before.
    """
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    temporary.touch(exist_ok=False)
    try:
        yield temporary
        with temporary.open("ab") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: StrPath, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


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
