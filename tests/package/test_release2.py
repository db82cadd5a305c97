"""What the release at commit bb11444 made, with release2_programs.py, still works."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import released_programs
import torch
from commandline import succeeds
from release2_programs import RELEASE, certificates, orders, plain_module, sums_and_gradients

import widegauss as wg

pytestmark = pytest.mark.filterwarnings("ignore:.*the column '(colour|day)'")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
RESULTS = json.loads((RELEASE / "results.json").read_text())


def test_a_checkpoint_resumes(tmp_path):
    path = shutil.copy(RELEASE / "mid-run.checkpoint", tmp_path)
    history, _ = released_programs.interrupted_fit(path, stop=8)  # two epochs are left
    assert history == [pytest.approx(row, rel=1e-3) for row in EXPECTED["resumed"]]


@pytest.mark.parametrize("rule", ["single", "vote"])
@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_estimator_predicts_as_it_did_and_verifies(rule, again):
    model = pickle.loads((RELEASE / f"estimator-{rule}.pickle").read_bytes())
    if again:
        model = pickle.loads(pickle.dumps(model))
    shares = model.predict_proba(orders(30, seed=1)[0])
    assert shares.tolist() == [pytest.approx(row) for row in EXPECTED[rule]["shares"]]
    X, y = orders()
    examples = model.encode(X), (y == "paid").astype(int)
    assert model.certificate_.bound == EXPECTED[rule]["bound"] and str(model.certificate_)
    assert wg.verify(model.certificate_, model.net_, *examples)
    with pytest.raises(wg.VerificationError, match="class names"):
        wg.verify(replace(model.certificate_, class_names=("paid", "late")), model.net_, *examples)


def test_a_table_run_verifies_predicts_as_it_did_and_exports(tmp_path):
    succeeds("verify", RELEASE / "orders", "--data", RELEASE / "orders.tsv")
    (tmp_path / "new.tsv").write_text(EXPECTED["new rows"])
    succeeds(
        "predict", RELEASE / "orders", "--data", tmp_path / "new.tsv", "--out", tmp_path / "p.csv"
    )
    assert (tmp_path / "p.csv").read_text() == EXPECTED["predicted"]
    succeeds("export", RELEASE / "orders", "--out", tmp_path / "model.pt2")
    assert (tmp_path / "model.pt2").is_file()


def test_the_certificate_of_a_plain_module_verifies_and_again_after_saving(tmp_path):
    cert = wg.Certificate.load(RELEASE / "plain-module.json")
    cert.save(tmp_path / "again")
    assert wg.Certificate.load(tmp_path / "again") == cert
    assert wg.verify(cert, plain_module(), *released_programs.sample())


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_exported_program_gives_its_values_and_gradients(backend, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", backend)
    program = torch.export.load(RELEASE / "ops.pt2").module()
    assert sums_and_gradients(program) == pytest.approx(RESULTS["ops"], rel=1e-9)


@pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
def test_certificates_come_out_the_same():
    for name, cert in certificates().items():
        expected = dict(RESULTS["certificates"][name])
        if name == "module":  # the release stated the user's word as a fact
            expected["evidence"] = "declared"
        for key, value in expected.items():
            is_number = isinstance(value, float | list)
            assert getattr(cert, key) == (pytest.approx(value) if is_number else value), (name, key)
