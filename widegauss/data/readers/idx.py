"""Folders of IDX files, the format of MNIST, EMNIST and QMNIST."""

import gzip
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from widegauss.data.readers.stored import StoredArray

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?P<prefix>.*[-_.])?(?P<split>train|t10k|test)-(?P<content>images|labels)"
    r"[-.]idx\d-(ubyte|int)(\.gz)?",
    re.IGNORECASE,
)
Files = dict[tuple[str, str], Path]  # by split and content


def open_idx(path: Path) -> StoredArray:
    """A plain or gzipped IDX file. It takes the room that it fills, whatever its header claims."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if gzipped else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not magic[3]:
                raise ValueError(f"{path} is not an IDX file")
            sizes = file.read(4 * magic[3])
            if len(sizes) < 4 * magic[3]:
                raise ValueError(f"{path} is cut off inside its header")
            shape = struct.unpack(f">{magic[3]}I", sizes)
            return StoredArray.copy_of(file, str(path), np.dtype(_DTYPES[magic[2]]), shape)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None


def _sets_in(folder: Path) -> dict[str, Files]:
    """The files of each data set in `folder`, by the prefix of their names."""
    sets: dict[str, Files] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        name = _NAME.fullmatch(path.name)
        if name is None or path.name.startswith("."):
            continue
        split = "train" if name["split"].lower() == "train" else "test"
        # Some archives unpack each file into a folder of its own name.
        for file in [path] if path.is_file() else sorted(path.glob("*idx*")):
            sets.setdefault(name["prefix"] or "", {}).setdefault(
                (split, name["content"].lower()), file
            )
    return sets


def _find(path: Path, subfolder: str | None) -> Files:
    if path.is_file():
        name = _NAME.fullmatch(path.name)
        assert name is not None
        return _sets_in(path.parent)[name["prefix"] or ""]
    below = [path / subfolder / "raw"] if subfolder else sorted(path.glob("*/raw"))
    for places in ([path], [path / "raw", *below]):
        found = {
            (place, prefix): files
            for place in places
            for prefix, files in _sets_in(place).items()
            if ("train", "images") in files or ("test", "images") in files
        }
        if (path, "") in found:
            return found[path, ""]
        if len(found) == 1:
            return next(iter(found.values()))
        if found:
            choices = ", ".join(str(next(iter(files.values()))) for files in found.values())
            raise ValueError(f"{path} holds several data sets: name one of {choices}")
    raise FileNotFoundError(f"{path} has no train-images-idx3-ubyte, plain or gzipped")


def is_idx(path: Path) -> bool:
    return path.is_dir() or _NAME.fullmatch(path.name) is not None


def open_folder(
    path: Path, subfolder: str | None
) -> dict[str, tuple[StoredArray, StoredArray | None]]:
    """The images and any labels of each split that is there.

    `path` is a folder, or one file of the data set. `subfolder` is the data set's name in
    torchvision's layout.
    """
    files, parts = _find(path, subfolder), {}
    for split in ("train", "test"):
        images, labels = files.get((split, "images")), files.get((split, "labels"))
        if images is None and labels is not None:
            raise FileNotFoundError(f"{labels.parent} lacks the {split}-images file")
        if images is not None:
            parts[split] = open_idx(images), None if labels is None else _open_labels(labels)
    return parts


def _open_labels(path: Path) -> StoredArray:
    labels = open_idx(path)
    if labels.shape[1:] == (8,) and "idx2-int" in path.name:  # QMNIST: the class, then its origin
        return StoredArray.of(rows[:, 0] for rows in labels.chunks())
    return labels
