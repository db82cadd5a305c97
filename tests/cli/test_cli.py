import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import commandline
import numpy as np
import pytest
from tasks import blobs

import widegauss as wg
from widegauss import cli
from widegauss._utils import files
from widegauss.certificates import redrawing

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
RECIPE = """\
prior_bits = 2
[model]
width = 16
classes = 3
[fit]
epochs = 3
lr = 0.1
batch_size = 100
[certify]
passes = 20
"""
TRAIN = ("train", "small.toml", "--data", "data.npz")
RUN_FILES = {
    "model.safetensors",
    "certificate.json",
    "recipe.toml",
    "history.json",
    "history.png",
    "report.html",
}


@pytest.fixture
def widegauss(tmp_path, monkeypatch):
    """Runs a command beside a recipe and data."""
    monkeypatch.chdir(tmp_path)
    Path("small.toml").write_text(RECIPE)
    (x, y), (x_test, y_test) = blobs(), blobs(50, seed=1)
    np.savez("data.npz", x=x, y=y, x_test=x_test, y_test=y_test)
    return commandline.widegauss


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_train_then_verify(widegauss, device):
    status, output = widegauss(*TRAIN, "--device", device.type)
    assert status == 0 and "With confidence 96.5%" in output and "test error is 0." in output
    assert contents("runs/small").keys() == RUN_FILES and os.listdir("runs") == ["small"]
    record = json.loads(Path("runs/small/certificate.json").read_text())
    assert (record["prior_choices"], record["examples"], record["draws"]) == (4, 300, 6000)
    verify = ("verify", "runs/small", "--data", "data.npz")
    assert widegauss(*verify)[0] == 0

    honest = contents("runs/small")
    for name, content, cause in (
        ("certificate.json", json.dumps({**record, "bound": 0.1}).encode(), "bound was changed"),
        ("model.safetensors", honest["model.safetensors"][:-1] + b"\x07", "were changed"),
        ("recipe.toml", RECIPE.replace("16", "17").encode(), "prior or the recipe was changed"),
        ("recipe.toml", RECIPE.replace("bits = 2", "bits = 9").encode(), "prior_choices"),
    ):
        Path("runs/small", name).write_bytes(content)
        assert cause in widegauss(*verify)[0]
        Path("runs/small", name).write_bytes(honest[name])
    np.savez("data.npz", **dict(zip("xy", blobs(seed=2), strict=True)))
    assert "data was changed" in widegauss(*verify)[0]


