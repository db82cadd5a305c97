"""NumPy's .npz files, with our names for the arrays or those of Keras and MedMNIST."""

import zipfile
import zlib
from pathlib import Path

from numpy.lib import format as npy

from widegauss.data.readers.stored import StoredArray

# The names of each split's inputs and labels, in any letter case. The first that is there counts.
_NAMES = {
    "train": [
        ("x", "y"),
        ("x_train", "y_train"),
        ("train_x", "train_y"),
        ("train_images", "train_labels"),
        ("train_data", "train_labels"),
        ("images", "labels"),
        ("features", "labels"),
        ("data", "labels"),
        ("data", "target"),
    ],
    "test": [
        ("x_test", "y_test"),
        ("test_x", "test_y"),
        ("test_images", "test_labels"),
        ("test_data", "test_labels"),
    ],
}


def _open_array(archive: zipfile.ZipFile, member: str) -> StoredArray:
    with archive.open(member) as file:
        short_header = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if short_header else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError(f"{member} holds Python objects, which would need allow_pickle")
        if not shape:
            raise ValueError(f"{member} holds one value, and no rows")
        return StoredArray.copy_of(file, member, dtype, shape, "F" if by_column else "C")


def open_npz(path: Path) -> dict[str, tuple[StoredArray, StoredArray | None]]:
    """The inputs and any labels of each split that is there."""
    parts = {}
    try:
        with zipfile.ZipFile(path) as archive:
            names = [member.removesuffix(".npy") for member in archive.namelist()]
            members = dict(zip(map(str.lower, names), archive.namelist(), strict=True))
            members |= dict(zip(names, archive.namelist(), strict=True))
            for split, pairs in _NAMES.items():
                present = [(x, y) for x, y in pairs if x in members]
                labelled = [(x, y) for x, y in present if y in members]
                if present:
                    x, y = (labelled or present)[0]
                    labels = _open_array(archive, members[y]) if labelled else None
                    parts[split] = _open_array(archive, members[x]), labels
            if not parts:
                raise ValueError(f"it has no array 'x', only {', '.join(names) or 'nothing'}")
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is cut off, or is not an .npz file with arrays x and y: {error}"
        ) from None
    return parts
