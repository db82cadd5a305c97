import gzip
import struct

import numpy as np
import pytest
import torch
import torchvision

from widegauss.data.readers.sources import load_data

IMAGES, LABELS = np.arange(60, dtype=np.uint8).reshape(5, 3, 4), np.arange(5, dtype=np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write(folder, split="train", mark="-", suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in ((f"images{mark}idx3", IMAGES), (f"labels{mark}idx1", LABELS)):
        content = gzip.compress(idx(array)) if suffix else idx(array)
        (folder / f"{split}-{name}-ubyte{suffix}").write_bytes(content)


@pytest.mark.parametrize("inside", [".", "MNIST/raw", "raw"])
@pytest.mark.parametrize("mark", ["-", "."])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_layouts(tmp_path, inside, mark, suffix):
    write(tmp_path / inside, "train", mark, suffix)
    assert load_data("custom", tmp_path).test is None
    write(tmp_path / inside, "t10k", mark, suffix)
    data = load_data("mnist", tmp_path)
    for x, y in (data.train, data.test):
        assert x.tolist() == IMAGES.tolist() and y.tolist() == LABELS.tolist()
    assert data.binary([1, 4]).test[1].tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx(IMAGES)[:-1], "cut off: its header claims 60 bytes"),
        (idx(IMAGES)[:6], "cut off inside its header"),
        (idx(IMAGES) + b"x", "too long"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**32 - 1, 2**32 - 1, 28), "header claims"),
        (gzip.compress(idx(IMAGES), mtime=0)[:-12], "cut off or damaged"),
        (b"<html>", "not an IDX file"),
        (idx(IMAGES[:4]), "x has 4 examples"),
    ],
)
def test_bad_idx(tmp_path, content, cause):
    write(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        load_data("mnist", tmp_path)


def test_missing_and_ambiguous_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no train-images"):
        load_data("mnist", tmp_path)
    write(tmp_path / "MNIST/raw")
    write(tmp_path / "FashionMNIST/raw")
    with pytest.raises(ValueError, match="several data sets"):
        load_data("custom", tmp_path)
    (tmp_path / "MNIST/raw/train-labels-idx1-ubyte").unlink()
    assert len(load_data("fashion-mnist", tmp_path).train[0]) == 5
    with pytest.raises(FileNotFoundError, match="lacks the train-labels"):
        load_data("mnist", tmp_path)


def test_npz(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=IMAGES, y=LABELS, x_test=IMAGES[:2], y_test=LABELS[:2])
    assert load_data("custom", path).test[0].tolist() == IMAGES[:2].tolist()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="cut off"):
        load_data("custom", path)
    for arrays, cause in (
        ({"pictures": IMAGES}, "no array 'x'"),
        ({"x": IMAGES * np.nan}, "NaN"),
        ({"x": IMAGES.astype(object)}, "allow_pickle"),
    ):
        np.savez(path, y=LABELS, **arrays)
        with pytest.raises(ValueError, match=cause):
            load_data("custom", path)


@pytest.mark.parametrize(
    "names",
    [
        "X y X_test y_test",
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
    ],
)
def test_npz_with_other_names_and_a_column_of_labels(tmp_path, names):
    arrays = np.asfortranarray(IMAGES), LABELS[:, None], IMAGES[3:], LABELS[3:, None]
    named = dict(zip(names.split(), arrays, strict=True))
    np.savez_compressed(tmp_path / "d.npz", val_images=IMAGES[:1], **named)
    data = load_data("custom", tmp_path / "d.npz")
    assert data.train[0].tolist() == IMAGES.tolist() and data.train[1].tolist() == [0, 1, 2, 3, 4]
    assert data.test[0].tolist() == IMAGES[3:].tolist() and data.test[1].tolist() == [3, 4]


def test_idx_files_with_a_prefix(tmp_path):
    write(tmp_path, "emnist-digits-train", suffix=".gz")
    write(tmp_path, "emnist-digits-test", suffix=".gz")
    assert load_data("custom", tmp_path).test[0].tolist() == IMAGES.tolist()

    (tmp_path / "qmnist-train-images-idx3-ubyte").write_bytes(idx(IMAGES))
    wide_labels = np.arange(40, dtype=">i4").tobytes()
    header = struct.pack(">HBB2I", 0, 0x0C, 2, 5, 8)
    (tmp_path / "qmnist-train-labels-idx2-int").write_bytes(header + wide_labels)
    with pytest.raises(ValueError, match=r"several data sets.*emnist-digits.*qmnist"):
        load_data("custom", tmp_path)
    data = load_data("custom", tmp_path / "qmnist-train-images-idx3-ubyte")
    assert data.train[1].tolist() == [0, 8, 16, 24, 32] and data.test is None


def test_a_positive_label_that_the_data_lacks(tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match="label 7, which the data lacks: its labels are 0, 1, 2"):
        load_data("custom", tmp_path).binary([1, 7])


def test_downloads_go_through_torchvision(tmp_path, monkeypatch):
    def fail(root, download):
        raise RuntimeError("no route")

    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torchvision.datasets, "MNIST", fail)
    with pytest.raises(OSError, match=r"no route.*--data"):
        load_data("mnist")
    monkeypatch.setattr(
        torchvision.datasets, "MNIST", lambda root, download: write(root / "MNIST/raw")
    )
    assert load_data("mnist").train[1].tolist() == LABELS.tolist()


def test_the_real_mnist(mnist_folder):
    data = load_data("mnist", mnist_folder)
    assert data.train[0].shape == (60_000, 28, 28) and len(data.test[1]) == 10_000
    assert data.train[1][:5].tolist() == [5, 0, 4, 1, 9]
    assert data.train[0].sum(dtype=torch.int64) / data.train[0].numel() / 255 == pytest.approx(
        0.1307, abs=1e-4
    )
