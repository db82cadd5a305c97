"""Jumps, rivals and heavy tails: each variance is right in its own units, or the call refuses."""

import math

import pytest
import torch
from oracles import Model, closed_form
from torch import nn
from torch.nn import functional as F

import widegauss as wg
from widegauss.propagation.check import by_draws

pytestmark = pytest.mark.usefixtures("without_gradients")


def of(function):
    return Model(lambda m, x: function(x))


def true_variances(function, x, std, count=200_000):
    noisy = x + std * torch.randn(count, *x.shape, device=x.device)
    return function(noisy.flatten(0, 1)).view(count, len(x), -1).double().var(0).to(x)


@pytest.fixture
def as_if_costly(monkeypatch):
    """A small model gets the fewest pairs that any model does."""
    monkeypatch.setattr(by_draws, "_USUAL_WORK", 1)


@pytest.fixture
def on_a_short_budget(monkeypatch):
    monkeypatch.setattr(by_draws, "_MOST_WORK", by_draws._USUAL_WORK)


def angle(x):
    return torch.atan2(x[:, :1], x[:, 1:])


TWO_DEVIATIONS_AWAY = {
    "wrap": (lambda x: x % 24, [23.5, 0.5], 0.25),
    "cut": (angle, [0.1, -2.0], 0.05),
    "cut_in_place": (lambda x: x[:, :1].clone().atan2_(x[:, 1:]), [0.1, -2.0], 0.05),
    "cut_behind_no_rule": (lambda x: angle(x.sinh()), [0.1, -1.5], 0.05),
    "cut_of_a_complex_number": (
        lambda x: torch.complex(x[:, 1:], x[:, :1]).angle(),
        [0.1, -2.0],
        0.05,
    ),
    "rival": (lambda x: torch.maximum(0.02 * x[:, :1], x[:, 1:]), [0.0, -2.0], 1.0),
    "rival_in_a_pool": (lambda x: F.max_pool1d(x * x.new_tensor([0.02, 1]), 2), [0.0, -2.0], 1.0),
    "two_sided": (lambda x: x + 9 * F.hardshrink(x, 2.2), [0.0, 0.0], 1.0),
}


@pytest.mark.parametrize("name", TWO_DEVIATIONS_AWAY)
def test_an_event_two_deviations_away_is_in_the_variance(name, device):
    function, x, std = TWO_DEVIATIONS_AWAY[name]
    x = torch.tensor([x], device=device)
    _, D, report = wg.propagate(of(function), x, input_std=std, covariance="diagonal", report=True)
    torch.testing.assert_close(D, true_variances(function, x, std), rtol=0.15, atol=0)
    assert report.pairs > 1000 and 0 < report.variance_error < 0.05


@pytest.mark.parametrize("name", TWO_DEVIATIONS_AWAY)
def test_a_costly_model_does_not_stop_short_of_it(name, as_if_costly):
    function, x, std = TWO_DEVIATIONS_AWAY[name]
    x = torch.tensor([x])
    _, D = wg.propagate(of(function), x, input_std=std, covariance="diagonal")
    assert (D / true_variances(function, x, std)).log().abs().max() < math.log(2)


@pytest.mark.parametrize("function", [angle, lambda x: angle(x.sinh()), lambda x: x.softmax(1)])
def test_four_pairs_settle_an_operation_that_is_nearly_linear(function, device):
    x = torch.tensor([[0.5, -1.0]], device=device)
    assert wg.propagate(of(function), x, input_std=0.003, report=True)[2].pairs == 4


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_a_relu_in_its_tail_keeps_its_closed_form_beside_drawn_outputs(covariance, device):
    x = torch.tensor([[-2.5, -4.0, -6.0, 0.3]], device=device)
    model = of(lambda x: torch.cat([x[:, :3].relu(), (3 * x[:, 3:]).round()], 1))
    M, Q, report = wg.propagate(model, x, input_std=1.0, covariance=covariance, report=True)
    D, exact = Q.diagonal(0, 1, 2) if Q.dim() == 3 else Q, closed_form(nn.ReLU(), x, None, 1.0)
    assert report.ways == ("draws",) and float(D[0, 3]) == pytest.approx(9.08, rel=0.1)
    torch.testing.assert_close(D[0, 1:3], exact[1][0].diag()[1:3], rtol=1e-5, atol=0)
    torch.testing.assert_close(M[0, 1:3], exact[0][0, 1:3], rtol=1e-5, atol=0)
    assert float(D[0, 0]) == pytest.approx(float(exact[1][0, 0, 0]), rel=0.3)


