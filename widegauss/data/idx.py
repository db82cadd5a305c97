"""Folders of IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """A plain or gzipped IDX file. Memory follows what it holds, not what its header claims."""
    content = path.read_bytes()
    if content[:2] == b"\x1f\x8b":
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is cut off or damaged: {error}") from None
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _DTYPES or not content[3]:
        raise ValueError(f"{path} is not an IDX file")
    dtype, start = np.dtype(_DTYPES[content[2]]), 4 + 4 * content[3]
    if len(content) < start:
        raise ValueError(f"{path} is cut off inside its header")
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    claimed, held = math.prod(shape) * dtype.itemsize, len(content) - start
    if claimed != held:
        problem = "is cut off" if held < claimed else "is too long"
        raise ValueError(
            f"{path} {problem}: its header claims {claimed:,} bytes of shape {shape}, but it "
            f"holds {held:,}"
        )
    return (
        np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
    )


def _find(folder: Path, split: str, content: str) -> Path | None:
    """Some archives unpack each file into a folder of its own name."""
    pattern = re.compile(rf"({split})-{content}[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
    for path in sorted(folder.iterdir()):
        if pattern.fullmatch(path.name) and (
            found := path if path.is_file() else _find(path, split, content)
        ):
            return found
    return None


def read_folder(folder: Path, subfolder: str | None = None) -> list[np.ndarray]:
    """The training images and labels, then the test ones if there are any.

    `subfolder` is the data set's name in torchvision's layout.
    """
    places = [
        folder,
        folder / "raw",
        *([folder / subfolder / "raw"] if subfolder else sorted(folder.glob("*/raw"))),
    ]
    places = [place for place in places if place.is_dir() and _find(place, "train", "images")]
    if not places:
        raise FileNotFoundError(f"{folder} has no train-images-idx3-ubyte, plain or gzipped")
    if len(places) > 1 and places[0] != folder:
        raise ValueError(
            f"{folder} holds several data sets: name one of {', '.join(map(str, places))}"
        )
    arrays = []
    for split in ("train", "t10k|test"):
        paths = {content: _find(places[0], split, content) for content in ("images", "labels")}
        if any(paths.values()):
            for content, path in paths.items():
                if path is None:
                    raise FileNotFoundError(
                        f"{places[0]} lacks the {split.split('|')[0]}-{content} file"
                    )
                arrays.append(read_idx(path))
    return arrays
