"""What the release at commit 627db72 made still works.

That release made everything in tests/fixtures/release1, with the code in released_programs.py.
"""

import json
import pickle
import shutil

import pytest
import released_programs as released
import torch
from commandline import succeeds
from released_programs import FIXTURES, MODULES
from torch import nn

import widegauss as wg
from widegauss._migrations import format1, old_records
from widegauss._utils import files
from widegauss.data.examples import as_examples
from widegauss.nn.gaussian import gaussians

RELEASE = FIXTURES / "release1"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
MODELS = ["learned-prior", "berry-esseen", *MODULES]
X, Y = released.sample()


def pattern(name):
    if name not in ("own-classes", "named-head"):
        return None
    make, options = MODULES[name]
    return wg.stochastic(make(), seen=None, **options)


def load(name):
    return wg.load(RELEASE / f"{name}.safetensors", into=pattern(name))


def assert_is_the_released(name, net):
    cert, expected = wg.Certificate.load(RELEASE / f"{name}.json"), EXPECTED[name]
    assert wg.verify(cert, net, X, Y)
    torch.testing.assert_close(net.sample(X[:3], draws=2, seed=5), torch.tensor(expected["sample"]))
    again = wg.certify(net, X, Y, passes=3, seed=7)
    assert (again.errors, again.examples) == (expected["errors"], expected["examples"])
    assert again.prior_choices == cert.prior_choices


@pytest.mark.parametrize("name", MODELS)
def test_a_model_verifies_and_draws_as_it_did_and_again_after_saving(name, tmp_path):
    assert_is_the_released(name, net := load(name))
    wg.save(net, tmp_path / "model")
    assert_is_the_released(name, wg.load(tmp_path / "model", into=pattern(name)))


@pytest.mark.parametrize("name", MODELS)
def test_the_frozen_serialiser_gives_the_released_file(name):
    tensors, header, _ = files.read_tensors(RELEASE / f"{name}.safetensors", "model", 1)
    net = load(name)
    net.head.output.weight.register_buffer("a_later_field", torch.ones(1))
    record = old_records.read(tensors["provenance._extra_state"])
    for tensor in gaussians(net):  # loading renewed the seals of those that saw rows
        if not tensor.prior_is_intact():
            tensor.prior_seal = tensor.seal_for(record.fingerprint())
    torch.testing.assert_close(format1.tensors(net, record.as_format1()), tensors, rtol=0, atol=0)
    assert json.loads(json.dumps(format1.describe(net))) == header


def test_a_certificate_keeps_its_fields_through_saving_again(tmp_path):
    cert = wg.Certificate.load(RELEASE / "learned-prior.json")
    record = json.loads((RELEASE / "learned-prior.json").read_text())
    fields = {key: value for key, value in record.items() if not key.startswith("format")}
    cert.save(tmp_path / "again")
    assert wg.Certificate(**fields) == cert == wg.Certificate.load(tmp_path / "again")
    assert "the stochastic network errs on at most 73.32%" in str(cert)


@pytest.mark.parametrize("name", ["learned-prior", "linear-head"])
def test_a_pickled_network(name):
    net = torch.load(RELEASE / f"{name}.pickle", weights_only=False)
    assert_is_the_released(name, net)
    assert isinstance(net.head, wg.nn.LinearHead) == (name == "linear-head")


def test_a_state_dict_and_the_keys_of_rows():
    net = wg.WideNet(6, 8, 3, prior_std=0.2, bias=True)
    net.load_state_dict(torch.load(RELEASE / "learned-prior.state"))
    assert_is_the_released("learned-prior", net)
    held_out = net.prior.count(as_examples(X, Y)).examples
    assert held_out.keys()[:4].tolist() == EXPECTED["held_out"]


def test_a_released_frozen_body_cannot_leave_its_record_behind():
    old, new = load("own-classes"), pattern("own-classes")
    frozen = {k: v for k, v in old.state_dict().items() if "norm" in k or k == "fixed_seal"}
    new.load_state_dict(frozen, strict=False)
    with pytest.raises(ValueError, match="records which rows it saw"):
        wg.certify(new, X, Y, passes=1)


def test_weights_that_the_release_untied_load_into_the_tied_conversion(tmp_path):
    def module(tied):
        torch.manual_seed(0)
        layers = [nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)]
        if tied:
            layers[2].weight = layers[0].weight
        return wg.stochastic(nn.Sequential(*layers), seen=None)

    untied = module(False)
    saved = format1.tensors(untied, old_records.OldRecord().as_format1()), format1.describe(untied)
    files.write_tensors(tmp_path / "model", "model", 1, *saved)
    loaded = wg.load(tmp_path / "model", into=module(True))
    assert format1.weights_hash(loaded) == format1.weights_hash(untied)


@pytest.mark.parametrize("again", [False, True])
def test_the_pickled_estimator_votes_as_it_did(again):
    model = pickle.loads((RELEASE / "estimator.pickle").read_bytes())
    if again:
        model = pickle.loads(pickle.dumps(model))
    shares = model.predict_proba(X[:40].double().numpy())
    assert shares.tolist() == [pytest.approx(row) for row in EXPECTED["estimator"]["shares"]]
    assert model.certificate_.bound == EXPECTED["estimator"]["bound"]
    assert wg.verify(model.certificate_, model.net_, X.double(), Y) and str(model.certificate_)


def test_a_checkpoint_resumes(tmp_path):
    path = shutil.copy(RELEASE / "mid-run.checkpoint", tmp_path)
    history, _ = released.interrupted_fit(path, stop=8)  # two epochs are left
    assert history == [pytest.approx(row, rel=1e-3) for row in EXPECTED["resumed"]["history"]]


def test_a_half_done_run_resumes(tmp_path):
    partial = shutil.copytree(RELEASE / "scaled.partial", tmp_path / "run.partial")
    done = files.read_tensors(partial / "posterior.checkpoint", "checkpoint", 1)[1]["history"]
    recipe, data = partial / "recipe.toml", FIXTURES / "format1" / "data.npz"
    succeeds("train", recipe, "--data", data, "--out", tmp_path / "run", "--resume")
    history = json.loads((tmp_path / "run" / "history.json").read_text())["history"]
    assert 0 < len(done) < len(history) == 8 and history[: len(done)] == done
