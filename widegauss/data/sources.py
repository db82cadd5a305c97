"""Where a recipe's examples come from."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.files import StrPath
from widegauss.data.examples import Batch, as_tensor, checked
from widegauss.data.idx import read_folder
from widegauss.native.cache import cache_folder

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
DATA_SETS = ("digits", *_TORCHVISION, "custom")


@dataclass(frozen=True)
class Data:
    train: Batch
    test: Batch | None

    def binary(self, positive: list[int]) -> "Data":
        """Class 1 for the `positive` labels, and class 0 for the rest."""

        def relabel(x: Tensor, y: Tensor) -> Batch:
            return x, (y[:, None] == y.new_tensor(positive)).any(1).long()

        return Data(relabel(*self.train), None if self.test is None else relabel(*self.test))


def _read_npz(path: Path) -> list[np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
        wanted = ["x", "y", *(["x_test", "y_test"] if {"x_test", "y_test"} & set(names) else [])]
        if missing := [name for name in wanted if name not in names]:
            raise ValueError(
                f"it has no array {missing[0]!r}, only {', '.join(names) or 'nothing'}"
            )
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[name] for name in wanted]
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is cut off, or is not an .npz file with arrays x and y: {error}"
        ) from None


def _digits() -> list[np.ndarray]:
    """Every sixth image is kept for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    test = np.arange(len(digits.target)) % 6 == 5
    return [array[rows] for rows in (~test, test) for array in (digits.images, digits.target)]


def _download(name: str) -> list[np.ndarray]:
    root = cache_folder() / "data"
    try:
        from torchvision import datasets

        getattr(datasets, _TORCHVISION[name])(root, download=True)
    except (ImportError, OSError, RuntimeError) as error:
        raise OSError(
            f"{name} could not be downloaded ({' '.join(str(error).split())[:200]}). Pass --data "
            "with a folder of its IDX files, or with an .npz file that has arrays x and y."
        ) from None
    return read_folder(root, _TORCHVISION[name])


def load_data(name: str, path: StrPath | None = None) -> Data:
    """The data set `name`, from `path` (a folder of IDX files, or an .npz) or its own source."""
    checks.choice("the data set", name, DATA_SETS)
    if path is None:
        if name == "custom":
            raise ValueError("this recipe has no data of its own: pass --data")
        arrays = _digits() if name == "digits" else _download(name)
    elif not Path(path).exists():
        raise FileNotFoundError(f"there is no data at {path}")
    else:
        arrays = (
            read_folder(Path(path), _TORCHVISION.get(name))
            if Path(path).is_dir()
            else _read_npz(Path(path))
        )
    parts = [
        checked(as_tensor("x", x), as_tensor("y", y), None)
        for x, y in zip(arrays[::2], arrays[1::2], strict=True)
    ]
    if parts[-1][0].shape[1:] != parts[0][0].shape[1:]:
        raise ValueError(
            f"the test examples have shape {tuple(parts[-1][0].shape[1:])}, but the others "
            f"{tuple(parts[0][0].shape[1:])}"
        )
    return Data(parts[0], parts[1] if len(parts) > 1 else None)
