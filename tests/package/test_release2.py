"""What the release at commit bb11444 made, with release2_programs.py, still works."""

import importlib
import json
import pickle
import shutil
from dataclasses import replace

import pytest
import released_programs
import torch
from processes import python
from release2_programs import RELEASE, certificates, orders, plain_module, sums_and_gradients
from signatures import broken

import widegauss as wg
from widegauss.cli import runs
from widegauss.data.examples import Examples

pytestmark = pytest.mark.filterwarnings("ignore:.*the column '(colour|day)'")
EXPECTED, RESULTS, NAMES, PATHS = (
    json.loads((RELEASE / f"{name}.json").read_text())
    for name in ("expected", "results", "names", "paths")
)
# Steps of other functions, which were in no `__all__` and in no page of the manual.
INTERNAL = {
    "certificates.fixed": "counted_fields",
    "certificates.kinds.monte_carlo": "measure",
    "certificates.redrawing": "count_attempt",
    "cli.runs.stages": "train_posterior certify_task",
    "data.cells": "decimal_mark",
    "data.likeness": "SKETCH_SIZE sample_sketches",
    "nn.conversion.tail": "Step",
    "nn.formats.format1": "build fill",
    "nn.formats.format2": "build",
    "nn.sampling.networks": "draw sample votes predict",
    "ops.moments.shared": "ACTIVATION twin_options",
    "ops.products": "squared linear_moments linear_moments_backward",
    "reference.arguments": "network kl_operands",
    "reference.deep": "Steps propagate",
    "reference.kl_inverse": "upper_bound solve",
    "reference.linear": "propagate",
    "reference.losses": "cross_entropy",
    "reference.maximum": "of_correlated",
    "reference.windows": "pool",
}
NOW_REFUSALS = ("DeclaredRowsWarning", "RepeatsWarning")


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


def test_the_certificate_of_a_plain_module_verifies_and_again_after_saving(tmp_path):
    cert = wg.Certificate.load(RELEASE / "plain-module.json")
    cert.save(tmp_path / "again")
    assert wg.Certificate.load(tmp_path / "again") == cert
    assert wg.verify(cert, plain_module(), *released_programs.sample())


def test_every_public_name_takes_its_released_arguments():
    gone = ("SingleNet.read_certificate", *NOW_REFUSALS)
    names = {k: v for k, v in NAMES.items() if not k.endswith(gone)}
    assert broken(names) == []


def test_every_module_imports_with_its_released_names():
    missing = [
        f"{path}.{name}"
        for path, names in PATHS.items()
        for name in names.split()
        if not hasattr(importlib.import_module(path), name)
        and name not in NOW_REFUSALS
        and name not in INTERNAL.get(path.removeprefix("widegauss."), "").split()
    ]
    assert missing == []


def test_an_old_path_does_not_hide_the_function_of_its_name():
    code = """
import widegauss as wg
from widegauss.export import export
from widegauss.reference.kl_inverse import kl_inverse
from widegauss.nn.conversion.stochastic import stochastic
assert wg.export is export and wg.reference.kl_inverse is kl_inverse
assert wg.nn.conversion.stochastic is stochastic is wg.nn.stochastic
import widegauss.nn.heads.linear
assert wg.nn.heads.linear.LinearHead is wg.nn.LinearHead
print(wg.nn.saving.FORMAT_VERSION, wg.cli.runs.folder.RECIPE_FILE, wg.training.step.Step.__name__)
"""
    assert python("-c", code).split()[1:] == ["recipe.toml", "TrainingStep"]


def test_the_ops_keep_their_schemas():
    assert set(RESULTS["schemas"]) <= set(map(str, torch._C._jit_get_all_schemas()))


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
