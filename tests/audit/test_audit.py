"""Each kind of dependence is named with its cure, and independent rows raise no alarm."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from dependent_tables import DEPENDENT, INDEPENDENT, herd, series
from sklearn import datasets
from torch import nn

import widegauss as wg
from widegauss import audit as audit_package
from widegauss.audit import Findings, audit, cells
from widegauss.data.examples import Examples, as_examples
from widegauss.data.readers.sources import load_data
from widegauss.data.split import group_numbers, one_of_each
from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NOTHING = Findings(0, ())


def audited(frame):
    inputs = frame.drop(columns="y")
    return audit(Examples.of_table(inputs, frame["y"]), list(inputs))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_named(name, seed):
    make, words = DEPENDENT[name]
    with pytest.raises(ValueError, match=f"{words}.*assume_independent=True"):
        audited(make(np.random.default_rng(seed))).refuse()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_pass(name, seed):
    assert audited(INDEPENDENT[name](np.random.default_rng(seed))) == NOTHING


@pytest.mark.parametrize("name", ["digits", "iris", "wine", "breast_cancer"])
def test_real_data_passes_as_it_comes_and_sorted(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    for rows in (slice(None), y.argsort(kind="stable"), x[:, 2].argsort()):
        assert audit(as_examples(x[rows], y[rows])) == NOTHING


@pytest.mark.parametrize(
    ("name", "most_cells"),
    [("nameless visits", 2**21), ("interpolated", 6000), ("graded answers", 6000)],
)
def test_a_shuffle_changes_no_finding(name, most_cells, monkeypatch):
    monkeypatch.setattr(cells, "MOST_CELLS", most_cells)
    frame = DEPENDENT[name][0](np.random.default_rng(0))
    first, *others = (audited(frame.sample(frac=1, random_state=seed)) for seed in range(3))
    assert first.signs and others == [first, first]


def test_nor_does_it_change_the_row_that_stands_for_a_group():
    frame, picked = DEPENDENT["visits"][0](np.random.default_rng(0)), []
    for rows in (frame, frame[::-1]):
        groups = group_numbers(rows["patient"], len(rows))
        found = one_of_each(Examples.of_table(rows.iloc[:, :6], rows["y"]), groups)
        picked.append(sorted(found.row_keys.tolist()))
    assert picked[0] == picked[1] and len(picked[0]) == 200


@pytest.mark.parametrize("each", [4, 40])
def test_groups_are_found_by_names_that_the_network_does_not_store(each):
    """The names are sorted by class, and which of them are listed depends on the split."""
    frame = herd(np.random.default_rng(0), 600 // each, each)
    frame["animal"] = [f"{'ABC'[y]}-{number}" for y, number in frame[["y", "animal"]].to_numpy()]
    for rows in (frame.sample(frac=1, random_state=seed) for seed in range(3)):
        with pytest.raises(ValueError, match="'animal' share their label"):
            CertifiedClassifier().fit(rows.drop(columns="y"), rows["y"])


def test_copies_under_new_names_are_still_copies():
    frame = DEPENDENT["a join"][0](np.random.default_rng(0))
    frame["name"] = [f"name-{row}" for row in range(len(frame))]
    with pytest.raises(ValueError, match="repeat others"):
        CertifiedClassifier().fit(frame.drop(columns="y"), frame["y"])


def test_what_no_sign_shows_is_stated_beside_the_bound():
    frame = series(np.random.default_rng(0), 300, memory=0.5).sample(frac=1, random_state=0)
    cert = wg.certify_held_out(nn.Linear(6, 2), frame.iloc[:, :6], frame["y"])
    assert "independent is an assumption" in " ".join(str(cert).split())


def test_mnist_passes(mnist_folder):
    assert audit(as_examples(*load_data("mnist", mnist_folder).test)) == NOTHING


def test_the_copies_are_counted():
    frame = DEPENDENT["a join"][0](np.random.default_rng(0))
    assert audited(frame).copied_rows == frame.duplicated().sum()


@pytest.mark.parametrize("name", ["a series", "sorted, then numbered"])
def test_a_part_of_a_large_table_with_empty_cells_shows_it(name, monkeypatch):
    monkeypatch.setattr(cells, "MOST_CELLS", 6000)
    frame = DEPENDENT[name][0](np.random.default_rng(0))
    frame.iloc[::7, 0], frame["blank"] = np.nan, np.nan
    assert audited(frame).signs


def test_the_caution_is_kept_and_checked_with_no_detector(tmp_path):
    frame, model = series(np.random.default_rng(0)), nn.Linear(6, 2)
    x, y = torch.tensor(frame.iloc[:, :6].to_numpy()), torch.tensor(frame["y"].to_numpy())
    wg.certify_held_out(model, x, y, assume_independent=True).save(tmp_path / "cert")
    cert = wg.Certificate.load(tmp_path / "cert")
    assert re.search("time series.*not independent", " ".join(str(cert).split()))
    with mock.patch.multiple(audit_package, **dict.fromkeys(audit_package.__all__)):
        assert wg.verify(cert, model, x, y)
    for edit in ({"dependence": ()}, {"copied_rows": 5}, {"assume_independent": False}):
        with pytest.raises(wg.VerificationError, match="cautions or the declaration"):
            wg.verify(replace(cert, **edit), model, x, y)
