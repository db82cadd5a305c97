"""What the release at commit bb11444 made, with release2_programs.py, still works."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest
import released_programs
from release2_programs import RELEASE, orders, plain_module

import widegauss as wg
from widegauss.cli import runs
from widegauss.data.examples import Examples
from widegauss.data.schema import Schema
from widegauss.nn.formats import format2

pytestmark = pytest.mark.filterwarnings("ignore:.*the column '(colour|day)'")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


def test_a_checkpoint_resumes(tmp_path):
    path = shutil.copy(RELEASE / "mid-run.checkpoint", tmp_path)
    history, _ = released_programs.interrupted_fit(path, stop=8)  # two epochs are left
    assert history == [pytest.approx(row, rel=1e-3) for row in EXPECTED["resumed"]]


@pytest.mark.parametrize("rule", ["single", "vote"])
def test_a_pickled_estimator_predicts_as_it_did_and_verifies(rule):
    model = pickle.loads((RELEASE / f"estimator-{rule}.pickle").read_bytes())
    shares = model.predict_proba(orders(30, seed=1)[0])
    assert shares.tolist() == [pytest.approx(row) for row in EXPECTED[rule]["shares"]]
    X, y = orders()
    examples = Examples.of_table(model.encode(X), y == "paid")
    assert model.certificate_.bound == EXPECTED[rule]["bound"] and str(model.certificate_)
    assert wg.verify(model.certificate_, model.net_, examples)
    with pytest.raises(wg.VerificationError, match="class names"):
        wg.verify(replace(model.certificate_, class_names=("paid", "late")), model.net_, examples)


def test_a_table_run_verifies_predicts_as_it_did_and_exports(tmp_path):
    assert runs.verify_run(RELEASE / "orders", data=RELEASE / "orders.tsv", progress=False)
    (tmp_path / "new.tsv").write_text(EXPECTED["new rows"])
    runs.predict_run(RELEASE / "orders", tmp_path / "new.tsv", out=tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == EXPECTED["predicted"]
    assert runs.export_run(RELEASE / "orders", tmp_path / "model.pt2")


def test_a_checkpoint_knows_a_tables_network_by_its_released_hash():
    net = wg.load(RELEASE / "orders")
    released = format2.weights_hash(net)
    grown = replace(Schema.from_spec(net.scaler.schema), decimal="comma", version=3)
    net.scaler.schema = grown.spec()
    assert released in format2.hashes_with_format2_schema(net)
    assert format2.weights_hash(net) != released and net.scaler.schema == grown.spec()


def test_the_certificate_of_a_plain_module_verifies_and_again_after_saving(tmp_path):
    cert = wg.Certificate.load(RELEASE / "plain-module.json")
    cert.save(tmp_path / "again")
    assert wg.Certificate.load(tmp_path / "again") == cert
    assert wg.verify(cert, plain_module(), *released_programs.sample())
