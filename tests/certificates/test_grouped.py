"""The bound for rows in groups."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from dependent_tables import visits
from scipy import optimize, special
from torch import nn

import widegauss as wg
from widegauss.certificates.betting import betting_bound, histogram
from widegauss.certificates.kind import Kind
from widegauss.data.examples import Examples
from widegauss.data.split import Split, group_numbers, random_split
from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::widegauss.RedrawWarning")
QUICK = {"width": 32, "epochs": 2, "rule": "single"}


def patients(seed, **options):
    frame = visits(np.random.default_rng(seed), **options)
    return frame.iloc[:, :6], frame["y"], "P" + frame["patient"].astype(str)


X, Y, GROUPS = patients(0)


def by_betting(wrong, groups, delta):
    means = torch.tensor(wrong.groupby(groups.to_numpy()).mean().to_numpy())
    bound = betting_bound(histogram(means), delta)
    assert bound < 1.1 * chernoff(wrong, groups, delta)
    return bound


def chernoff(wrong, groups, delta):
    means = wrong.groupby(groups.to_numpy()).mean()
    p, budget = means.mean(), math.log(1 / delta) / len(means)
    return optimize.brentq(
        lambda u: special.rel_entr([p, 1 - p], [u, 1 - u]).sum() - budget, p, 1 - 1e-12
    )


@pytest.fixture(scope="module")
def plain():
    layer = nn.Linear(6, 1).double()
    layer.weight.data, layer.bias.data = torch.eye(1, 6).double(), torch.tensor([1e-4]).double()
    cert = wg.certify_held_out(layer, X, Y, groups=GROUPS, by_class=True, prior_choices=3)
    return layer, cert


@pytest.fixture(scope="module")
def fitted():
    return CertifiedClassifier(**QUICK).fit(X, Y, groups=GROUPS)


def test_each_group_counts_once_by_its_mean_error(plain, tmp_path):
    (layer, cert), wrong = plain, (X["m0"] > -1e-4) != Y
    assert (cert.method, cert.details["groups"], cert.examples) == ("grouped", 200, len(X))
    assert cert.bound == pytest.approx(by_betting(wrong, GROUPS, 0.035 / 2 / 3))
    for label, bound in enumerate(cert.class_bounds):
        rows = label == Y
        assert bound == pytest.approx(by_betting(wrong[rows], GROUPS[rows], 0.035 / 4 / 3))
    assert "a random row of a new group" in cert.guarantee()
    assert "200 counted groups" in cert.assumptions()[0] and "groups" in cert.declarations()[1]
    cert.save(tmp_path / "cert")
    assert wg.Certificate.load(tmp_path / "cert") == cert
    assert wg.verify(cert, layer, X, Y, groups=GROUPS.str.lower().tolist())


def test_verifying_needs_the_same_groups(plain):
    layer, cert = plain
    for groups, cause in [(None, "pass them as groups="), (range(len(X)), "groups were changed")]:
        with pytest.raises(wg.VerificationError, match=cause):
            wg.verify(cert, layer, X, Y, groups=groups)


@pytest.mark.parametrize(
    ("key", "factor", "cause"),
    [("groups", 2, "number of groups"), ("group_errors", 0.99, "mean error")],
)
def test_a_forgery_whose_arithmetic_is_right_fails(plain, key, factor, cause):
    layer, cert = plain
    forged = replace(cert, details={**cert.details, key: cert.details[key] * factor})
    forged = replace(forged, **Kind.of("grouped").derived(forged))
    with pytest.raises(wg.VerificationError, match=cause):
        wg.verify(forged, layer, X, Y, groups=GROUPS)


def test_the_estimator_holds_whole_groups_out_and_its_bound_is_true(fitted):
    cert, rest = fitted.certificate_, Split(0.5, fitted.seed_, group_numbers(GROUPS, len(X)))
    counted = np.isin(range(len(X)), rest.rows(len(X))[1])
    assert GROUPS[counted].nunique() == 100 == GROUPS[~counted].nunique()
    wrong = fitted.predict(X) != Y
    assert cert.bound == pytest.approx(by_betting(wrong[counted], GROUPS[counted], 0.035))
    new, labels, _ = patients(1, patients=2000, each=1)
    assert 1 - fitted.score(new, labels) < cert.bound

    examples = Examples.of_table(fitted.encode(X), Y)
    assert wg.verify(cert, fitted.net_, examples, groups=GROUPS)
    other = replace(cert, details={**cert.details, "split": {"share": 0.5, "seed": 1}})
    with pytest.raises(wg.VerificationError, match="not those that this split"):
        wg.verify(other, fitted.net_, examples, groups=GROUPS)
    with pytest.raises(ValueError, match="needs groups= too"):
        wg.certify_held_out(fitted.net_, X[counted], Y[counted])
    again = wg.certify_held_out(
        fitted.net_, X[counted], Y[counted], groups=GROUPS[counted], fresh=True
    )
    assert again.bound == cert.bound


def test_rows_that_were_held_out_one_by_one_are_not_new_groups():
    net = wg.WideNet(6, 8, 2).double()
    wg.learn_prior(net, X, Y, epochs=0, progress=False)
    single = wg.certify_single(net, X, Y, assume_independent=True).net
    rest = random_split(len(X), 0.5, 0)[1].numpy()
    with pytest.raises(ValueError, match="held out one by one"):
        wg.certify_held_out(single, X.iloc[rest], Y.iloc[rest], groups=GROUPS.iloc[rest])


def test_groups_that_still_depend_on_each_other_are_refused(plain):
    with pytest.raises(ValueError, match="small clusters"):
        wg.certify_held_out(plain[0], X, Y, groups=torch.arange(len(X)))


@pytest.mark.parametrize(
    ("options", "groups", "cause"),
    [
        ({"rule": "vote"}, GROUPS, 'needs rule="single"'),
        ({}, "patient", "a group for each of the"),
        ({}, pd.Series([*GROUPS[1:], None]), f"row {len(X) - 1} has no group"),
        ({}, np.zeros(len(X)), "groups, which number 1"),
    ],
)
def test_bad_groups_are_named(options, groups, cause):
    with pytest.raises(ValueError, match=cause):
        CertifiedClassifier(**QUICK | options).fit(X, Y, groups=groups)
