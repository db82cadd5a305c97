"""Certifying again gives no second chance, and other models on the same rows are stated."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from tasks import blobs, trained
from torch import nn

import widegauss as wg
from widegauss.certificates import redrawing

pytestmark = pytest.mark.filterwarnings("error::widegauss.RedrawWarning")
X, Y = blobs()
NEW = blobs(seed=1)
DRAWING = {
    "monte_carlo": lambda net, *rows, **o: wg.certify(net, *rows, passes=4, **o),
    "draw": lambda net, *rows, **o: wg.certify_single(net, *rows, candidates=2, **o).certificate,
}


@pytest.fixture(scope="module")
def net():
    return trained(epochs=2)[0]


@pytest.mark.parametrize("certify", DRAWING.values(), ids=DRAWING)
def test_a_repeat_gets_the_same_draws_in_any_order(net, certify):
    first = certify(net, X, Y)
    assert certify(copy.deepcopy(net), X, Y) == first and not first.replayed
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    hashes = {"data_hash": first.data_hash, "weights_hash": first.weights_hash}  # cover the order
    assert replace(certify(net, X[order], Y[order]), **hashes) == first
    assert certify(net, *NEW).seed != first.seed
    redrawing.forget()
    assert certify(net, X, Y).seed != first.seed


@pytest.mark.parametrize("certify", DRAWING.values(), ids=DRAWING)
def test_attempts_buy_that_many_draws_and_no_more(net, certify):
    seeds = [certify(net, X, Y, attempts=3).seed for _ in range(5)]
    assert len(set(seeds[:3])) == 3 and set(seeds[3:]) == {seeds[2]}


def test_attempts_are_paid_for_and_a_call_that_pays_less_gets_the_first_draws(net):
    first, second = (wg.certify(net, X, Y, passes=4, attempts=3) for _ in range(2))
    assert second.empirical_upper == pytest.approx(
        wg.kl_inverse(second.empirical_risk, math.log(3 / 0.01) / 1200), abs=1e-7
    )
    assert wg.certify(net, X, Y, passes=4).seed == first.seed


def test_more_models_on_one_hold_out_than_are_paid_for(tmp_path):
    models = [nn.Linear(6, 3) for _ in range(3)]
    for model in (models[0], models[0]):
        wg.certify_held_out(model, X, Y)
    wg.certify_held_out(models[1], *NEW)
    assert wg.certify_held_out(models[1], X, Y, prior_choices=2).unpaid_models == 0
    rows = X.flip(0).double(), Y.flip(0)
    with pytest.warns(wg.RedrawWarning, match="prior_choices") as caught:
        wg.certify_held_out(models[2], *rows, prior_choices=2).save(tmp_path / "cert")
    cert = wg.Certificate.load(tmp_path / "cert")
    assert caught[0].filename == __file__ and "does not pay for 1 of" in " ".join(str(cert).split())
    assert wg.verify(cert, models[2], *rows)
    with pytest.raises(wg.VerificationError, match="cautions"):
        wg.verify(replace(cert, unpaid_models=0), models[2], *rows)


def test_other_priors_count_against_a_stochastic_bound_and_other_posteriors_do_not(net):
    for same_prior in (wg.WideNet(6, 48, 3), net):
        assert wg.certify(same_prior, X, Y, passes=1).unpaid_models == 0
    assert wg.certify_single(net, X, Y, candidates=1).certificate.unpaid_models == 0
    with pytest.warns(wg.RedrawWarning):
        assert wg.certify(wg.WideNet(6, 48, 3, seed=1), X, Y, passes=1).unpaid_models == 1
    assert wg.certify(net, X, Y, passes=1, prior_choices=2).unpaid_models == 0


def test_another_split_of_the_same_sample_counts():
    def certify(seed):
        net = wg.WideNet(6, 4, 3)
        wg.learn_prior(net, X, Y, epochs=0, seed=seed, progress=False)
        return wg.certify_single(net, X, Y).certificate

    certify(0)
    with pytest.warns(wg.RedrawWarning):
        assert certify(1).unpaid_models == 1
