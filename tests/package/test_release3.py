"""What the release at commit a2c34bf stored opens and verifies, and is saved without its rows."""

import json
import pickle
import shutil

import pytest
import torch
from commandline import succeeds, widegauss
from release2_programs import certificates, orders, sums_and_gradients
from release3_programs import RELEASE, interrupted, untrained
from released_programs import sample
from row_hashes import stored_forms

import widegauss as wg
from widegauss._utils import files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
RESULTS = json.loads((RELEASE / "results.json").read_text())
CERTIFICATE = wg.Certificate.load(RELEASE / "model.json")
X, Y = sample()


def sketches(path, name):
    """The bytes of each sketch in a released model file."""
    record = files.read_tensors(path, "model", 3)[0][name]
    found = record[6 + 3 * record[2:5].sum() :][: 16 * record[5]].reshape(-1, 16)
    assert len(found) > 30
    return [row.numpy().tobytes() for row in found]


def from_state(file):
    net = untrained()
    net.load_state_dict(torch.load(file))
    return net


@pytest.mark.parametrize(
    "load",
    [
        lambda: wg.load(RELEASE / "model.safetensors"),
        lambda: from_state(RELEASE / "model.state"),
        lambda: torch.load(RELEASE / "model.pickle", weights_only=False),
    ],
    ids=["file", "state", "pickle"],
)
def test_a_model_verifies_and_loses_its_sketches_in_every_stored_form(load, tmp_path):
    rows = sketches(RELEASE / "model.safetensors", "provenance._extra_state")
    net = load()
    assert wg.verify(CERTIFICATE, net, X, Y)
    for content, again in stored_forms(net, tmp_path, untrained):
        assert not any(row in content for row in rows) and wg.verify(CERTIFICATE, again, X, Y)


@pytest.mark.parametrize("method", ["draw", "held_out"])
def test_so_does_a_single_network(method, tmp_path):
    path = RELEASE / f"{method}.safetensors"
    rows = sketches(path, "rows") + sketches(path, "source/provenance._extra_state")
    net = wg.load(path)
    for content, again in stored_forms(net, tmp_path, untrained):
        assert not any(row in content for row in rows)
        assert again.certified() == net.certificate and wg.verify(net.certificate, again, X, Y)


def test_the_former_hash_is_not_that_of_changed_weights():
    net = wg.load(RELEASE / "model.safetensors")
    net.head.output.weight.mean.data[0, 0] += 1e-3
    with pytest.raises(wg.VerificationError, match="weights were changed"):
        wg.verify(CERTIFICATE, net, X, Y)


@pytest.mark.parametrize("rule", ["single", "vote"])
def test_a_pickled_estimator_predicts_and_verifies_and_again_without_sketches(rule):
    content = (RELEASE / f"estimator-{rule}.pickle").read_bytes()
    again = pickle.dumps(pickle.loads(content))
    assert b"sketches" in content and b"sketches" not in again
    for model in map(pickle.loads, (content, again)):
        shares = model.predict_proba(orders(10, seed=1)[0])
        assert shares.tolist() == [pytest.approx(row) for row in EXPECTED[rule]]
        table, labels = orders()
        examples = model.encode(table), (labels == "paid").astype(int)
        assert wg.verify(model.certificate_, model.net_, *examples)
        assert model.get_params()["assume_independent"] is False


def test_checkpoints_of_a_learned_prior_resume_but_not_from_another_prior(tmp_path):
    prior, fit = (
        shutil.copy(RELEASE / f"{name}.checkpoint", tmp_path) for name in ("prior", "fit")
    )
    other = untrained(seed=1)
    with pytest.raises(ValueError, match="starting weights"):
        interrupted(wg.learn_prior, other, prior)
    assert other.kl() == 0
    interrupted(wg.learn_prior, net := untrained(), prior, stop=4)  # two epochs are left of each
    history = interrupted(wg.fit, net, fit, stop=4)
    assert history == [pytest.approx(row, rel=1e-3) for row in EXPECTED["history"]]


@pytest.mark.parametrize("name", ["orders", "copies"])
def test_a_table_run_verifies_and_again_once_its_models_are_saved_anew(name, tmp_path):
    run, data = shutil.copytree(RELEASE / name, tmp_path / "run"), RELEASE / f"{name}.csv"
    before = succeeds("verify", run, "--data", data)
    for path in run.glob("*.safetensors"):
        wg.save(wg.load(path), path)
    assert succeeds("verify", run, "--data", data) == before
    succeeds("predict", run, "--data", data, "--out", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text().count("\n") == data.read_text().count("\n")


def test_a_bound_that_the_release_doubted_is_exported_only_on_the_users_word(tmp_path):
    out = tmp_path / "model.pt2"
    error, _ = widegauss("export", RELEASE / "copies", "--out", out)
    assert "120 rows repeat others" in error and "--assume-independent" in error
    succeeds("export", RELEASE / "copies", "--out", out, "--assume-independent")
    torch.export.load(out, extra_files=(metadata := {"assume_independent": ""}))
    assert metadata["assume_independent"] == "true"


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_exported_program_gives_its_values_and_gradients(backend, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", backend)
    program = torch.export.load(RELEASE / "ops.pt2").module()
    assert sums_and_gradients(program) == pytest.approx(RESULTS["ops"], rel=1e-9)


def test_certificates_come_out_the_same():
    for name, cert in certificates().items():
        for key, value in RESULTS["certificates"][name].items():
            assert getattr(cert, key) == pytest.approx(value), (name, key)
