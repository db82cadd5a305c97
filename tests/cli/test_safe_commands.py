"""The commands lose no file, publish no path, and ship no bound that they doubt in silence."""

import json
import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from commandline import widegauss
from dependent_tables import measured, visits

from widegauss.cli.runs import run as training
from widegauss.cli.runs import shipping, stages

RECIPE = """prior_bits = 0
data = { name = "table", target = "y" }
model = { width = 8 }
learned_prior = { epochs = 1 }
certify = { single = true }
"""
DECLARED = "the user's declaration (assume_independent), made against signs"


def train(folder, frame, *flags):
    (folder / "quick.toml").write_text(RECIPE)
    frame.to_csv(folder / "rows.csv", index=False)
    data = ("--data", folder / "rows.csv", "--out", folder / "run")
    return widegauss("train", folder / "quick.toml", *data, *flags)


def words(text):
    return " ".join(text.replace("&#39;", "'").split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("home_of_a_user"), np.random.default_rng(0)
    assert train(folder, measured(random, 200))[0] == 0
    measured(random, 60).to_csv(folder / "new.csv", index=False)
    return folder / "run"


@pytest.mark.parametrize("command", ["predict", "certify", "export"])
def test_only_overwrite_replaces_a_file_and_never_an_input(run, command, tmp_path):
    data = () if command == "export" else ("--data", run.parent / "new.csv")
    call = (command, run, *data, *(["--fresh"] if command == "certify" else []), "--out")
    (out := tmp_path / "mine.pt2").write_bytes(b"mine")
    assert "pass --overwrite" in widegauss(*call, out)[0] and out.read_bytes() == b"mine"
    assert "is a folder" in widegauss(*call, tmp_path, "--overwrite")[0]
    for needed in (run / "certificate.json", *data[1:]):
        assert "choose another" in widegauss(*call, needed, "--overwrite")[0]
    assert widegauss(*call, out, "--overwrite")[0] == 0 and out.read_bytes() != b"mine"


def meanwhile(module, name, action):
    """Patches a function that a command calls, so that `action` comes first."""
    function = getattr(module, name)
    return mock.patch.object(module, name, lambda *a, **k: (action(), function(*a, **k))[1])


@pytest.mark.parametrize("command", ["predict", "certify", "export"])
def test_a_file_that_appears_meanwhile_is_kept(run, command, tmp_path):
    data = () if command == "export" else ("--data", run.parent / "new.csv")
    out, fresh = tmp_path / "theirs.pt2", ["--fresh"] if command == "certify" else []
    with meanwhile(shipping, "load_single", lambda: out.write_text("theirs")):
        refusal = widegauss(command, run, *data, *fresh, "--out", out)[0]
    assert "meanwhile" in refusal and out.read_text() == "theirs"
    assert os.listdir(tmp_path) == [out.name]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_prediction_leaves_no_file(run, stop, tmp_path):
    def terminate():
        assert os.listdir(tmp_path) and callable(signal.getsignal(stop))
        signal.raise_signal(stop)

    earlier = signal.signal(stop, signal.SIG_DFL)
    try:
        with meanwhile(shipping, "_write_predictions", terminate):
            data = run.parent / "new.csv"
            status = widegauss("predict", run, "--data", data, "--out", tmp_path / "p.csv")[0]
        assert signal.getsignal(stop) == signal.SIG_DFL
    finally:
        signal.signal(stop, earlier)
    assert status == 128 + stop and os.listdir(tmp_path) == []


def mode(path):
    return path.stat().st_mode & 0o777


def test_a_private_folder_is_private_during_and_after_training(tmp_path):
    (tmp_path / "run").mkdir(0o750)
    modes = []
    with meanwhile(training, "run_pipeline", lambda: modes.append(mode(tmp_path / "run.partial"))):
        assert train(tmp_path, measured(np.random.default_rng(0), 100))[0] == 0
    assert [*modes, mode(tmp_path / "run")] == [0o700, 0o750]


def test_overwriting_a_run_keeps_its_permissions_and_all_of_the_users_files(run, tmp_path):
    own = shutil.copytree(run, tmp_path / "run")
    mine = ["lock", "tuned.checkpoint", "prior.checkpoint", ".notes.tmp"]
    for name in mine:
        (own / name).write_text(name)
    (own / "latest").symlink_to("gone")
    own.chmod(0o710), (own / "single.safetensors").chmod(0o600)
    assert train(tmp_path, measured(np.random.default_rng(1), 100), "--overwrite")[0] == 0
    assert [(own / name).read_text() for name in mine] == mine and (own / "latest").is_symlink()
    assert (mode(own), mode(own / "single.safetensors")) == (0o710, 0o600)
    assert (own / "certificate.json").read_text() != (run / "certificate.json").read_text()
    assert sorted(os.listdir(tmp_path)) == ["quick.toml", "rows.csv", "run"]


def test_a_folder_that_fills_during_training_is_left_alone(tmp_path):
    (theirs := tmp_path / "run" / "model.safetensors").parent.mkdir()
    with meanwhile(training, "run_pipeline", lambda: theirs.write_text("theirs")):
        assert "choose another" in train(tmp_path, measured(np.random.default_rng(0), 100))[0]
    assert theirs.read_text() == "theirs" and (tmp_path / "run.partial" / theirs.name).exists()


def test_no_file_of_a_run_holds_an_identifier_or_a_rare_cell(tmp_path):
    random = np.random.default_rng(0)
    customer, frame = random.integers(100, size=600), measured(random, 600)
    frame["email"] = [f"customer{number}@example.org" for number in customer]
    frame["shop"] = np.where(customer < 8, "Hidden Lane", "High Street")  # many rows, few groups
    frame["card"] = random.integers(10**14, 10**15, 100)[customer]
    assert train(tmp_path, frame.assign(customer=customer), "--group", "customer")[0] == 0
    content = b"".join(path.read_bytes() for path in (tmp_path / "run").iterdir())
    secrets = [
        b"example.org",
        b"Hidden Lane",
        *(c.tobytes() for c in frame["card"].to_numpy(float)),
    ]
    assert b"High Street" in content and not any(secret in content for secret in secrets)


def test_no_file_of_a_run_says_where_it_lies(run):
    assert [path.name for path in run.iterdir() if b"home_of_a" in path.read_bytes()] == []


def test_dependent_rows_are_refused_before_training(tmp_path):
    with mock.patch.object(stages, "learn_table_prior") as learn:
        refusal = train(tmp_path, visits(np.random.default_rng(0)))[0]
    assert not learn.called and not list(tmp_path.glob("run*"))
    assert all(part in refusal for part in ("'patient'", "--group", "--assume-independent"))


def test_the_declaration_stands_beside_the_bound_everywhere(tmp_path):
    status, printed = train(tmp_path, visits(np.random.default_rng(0)), "--assume-independent")
    run, texts = tmp_path / "run", [printed]
    texts.append(widegauss("verify", run, "--data", tmp_path / "rows.csv")[1])
    texts.append((run / "report.html").read_text().split('class="guarantee">')[1].split("</p>")[0])
    texts.append(widegauss("export", run, "--out", tmp_path / "m.pt2")[1])
    metadata = dict.fromkeys(["guarantee", "assume_independent", "cautions"], "")
    torch.export.load(tmp_path / "m.pt2", extra_files=metadata)
    assert status == 0 and json.loads(metadata["assume_independent"]) is True
    assert "'patient'" in json.loads(metadata["cautions"])[-1]

    visits(np.random.default_rng(1)).to_csv(tmp_path / "new.csv", index=False)
    certify = ("certify", run, "--data", tmp_path / "new.csv", "--fresh")
    assert "pass --assume-independent" in widegauss(*certify)[0]
    texts += [metadata["guarantee"], widegauss(*certify, "--assume-independent")[1]]
    assert [DECLARED in words(text) for text in texts] == [True] * 6
