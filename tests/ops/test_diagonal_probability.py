"""error_probability and log_correct_probability for independent outputs."""

import math

import numpy as np
import pytest
import torch
from op_cases import Random, assert_near, both, doubled, every_dtype, leaves, values_and_gradients
from scipy import integrate, optimize, special

import widegauss as wg

NAMES = ["error_probability", "log_correct_probability"]


def log_product(M, D):
    """The log of P(no rival wins | t), for the label 0."""
    M, sigma = M.double().cpu().numpy(), D.double().cpu().numpy() ** 0.5
    return lambda t: special.log_ndtr((M[0] - M[1:] + t * sigma[0]) / sigma[1:]).sum()


def log_correct_by_scipy(M, D):
    product = log_product(M, D)
    peak = optimize.minimize_scalar(lambda t: t * t / 2 - product(t))
    breaks = peak.x + np.array([-1, -0.1, -0.01, 0, 0.01, 0.1, 1])
    area, _ = integrate.quad(
        lambda t: np.exp(product(t) - t * t / 2 + peak.fun),
        peak.x - 9, peak.x + 9, points=breaks, epsrel=1e-6, epsabs=0, limit=200,
    )  # fmt: skip
    return math.log(area / math.sqrt(2 * math.pi)) - peak.fun


def hard_rows(classes, random):
    """Rows whose label is 0: each kind of spread, with leads on both sides of an even chance."""
    rows = []
    for own, rivals in [(4, 1), (1, 4), (1, 1), (4, None), (1, None)]:
        sigma = 4 ** (random.positive(classes) - 0.2)
        if rivals is not None:
            sigma[:] = rivals
        sigma[0] = own
        for scatter in (0, 3):
            M = scatter * random.normal(classes)
            best = (M + sigma * random.normal(classes))[1:].max()
            for lead in (-2, -0.5, 0.5, 1.5, 2.5, 4):
                rows.append((torch.cat([(best + lead * own)[None], M[1:]]), sigma.square()))
    M, D = map(torch.stack, zip(*rows, strict=True))
    return M, D, torch.zeros(len(M), dtype=torch.long, device=M.device)


@pytest.mark.parametrize("classes", [2, 3, 10, 100, 1000, 10_000])
def test_against_adaptive_quadrature(classes, device):
    M, D, target = hard_rows(classes, Random(device, torch.float32))
    if classes > 1000:  # SciPy is slow there
        M, D, target = M[::7], D[::7], target[::7]
    exact = torch.tensor(list(map(log_correct_by_scipy, M, D)), dtype=torch.float64)
    for pair in ([M, D], doubled([M, D])):
        error = wg.error_probability(*pair, target).cpu()
        assert (error + exact.expm1()).abs().max() < 3e-4
        assert (wg.log_correct_probability(*pair, target).cpu() - exact).abs().max() < 1e-3


@both
@every_dtype
@pytest.mark.parametrize("classes", [3, 1000])
@pytest.mark.parametrize("own", [1 / 16, 1, 16])
@pytest.mark.parametrize("lead", [-30, -1000])
def test_far_behind(ops, lead, own, classes, dtype, device):
    M, D = Random(device, dtype).normal(1, classes), torch.ones(1, classes).to(device, dtype)
    M[0, 0], D[0, 0] = lead, own
    target = torch.zeros(1, dtype=torch.long, device=device)
    result, grad_M, grad_D = values_and_gradients(
        lambda *t: (ops.log_correct_probability(*t, target),), [M, D]
    )
    exact = log_correct_by_scipy(M[0], D[0])
    assert result.item() == pytest.approx(exact, rel=1e-5)
    M[0, 0] += 0.5
    assert grad_M[0, 0].item() == pytest.approx(
        2 * (log_correct_by_scipy(M[0], D[0]) - exact), 0.02
    )
    assert grad_D.isfinite().all()


def log_correct_among_groups(lead, groups):
    """For a label N(lead, 1), and rivals in groups of (count, mean, deviation)."""
    count, mean, sigma = np.array(groups).T
    steps = (mean[:, None] - lead + sigma[:, None] * np.arange(-8, 9)).ravel()
    edges = np.unique(np.concatenate([np.arange(-15, steps.max() + 9, 0.02), steps]))
    x, w = np.polynomial.legendre.leggauss(12)
    half = np.diff(edges)[:, None] / 2
    t, dt = (edges[:-1, None] + half * (1 + x)).ravel(), (half * w).ravel()
    mass = dt * np.exp(-t * t / 2) / math.sqrt(2 * math.pi)
    log_wins = special.log_ndtr((lead + t[:, None] - mean) / sigma) @ count
    error = -mass @ np.expm1(log_wins)
    return math.log1p(-error) if error < 0.5 else math.log(mass @ np.exp(log_wins))


