"""The commands lose no file, publish no path, and ship no bound that they doubt in silence."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from commandline import widegauss
from dependent_tables import measured, visits

from widegauss.cli.runs import stages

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
