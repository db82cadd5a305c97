import math

import mpmath
import pytest
import torch
from tasks import blobs, every_weight_outputs, trained

import widegauss as wg
from widegauss.activations import resolve
from widegauss.certificates.inequalities import pac_bayes_bound
from widegauss.certificates.kinds import berry_esseen


def root(p, budget):
    def kl(u):
        return p * mpmath.log(p / u) + (1 - p) * mpmath.log((1 - p) / (1 - u)) - budget

    with mpmath.workdps(40):
        p = mpmath.mpf(p)
        return mpmath.findroot(kl, (p, 1 - mpmath.mpf(10) ** -30), solver="bisect", maxsteps=200)


def test_the_bound_follows_from_its_fields_and_is_rounded_up():
    net, x, y = trained()
    cert = wg.certify(net, x, y, passes=10, delta=0.05, delta_mc=0.02, prior_choices=1000)
    upper = root(cert.errors / 3000, math.log(1 / 0.02) / 3000)
    bound = root(cert.empirical_upper, (cert.kl + math.log(1000 * 2 * math.sqrt(300) / 0.05)) / 300)
    assert upper < cert.empirical_upper < upper + 1e-7 and bound <= cert.bound < bound + 1e-12
    assert (cert.examples, cert.draws, cert.confidence) == (300, 3000, pytest.approx(0.93))
    assert cert.vote_bound == min(1, 2 * cert.bound)
    assert (
        "confidence 93%, the stochastic network errs on at most "
        f"{math.ceil(cert.bound * 1e4) / 100:g}%" in str(cert)
    )


@pytest.mark.parametrize("m", [1, 2, 3, 5, 7, 8, 100])
def test_the_theorems_constant_covers_small_samples(m):
    """The proof needs log(E exp(m kl) / delta), and that mean is this sum."""
    mean = sum(math.comb(m, k) * (k / m) ** k * (1 - k / m) ** (m - k) for k in range(m + 1))
    needed = math.log(mean / 0.05) / m
    assert (
        -math.expm1(-needed) <= pac_bayes_bound(0.0, 0.0, m, 0.05, 1) < -math.expm1(-1.15 * needed)
    )


@pytest.mark.parametrize(("width", "activation"), [(2, "relu"), (5, "sign"), (40, "gelu")])
def test_agrees_with_a_sampler_that_draws_every_weight(width, activation, device):
    net, x, y = trained(width, activation=activation, bias=True, learn_std=True, device=device)
    x, y = blobs(20, seed=1)
    slow = (every_weight_outputs(net, x, 4000).argmax(2) != y).double().mean(1)
    cert = wg.certify(net, x, y, passes=4000, seed=0)
    assert abs(cert.empirical_risk - slow.mean()) < 4.5 * math.sqrt(
        slow.var() / 4000 + 0.25 / cert.draws
    )


def test_passes_follow_the_error_asked_for():
    net, x, y = trained()
    for wanted in (0.01, 0.002):
        cert = wg.certify(net, x, y, mc_error=wanted, seed=0)
        assert (
            0.7 * wanted
            < cert.bound - pac_bayes_bound(cert.empirical_risk, cert.kl, 300, 0.025, 1)
            < wanted
        )


def test_a_seed_replays_whatever_the_batches_and_back_end(monkeypatch):
    net, x, y = trained()
    cert = wg.certify(net.double(), x, y, passes=9, seed=7)
    assert cert.replayed and "seed was given" in str(cert)
    monkeypatch.setattr(wg.WideNet, "batch_rows", lambda self: 7)
    assert wg.certify(net, x, y, passes=9, seed=7).errors == cert.errors
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    assert wg.certify(net, x, y, passes=9, seed=7).errors == cert.errors


