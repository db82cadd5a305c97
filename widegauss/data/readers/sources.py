"""Where a recipe's arrays come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from widegauss._utils import checks
from widegauss._utils.writing import StrPath
from widegauss.data.readers.idx import is_idx, open_folder
from widegauss.data.readers.npz import open_npz
from widegauss.data.readers.stored import StoredArray
from widegauss.data.tensors import Batch, as_tensor, checked
from widegauss.native.cache import cache_folder

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
DATA_SETS = ("digits", *_TORCHVISION, "custom")
Split = tuple[StoredArray, StoredArray | None]  # inputs, and labels if there are any


def is_positive(y: Tensor, positive: Sequence[int]) -> Tensor:
    """Class 1 for the `positive` labels, and class 0 for the rest."""
    return (y[:, None] == y.new_tensor(positive)).any(1).long()


@dataclass(frozen=True)
class Data:
    train: Batch
    test: Batch | None

    def binary(self, positive: list[int]) -> "Data":
        """Class 1 for the `positive` labels, and class 0 for the rest."""
        present = self.train[1].unique().tolist()
        if absent := [label for label in positive if label not in present]:
            raise ValueError(
                f"data.positive names the label {absent[0]}, which the data lacks: its labels "
                f"are {', '.join(map(str, present[:30]))}{', ...' * (len(present) > 30)}"
            )

        def relabel(x: Tensor, y: Tensor) -> Batch:
            return x, is_positive(y, positive)

        return Data(relabel(*self.train), None if self.test is None else relabel(*self.test))


def as_batch(x: np.ndarray, y: np.ndarray) -> Batch:
    """Labels may come as a column, of shape (rows, 1)."""
    labels = y[:, 0] if y.shape[1:] == (1,) else y
    return checked(as_tensor("x", x), as_tensor("y", labels), None)


def _digits() -> dict[str, Split]:
    """Every sixth image is kept for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    test = np.arange(len(digits.target)) % 6 == 5
    return {
        split: (StoredArray.of([digits.images[rows]]), StoredArray.of([digits.target[rows]]))
        for split, rows in (("train", ~test), ("test", test))
    }


def _download(name: str) -> Path:
    root = cache_folder() / "data"
    try:
        from torchvision import datasets

        getattr(datasets, _TORCHVISION[name])(root, download=True)
    except (ImportError, OSError, RuntimeError) as error:
        raise OSError(
            f"{name} could not be downloaded ({' '.join(str(error).split())[:200]}). Pass --data "
            "with a folder of its IDX files, or with an .npz file that has arrays x and y."
        ) from None
    return root


def holds_arrays(path: StrPath) -> bool:
    """Whether `path` names IDX files or an .npz, and so is not a table."""
    return is_idx(Path(path)) or Path(path).suffix.lower() == ".npz"


def open_splits(name: str, path: StrPath | None) -> dict[str, Split]:
    """The "train" and "test" splits that there are, of which there is at least one."""
    if path is None:
        if name == "digits":
            return _digits()
        if name not in _TORCHVISION:
            raise ValueError("this recipe has no data of its own: pass --data")
        path = _download(name)
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"there is no data at {path}")
    if {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        raise ValueError(
            f"{path} is a table, but this recipe takes an .npz or IDX files: a table needs "
            "the recipe `table`"
        )
    splits = open_folder(path, _TORCHVISION.get(name)) if is_idx(path) else open_npz(path)
    for x, y in splits.values():
        if y is not None and len(y) != len(x):
            raise ValueError(f"in {path}, y has shape {y.shape}, but x has {len(x)} examples")
    return splits


def labels_of(splits: dict[str, Split], split: str, path: StrPath | None) -> StoredArray:
    labels = splits[split][1]
    if labels is None:
        raise FileNotFoundError(
            f"{path} lacks the {split}-labels: an IDX file of that name, or an array "
            f"{'y' if split == 'train' else 'y_test'!r}"
        )
    return labels


def training_splits(name: str, path: StrPath | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training inputs and labels, then the test ones if there are any."""
    splits = open_splits(name, path)
    if "train" not in splits:
        raise FileNotFoundError(
            f"{path} has test data only: it has no train-images-idx3-ubyte, and no array 'x'"
        )
    parts = [(x[:], labels_of(splits, split, path)[:]) for split, (x, _) in splits.items()]
    if parts[-1][0].shape[1:] != parts[0][0].shape[1:]:
        raise ValueError(
            f"the test examples have shape {parts[-1][0].shape[1:]}, but the others "
            f"{parts[0][0].shape[1:]}"
        )
    return parts


def load_data(name: str, path: StrPath | None = None) -> Data:
    """The data set `name`, from `path` (a folder of IDX files, or an .npz) or its own source."""
    checks.choice("the data set", name, DATA_SETS)
    train, *test = (as_batch(x, y) for x, y in training_splits(name, path))
    return Data(train, test[0] if test else None)
