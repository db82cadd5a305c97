"""What the release at commit 81cfba6 stored opens and verifies, and is saved without its hashes."""

import json
import pickle
import shutil

import pytest
import torch
from commandline import succeeds
from release2_programs import orders
from release3_programs import interrupted, untrained
from release4_programs import RELEASE, new_rows
from released_programs import FIXTURES, sample
from row_hashes import hashes_in, stored_forms
from torch import nn

import widegauss as wg

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
X, Y = sample()


def certificate(name):
    return wg.Certificate.load(RELEASE / f"{name}.json")


def load(name):
    path = RELEASE / name
    if path.suffix == ".state":
        (net := untrained()).load_state_dict(torch.load(path))
        return net
    return torch.load(path, weights_only=False) if path.suffix == ".pickle" else wg.load(path)


@pytest.mark.parametrize(
    "name",
    [
        *("model.safetensors", "model.state", "model.pickle", "resaved.safetensors"),
        *("draw.safetensors", "held_out.safetensors", "held_out.pickle"),
    ],
)
def test_a_model_verifies_and_loses_its_hashes_in_every_stored_form(name, tmp_path):
    net = load(name)
    cert = getattr(net, "certificate", None) or certificate("model")
    if name.startswith("resaved"):  # release 3's model, as release 4 saved it again
        cert = wg.Certificate.load(FIXTURES / "release3" / "model.json")
    assert hashes_in((RELEASE / name).read_bytes(), X) == len(X)
    for content, again in stored_forms(net, tmp_path, untrained):
        assert hashes_in(content, X) == 0 and wg.verify(cert, again, X, Y)
        if name.startswith("held_out"):
            assert wg.verify(certificate("fresh"), again, *new_rows())
    assert wg.verify(cert, net, X, Y)


def test_named_rows_are_found_after_saving_again_once_verified_or_named_again(tmp_path):
    net, cert = load("named.safetensors"), certificate("named")
    wg.save(net, tmp_path / "before")
    assert wg.verify(cert, net, X, Y)
    wg.save(net, tmp_path / "after")
    named = wg.stochastic(nn.Linear(6, 3), seen=(X[::2], Y[::2]))
    for again in (wg.load(tmp_path / "after"), wg.load(tmp_path / "before", into=named)):
        assert wg.verify(cert, again, X, Y)


def test_a_moved_prior_does_not_get_a_new_seal():
    state, net = torch.load(RELEASE / "model.state"), untrained()
    state["head.output.weight.prior_mean"][0, 0] += 0.1
    net.load_state_dict(state)
    with pytest.raises(ValueError, match="prior was changed"):
        wg.certify(net, X, Y, passes=1)


@pytest.mark.parametrize("rule", ["single", "vote"])
def test_a_pickled_estimator_predicts_and_verifies_and_again_without_hashes(rule):
    content = (RELEASE / f"estimator-{rule}.pickle").read_bytes()
    again, (table, labels) = pickle.dumps(pickle.loads(content)), orders()
    for model in map(pickle.loads, (content, again)):
        shares = model.predict_proba(orders(10, seed=1)[0])
        assert shares.tolist() == [pytest.approx(row) for row in EXPECTED[rule]]
        x = model.encode(table)
        assert wg.verify(model.certificate_, model.net_, x, (labels == "paid").astype(int))
    assert (hashes_in(content, x), hashes_in(again, x)) == (len(x), 0)


def test_checkpoints_resume_from_a_prior_that_is_learned_again_or_loaded(tmp_path):
    prior = shutil.copy(RELEASE / "prior.checkpoint", tmp_path)
    with pytest.raises(ValueError, match="starting weights"):
        interrupted(wg.learn_prior, untrained(seed=1), prior)
    interrupted(wg.learn_prior, learned := untrained(), prior, stop=4)  # two epochs are left
    for net in (learned, load("prior.safetensors")):
        history = interrupted(wg.fit, net, shutil.copy(RELEASE / "fit.checkpoint", tmp_path), 4)
        assert history == [pytest.approx(row, rel=1e-3) for row in EXPECTED["history"]]


def test_a_half_done_run_of_a_table_resumes(tmp_path):
    """The release made it from these rows, and was interrupted after its second epoch."""
    partial = shutil.copytree(RELEASE / "table.partial", tmp_path / "run.partial")
    data = ["--data", RELEASE / "table.csv"]
    succeeds("train", partial / "recipe.toml", *data, "--out", tmp_path / "run", "--resume")
    succeeds("verify", tmp_path / "run", *data)
    assert len(json.loads((tmp_path / "run" / "history.json").read_text())["history"]) == 4