def test_one_outlier_refutes_a_linear_claim():
    """Each example meets a jump of 1,000 deviations in about one of its 64 draws."""
    x = torch.zeros(50, 1)
    model = of(lambda x: x + 1000 * (x > 2.15))
    _, D, report = wg.propagate(
        model, x, input_std=1.0, covariance="diagonal", draws=32, report=True
    )
    was_met = report.variance_error > 0.5
    assert was_met.sum() > 10 and (D[was_met] > 1000).all()


def test_a_variance_that_stays_uncertain_is_refused(on_a_short_budget):
    arguments = of(lambda x: (x > 3.8).float()), torch.zeros(8, 1), None, 1.0
    with pytest.raises(ValueError, match=r"uncertain by a third.*draws=\d+"):
        wg.propagate(*arguments)
    assert wg.propagate(*arguments, draws=20_000, report=True)[2].variance_error.max() > 0.3


@pytest.mark.parametrize("covariance", ["diagonal", "low_rank"])
@pytest.mark.parametrize("small", [lambda y: (6 * y).sin().square(), lambda y: y + y.detach()])
def test_a_few_small_outputs_among_many(small, covariance):
    large, x = nn.Linear(4, 1100), torch.randn(1, 4)
    model = Model(lambda m, x: torch.cat([1e3 * m.large(x), 1e-3 * small(x)], 1), large=large)
    Q = wg.propagate(model, x, input_std=0.3, covariance=covariance)[1]
    found = (Q if covariance == "diagonal" else Q.variance)[:, -4:]
    torch.testing.assert_close(found, 1e-6 * true_variances(small, x, 0.3), rtol=0.25, atol=0)


def test_many_outputs_that_are_mostly_off_keep_their_closed_form(on_a_short_budget):
    model, x = nn.ReLU(), 0.6 * torch.randn(1, 200)
    exact = closed_form(model, x, None, 0.3, covariance="diagonal")[1]
    Q = wg.propagate(model, x, None, 0.3, covariance="low_rank")[1]
    torch.testing.assert_close(Q.variance, exact, rtol=0.3, atol=1e-30)


def test_a_joint_q_has_the_odd_remainder():
    model = Model(lambda m, x: m.b(m.a(x).sinh().sin()), a=nn.Linear(1, 8), b=nn.Linear(8, 1))
    x, noise = torch.linspace(-2, 2, 6)[:, None], {"a.weight": 0.6, "a.bias": 0.6}
    hidden = model.a(x) + 0.6 * (x * torch.randn(50_000, 1, 8) + torch.randn(50_000, 1, 8))
    real = model.b(hidden.sinh().sin())[..., 0].var(0)
    Q = wg.propagate(model, x, noise, joint=True)[1]
    torch.testing.assert_close(Q.diagonal(), real, rtol=0.15, atol=0)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9, -math.inf])
@pytest.mark.parametrize(("covariance", "rank"), [("full", 9), ("diagonal", 9), ("low_rank", 2)])
def test_masked_logits_have_no_variance_and_spoil_no_others(fill, covariance, rank, device):
    """Most of them are masked, so they would set the outputs' typical size."""
    x, is_masked = torch.randn(2, 7, device=device), torch.arange(7, device=device) > 1
    model = of(lambda x: (2 * x).round().masked_fill(is_masked, fill))
    M, Q, report = wg.propagate(model, x, None, 1.0, covariance=covariance, rank=rank, report=True)
    D = Q.variance if covariance == "low_rank" else Q.diagonal(0, 1, 2) if Q.dim() == 3 else Q
    assert (M[:, 2:] == fill).all() and D[:, 2:].max() < 1e-30
    torch.testing.assert_close(D[:, :2], torch.full_like(D[:, :2], 4 + 1 / 12), rtol=0.1, atol=0)
    assert report.mean_error.max() < 0.05 and report.variance_error.max() < 0.05