def test_nothing_is_overwritten_unasked(widegauss):
    widegauss(*TRAIN)
    Path("runs/small/notes.txt").write_text("mine")
    redrawing.forget()  # as a second command would, so that its certificate is another
    first = contents("runs/small")
    assert "--overwrite" in widegauss(*TRAIN, "--out", "runs/small")[0]
    assert "not a run folder" in widegauss(*TRAIN, "--out", "runs", "--overwrite")[0]
    assert "runs/small-2" in widegauss(*TRAIN)[1]
    assert "no data at" in widegauss(*TRAIN[:3], "gone", "--out", "runs/small", "--overwrite")[0]
    assert contents("runs/small") == first
    assert widegauss(*TRAIN, "--out", "runs/small", "--overwrite")[0] == 0
    second = contents("runs/small")
    assert (
        second["certificate.json"] != first["certificate.json"] and second["notes.txt"] == b"mine"
    )
    assert sorted(os.listdir("runs")) == ["small", "small-2"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resuming_after_a_signal(widegauss, stop):
    Path("small.toml").write_text(RECIPE.replace("epochs = 3", "epochs = 60"))
    process = subprocess.Popen(
        [sys.executable, "-m", "widegauss", *TRAIN, "--out", "broken"],
        env={**os.environ, "PYTHONPATH": str(Path(cli.__file__).parents[2])},
        stderr=subprocess.PIPE,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not Path("broken.partial/posterior.checkpoint").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(stop)
    said = process.communicate()[1].decode()
    assert process.returncode != 0 and not Path("broken").exists()
    assert stop == signal.SIGKILL or "--resume" in said
    assert "--resume" in widegauss(*TRAIN, "--out", "broken")[0]
    assert (
        widegauss(*TRAIN, "--out", "broken", "--resume")[0]
        == widegauss(*TRAIN, "--out", "whole")[0]
        == 0
    )
    assert (
        weights_hash("broken") == weights_hash("whole") and contents("broken").keys() == RUN_FILES
    )


def weights_hash(run):
    return json.loads(Path(run, "certificate.json").read_text())["weights_hash"]


@pytest.mark.parametrize("writes", [2, 5, 8])  # in the prior, in the posterior, at the certificate
def test_resuming_a_learned_prior_after_a_full_disk(widegauss, monkeypatch, writes):
    Path("small.toml").write_text(
        RECIPE + "[learned_prior]\nepochs = 3\nstandardize = true\nbatch_size = 50\n"
    )
    room = iter(range(writes))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", fsync)
        assert "No space left" in widegauss(*TRAIN)[0]
    assert widegauss(*TRAIN, "--resume")[0] == widegauss(*TRAIN)[0] == 0
    assert weights_hash("runs/small") == weights_hash("runs/small-2")


def test_errors_are_one_line_and_leave_nothing(widegauss):
    assert "device 'abacus'" in widegauss(*TRAIN, "--device", "abacus")[0]
    assert "pass --data" in widegauss("train", "small.toml")[0]
    assert "not a run folder" in widegauss("verify", ".")[0]
    Path("small.toml").write_text(RECIPE.replace("16", "1000000000000"))
    assert "the limit is" in widegauss(*TRAIN)[0]
    Path("small.toml").write_text(RECIPE.replace("16", "4000000000"))
    assert "GiB" in widegauss(*TRAIN)[0]
    assert os.listdir("runs") == []


def test_doctor_and_build(widegauss, monkeypatch):
    status, output = widegauss("doctor")
    assert status == 0 and "backend: native" in output and "self-test" in output
    assert Path(widegauss("build")[1].split(" in ")[1].strip()).is_file()
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    assert widegauss("doctor")[0] == 1 and "reference" in widegauss("build")[0]


def test_a_single_network_of_arrays_predicts_and_is_certified_anew(widegauss):
    assert "--single too" in widegauss(*TRAIN, "--by-class")[0]
    assert "--target is for a table" in widegauss(*TRAIN, "--target", "y")[0]
    status, output = widegauss(*TRAIN, "--single", "--by-class")
    assert status == 0 and contents("runs/small").keys() == RUN_FILES | {"single.safetensors"}
    cert = wg.Certificate.load("runs/small/certificate.json")
    assert (cert.method, len(cert.class_bounds), cert.confidence) == ("draw", 3, 0.965)
    assert widegauss("verify", "runs/small", "--data", "data.npz")[0] == 0

    x, y = blobs(50, seed=1)  # the test split
    labels = wg.load("runs/small/single.safetensors")(x).argmax(1)
    expected = (0, "label\n" + "".join(f"{label}\n" for label in labels.tolist()))
    np.savez("unlabelled.npz", x=x)
    for data in ("data.npz", "unlabelled.npz"):
        assert widegauss("predict", "runs/small", "--data", data) == expected
    assert f"single network's test error is {(labels != y).float().mean():.4f}" in output
    certify = ("certify", "runs/small", "--data", "data.npz", "--out", "new.json")
    assert "--fresh" in widegauss(*certify)[0] and widegauss(*certify, "--fresh")[0] == 0
    anew = wg.Certificate.load("new.json")
    assert (anew.examples, anew.errors) == (50, (labels != y).sum())

    assert (
        "lacks the train-labels"
        in widegauss("certify", "runs/small", "--data", "unlabelled.npz")[0]
    )
    np.savez("old.npz", **dict(zip("xy", blobs(), strict=True)))
    assert widegauss("certify", "runs/small", "--data", "old.npz", "--fresh")[0] != 0
    np.savez("narrow.npz", x=x[:, :2])
    assert "have shape (2,)" in widegauss("predict", "runs/small", "--data", "narrow.npz")[0]


def test_mean_weights_never_ship(widegauss):
    widegauss(*TRAIN, "--single")
    assert widegauss(*TRAIN, "--out", "runs/small", "--overwrite")[0] == 0
    assert contents("runs/small").keys() == RUN_FILES
    for command, *options in (
        ("predict", "--data", "data.npz"),
        ("certify", "--data", "data.npz"),
        ("export", "--out", "m.pt2"),
    ):
        assert "--single" in widegauss(command, "runs/small", *options)[0]