@pytest.mark.parametrize("method", ["monte_carlo", "berry_esseen"])
def test_a_blank_image_ties_and_a_tie_is_an_error(method):
    cert = wg.certify(
        wg.WideNet(6, 8, 2), torch.zeros(10, 6), torch.zeros(10, dtype=torch.long), method=method
    )
    assert cert.empirical_risk == cert.bound == 1


@pytest.mark.parametrize("activation", [*wg.ACTIVATIONS, wg.LeakyReLU(-3)])
def test_third_moment_bounds_lie_above_quadrature(activation):
    phi = resolve(activation)
    grid = torch.cartesian_prod(
        torch.linspace(-4, 4, 17), torch.tensor([1e-3, 0.05, 0.3, 1, 9])
    ).double()
    mu, v = grid.unbind(1)
    z = torch.linspace(-9, 9, 20_000, dtype=torch.float64)
    weights, values = (-z * z / 2).softmax(0), phi(mu[:, None] + v[:, None].sqrt() * z)
    mean, variance = wg.activation_moments(mu, v, activation=phi, central=True)
    raw, central = berry_esseen.third_moments(phi, v, mean, variance)
    # The rule is coarse at a jump, hence the factor.
    assert (values.abs() ** 3 @ weights <= raw * 1.003 + 1e-15).all()
    assert ((values - mean[:, None]).abs() ** 3 @ weights <= central * 1.003 + 1e-15).all()


def test_berry_esseen_margins_match_the_moments_and_sampled_terms(monkeypatch, device):
    net, x, y = trained(30, bias=True, learn_std=True, device=device)
    x, y = x[:4].double().to(device), y[:4].to(device)
    monkeypatch.setattr(berry_esseen, "_UNITS", 7)
    with torch.no_grad():
        M, Q = net.double()(x)
        contrast = torch.eye(3).to(x)[y][:, None] - torch.eye(3).to(x)
        score = (contrast @ M[..., None])[..., 0] / (contrast @ Q @ contrast.mT).diagonal(
            dim1=1, dim2=2
        ).sqrt()
        gaussian, _ = berry_esseen.example_bounds(net, x, y)
        torch.testing.assert_close(gaussian, torch.special.ndtr(-score).nansum(1).clamp(max=1))

        torch.manual_seed(0)
        (mu, v), (a, b), rival = (
            net.head.hidden.preactivations(x[0]),
            net.weights()[2:],
            (y[0] + 1) % 3,
        )
        noise = torch.randn(2, 50_000, 30).to(x)
        terms = (a[y[0]] - a[rival] + b[y[0]].hypot(b[rival]) * noise[0]) * (
            mu + v.sqrt() * noise[1]
        ).relu()
        sampled = ((terms - terms.mean(0)).abs() ** 3).mean(0).sum()
        assert sampled < berry_esseen._margin_sums(net.head, x, y)[2, 0, rival] < 5 * sampled


def test_berry_esseen_closes_in_on_monte_carlo_with_width():
    x, y = blobs(100, classes=2)
    gaps = []
    for width in (1024, 16384):
        net = wg.WideNet(6, width, 2, activation="sign")
        cert = wg.certify(net, x, y, method="berry_esseen")
        assert (cert.delta_mc, cert.draws, cert.confidence) == (0, 0, 0.975)
        assert cert.empirical_risk == pytest.approx(
            wg.evaluate(net, x, y, passes=100, seed=0), abs=0.02
        )
        gaps.append(cert.empirical_upper - cert.empirical_risk)
    assert 3.5 < gaps[0] / gaps[1] < 4.5


def test_berry_esseen_is_exact_for_a_linear_head():
    x, y = blobs(100, classes=2)
    net = wg.stochastic(torch.nn.Linear(6, 2), seen=None, prior_std=0.5)
    exact = wg.error_probability(*net(x), y).mean().item()
    assert wg.certify(net, x, y, method="berry_esseen").empirical_upper == pytest.approx(
        exact, abs=1e-6
    )
    assert wg.evaluate(net, x, y, seed=0) == pytest.approx(exact, abs=0.005)