@both
@every_dtype
@pytest.mark.parametrize("lead", [-6, 0, 2, 6])
@pytest.mark.parametrize(
    "groups",
    [[(9, 0, 0.1)], [(999, 0, 2**-13)], [(1, 0, 2**-10), (30, -0.25, 2**-3), (2, -4, 1.5)]],
    ids=["quiet", "nearly silent", "of every scale"],
)
def test_rivals_with_far_less_noise_than_the_label(ops, groups, lead, dtype, device):
    rivals = [(mean, sigma**2) for count, mean, sigma in groups for _ in range(count)]
    M, D = torch.tensor([(lead, 1), *rivals], dtype=dtype, device=device).T[:, None]
    target = torch.zeros(1, dtype=torch.long, device=device)
    M, D = leaves([M, D])
    result = ops.log_correct_probability(M, D, target)
    result.backward()
    assert result.item() == pytest.approx(log_correct_among_groups(lead, groups), rel=1e-4)
    ahead, behind = (log_correct_among_groups(lead + step, groups) for step in (1e-4, -1e-4))
    assert M.grad[0, 0].item() == pytest.approx((ahead - behind) / 2e-4, rel=1e-3)
    (count, mean, sigma), *others = groups
    wider, narrower = (
        log_correct_among_groups(lead, [(count, mean, sigma * scale**0.5), *others])
        for scale in (1.01, 0.99)
    )
    by_variance = (wider - narrower) / (0.02 * sigma**2)
    assert D.grad[0, 1 : count + 1].sum().item() == pytest.approx(by_variance, rel=1e-2)


@every_dtype
@pytest.mark.parametrize("lead", [-1e4, -1e7, -1e12, -1e30, 1e30])
def test_any_finite_lead_gives_finite_results(lead, dtype, device):
    M, D, target = hard_rows(50, Random(device, dtype))
    M[:, 0] = lead
    D[::2, 1:9] = 1e-9
    results = values_and_gradients(lambda *t: (wg.log_correct_probability(*t, target),), [M, D])
    assert all(tensor.isfinite().all() for tensor in results)


@both
@every_dtype
@pytest.mark.parametrize("own", [1 / 16, 1, 16])
@pytest.mark.parametrize("margin", [4, 10])
def test_a_tiny_error_keeps_its_digits(ops, margin, own, dtype, device):
    M, D = torch.zeros(1, 5).to(device, dtype), torch.ones(1, 5).to(device, dtype)
    M[0, 0], D[0, 0] = margin * math.sqrt(1 + own), own
    product = log_product(M[0], D[0])
    area, _ = integrate.quad(
        lambda t: -np.exp(-t * t / 2) * np.expm1(product(t)), -20, 9, points=range(-12, 1), epsabs=0
    )
    error = ops.error_probability(M, D, torch.zeros(1, dtype=torch.long, device=device))
    assert error.item() == pytest.approx(area / math.sqrt(2 * math.pi), rel=1e-3, abs=0)


@every_dtype
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("rows", "classes", "points"), [(70, 3, 32), (9, 17, 16), (5, 1001, 40)])
def test_matches_the_reference(name, rows, classes, points, dtype, device):
    random = Random(device, dtype)
    M, D = random.normal(rows, classes), random.positive(rows, classes)
    target = random.labels(rows, classes)
    M[torch.arange(rows), target] += torch.linspace(-1, 9, rows).to(M)
    D[::3, 1] /= 100  # a quiet rival
    ours, theirs = (
        lambda *t, ops=ops: (getattr(ops, name)(*t, target, points=points),)
        for ops in (wg, wg.reference)
    )
    assert_near(values_and_gradients(ours, [M, D]), values_and_gradients(theirs, doubled([M, D])))


@both
@every_dtype
@pytest.mark.parametrize(
    ("M", "D", "expected"),
    [([1, 0, 0], [0, 0, 0], 0), ([0, 0, -1], [0, 0, 1], 1), ([0, 0, 0], [0, 1, 1], 0.75),
     ([0, 0, -9], [1, 0, 0], 0.5), ([1, 0, 1], [0, 0, 4], 0.5)],
)  # fmt: skip
def test_outputs_with_no_noise(ops, M, D, expected, dtype, device):
    inputs = [torch.tensor([t], dtype=dtype, device=device) for t in (M, D)]
    target = torch.zeros(1, dtype=torch.long, device=device)
    error, *gradients = values_and_gradients(
        lambda *t: (ops.error_probability(*t, target),), inputs
    )
    assert error.item() == pytest.approx(expected, abs=1e-3)
    assert all(gradient.isfinite().all() for gradient in gradients)


@both
@pytest.mark.parametrize("name", NAMES)
def test_bad_values_give_nan_in_their_own_row(ops, name, device):
    random = Random(device, torch.float32)
    M, D = random.normal(7, 20), random.positive(7, 20)
    M[0, 0] = M[1, -1] = D[2, 0] = math.nan
    D[3, 1], D[4, -1], M[5, 3] = -1, math.inf, math.inf
    target = torch.zeros(7, dtype=torch.long, device=device)
    for tensor in values_and_gradients(lambda *t: (getattr(ops, name)(*t, target),), [M, D]):
        assert tensor.reshape(7, -1).isnan().any(1).tolist() == [True] * 6 + [False]


@both
@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 3)], ids=str)
def test_leading_dimensions_and_no_use_of_the_generator(ops, batch, device):
    random, rows, state = Random(device), math.prod(batch), torch.get_rng_state()
    M, D, y = random.normal(rows, 3), random.positive(rows, 3), random.labels(rows, 3)
    result = ops.error_probability(M.reshape(*batch, 3), D.reshape(*batch, 3), y.reshape(batch))
    assert torch.equal(torch.get_rng_state(), state)
    full = ops.error_probability(M, torch.diag_embed(D), y, points=4096, seed=0)
    torch.testing.assert_close(result, full.reshape(batch), rtol=0, atol=1e-4)
