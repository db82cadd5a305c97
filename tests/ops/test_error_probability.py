"""error_probability and log_correct_probability."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from op_cases import Random, assert_near, both, doubled, every_dtype, leaves, values_and_gradients
from scipy import integrate, stats
from torch.profiler import ProfilerActivity, profile

import widegauss as wg
from widegauss.ops import factored

NAMES = ["error_probability", "log_correct_probability"]


def by_scipy(M, Q, target):
    errors = []
    for mean, covariance, y in zip(*(t.cpu().numpy() for t in (M, Q, target)), strict=True):
        eye = np.eye(len(mean))
        contrast = eye[y] - np.delete(eye, y, 0)
        margins = stats.multivariate_normal(
            cov=contrast @ covariance @ contrast.T, allow_singular=True, seed=0, maxpts=100_000
        )
        errors.append(1 - margins.cdf(contrast @ mean))
    return torch.tensor(errors, dtype=torch.float64)


def one(M, Q, y, device, dtype):
    return [torch.as_tensor(t, dtype=dtype, device=device)[None] for t in (M, Q)] + [
        torch.tensor([y], device=device)
    ]


@both
@every_dtype
@pytest.mark.parametrize("classes", [2, 3, 5, 10])
def test_against_scipy(ops, classes, dtype, device):
    random = Random(device, dtype)
    (M, Q), target = random.gaussians(4, classes), random.labels(4, classes)
    M[torch.arange(4), target] += 1.5
    expected = by_scipy(M.double(), Q.double(), target)
    error = ops.error_probability(M, Q, target, points=4096, seed=0)
    log_correct = ops.log_correct_probability(M, Q, target, points=4096, seed=0)
    assert error.dtype == log_correct.dtype == dtype
    tolerance = 1e-6 if classes == 2 else 5e-4
    assert (error.cpu() - expected).abs().max() < tolerance
    assert (log_correct.exp().cpu() - (1 - expected)).abs().max() < tolerance


@both
@every_dtype
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_singular_covariance(ops, rank, dtype, device):
    random = Random(device, dtype, rank)
    M, root = random.normal(3, 5) / 2, random.normal(3, 5, rank)
    Q, target = root @ root.mT, M.argmax(1)
    error = ops.error_probability(M, Q, target, points=8192, seed=0).cpu()
    exact = root.double() @ root.double().mT
    assert (error - by_scipy(M.double(), exact, target)).abs().max() < 2e-3
    results = values_and_gradients(lambda *t: (ops.error_probability(*t, target, seed=0),), [M, Q])
    assert all(tensor.isfinite().all() for tensor in results)


@both
@every_dtype
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("shared_noise", [0.0, 1.0])
@pytest.mark.parametrize(("lead", "expected"), [(1e-6, 0.0), (0.0, 1.0), (-1e-6, 1.0)])
def test_a_tie_is_an_error(ops, lead, expected, shared_noise, classes, dtype, device):
    M, Q, y = one(
        [0, lead, -1, -2][:classes], [[shared_noise] * classes] * classes, 1, device, dtype
    )
    for name, value in zip(NAMES, [expected, -math.inf if expected else 0.0], strict=True):
        result, *gradients = values_and_gradients(
            lambda *t, name=name: (getattr(ops, name)(*t, y),), [M, Q]
        )
        assert result.item() == value
        assert not any(gradient.any() for gradient in gradients)


@both
@every_dtype
@pytest.mark.parametrize("z", [-3000, -40, -8, 0, 5, 12])
def test_two_classes_far_into_the_tails(ops, z, dtype, device):
    M, Q, y = one([2 * z, 0], [[3, 1], [1, 3]], 0, device, dtype)
    tolerance = 1e-6 if dtype == torch.float32 else 1e-12
    with mp.workdps(60):
        error, log_correct = float(mp.ncdf(-z)), float(mp.log(mp.ncdf(z)))
        hazard = float(mp.npdf(z) / mp.ncdf(z))
    assert ops.error_probability(M, Q, y).item() == pytest.approx(error, rel=tolerance, abs=0)
    result = ops.log_correct_probability(M.requires_grad_(), Q, y)
    assert result.item() == pytest.approx(log_correct, rel=tolerance, abs=0)
    slope = torch.autograd.grad(result.sum(), M)[0][0, 0].item()
    assert slope == pytest.approx(hazard / 2, rel=max(tolerance, 1e-8), abs=0)


@both
@every_dtype
@pytest.mark.parametrize("lead", [-300, -30, -6])
def test_many_classes_far_behind(ops, lead, dtype, device):
    """Independent outputs reduce to one integral, taken here about its peak."""
    M, Q, y = one([lead, 0, 0, 0], np.eye(4), 0, device, dtype)

    def log_density(t):
        return stats.norm.logpdf(t - lead) + 3 * stats.norm.logcdf(t)

    peak = lead / 4
    area, _ = integrate.quad(
        lambda t: np.exp(log_density(t) - log_density(peak)), peak - 9, peak + 9
    )
    result, grad_M, grad_Q = values_and_gradients(
        lambda *t: (ops.log_correct_probability(*t, y, points=1024, seed=0),), [M, Q]
    )
    assert result.item() == pytest.approx(log_density(peak) + math.log(area), rel=2e-3)
    assert grad_M[0, 0].item() == pytest.approx(-0.75 * lead, rel=0.1) and grad_Q.isfinite().all()


@both
@every_dtype
def test_a_tiny_error_keeps_its_digits(ops, dtype, device):
    M, Q, y = one([14, 0, 0, 0], np.eye(4), 0, device, dtype)
    union = 3 * stats.norm.sf(14 / math.sqrt(2))
    # The later margins' share rests on draws too rare to meet, so only its order is known.
    assert union / 3.001 < ops.error_probability(M, Q, y, seed=0).item() < 3 * union


@pytest.mark.parametrize("points", [1, 7, 64])
def test_the_estimate_is_unbiased_with_independent_rows(points, device):
    random, rows = Random(device, torch.float32), 8000
    M, Q = random.gaussians(1, 5)
    y = M.argmax(1)
    copies = M.expand(rows, 5), Q.expand(rows, 5, 5), y.expand(rows)
    errors = wg.error_probability(*copies, points=points, seed=1).double().cpu()
    assert errors.min() >= 0 and errors.max() <= 1
    gap = errors.mean() - by_scipy(M.double(), Q.double(), y)
    assert gap.abs() < 4 * errors.std() / rows**0.5 + 2e-5
    assert torch.corrcoef(torch.stack([errors[1:], errors[:-1]]))[0, 1].abs() < 4 / rows**0.5


@every_dtype
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("rows", "classes", "points"), [(70, 2, 5), (9, 3, 1), (33, 10, 50), (2, 33, 17), (1, 130, 8)]
)
def test_matches_the_reference(name, rows, classes, points, dtype, device):
    random = Random(device, dtype)
    (M, Q), target = random.gaussians(rows, classes), random.labels(rows, classes)
    M[torch.arange(rows), target] += 3
    ours, theirs = (
        lambda *t, ops=ops: (getattr(ops, name)(*t, target, points=points, seed=-5),)
        for ops in (wg, wg.reference)
    )
    assert_near(values_and_gradients(ours, [M, Q]), values_and_gradients(theirs, doubled([M, Q])))


@both
def test_seeds(ops, device):
    random = Random(device)
    problem = *random.gaussians(3, 4), random.labels(3, 4)
    given = ops.error_probability(*problem, seed=7)
    assert torch.equal(given, ops.error_probability(*problem, seed=torch.tensor(7)))
    assert not torch.equal(given, ops.error_probability(*problem, seed=7 + 2**63))
    torch.manual_seed(0)
    first, second = (ops.error_probability(*problem) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(first, ops.error_probability(*problem)) and not torch.equal(first, second)


@both
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("classes", [2, 4])
def test_bad_values_give_nan_in_their_own_row(ops, name, classes, device):
    M, Q = Random(device, torch.float32).gaussians(8, classes)
    M[0, 0] = M[1, -1] = Q[2, 0, 0] = Q[3, -1, -2] = math.nan
    Q[4, 1, 1] = -1
    Q[5, 0, 1] = Q[5, 1, 0] = 100
    Q[6, 0, 0] = math.inf
    target = torch.zeros(8, dtype=torch.long, device=device)
    results = values_and_gradients(lambda *t: (getattr(ops, name)(*t, target),), [M, Q])
    for tensor in results:
        assert tensor.reshape(8, -1).isnan().any(1).tolist() == [True] * 7 + [False]


@pytest.mark.parametrize("label", [-1, 3, 2**40])
def test_a_label_out_of_range(label, device):
    problem = *Random(device).gaussians(2, 3), torch.tensor([0, label], device=device)
    assert wg.reference.error_probability(*problem).isnan().tolist() == [False, True]
    if device.type == "cuda":
        assert wg.error_probability(*problem).isnan().tolist() == [False, True]
    else:
        with pytest.raises(ValueError, match=f"label {label}, .* from 0 to 2"):
            wg.error_probability(*problem)


@both
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)], ids=str)
def test_leading_dimensions_and_small_labels(ops, name, batch, device):
    random, rows, function = Random(device), math.prod(batch), getattr(ops, name)
    (M, Q), y = random.gaussians(rows, 3), random.labels(rows, 3)
    result, *_ = values_and_gradients(
        lambda *t: (function(*t, y.reshape(batch).to(torch.uint8), seed=0),),
        [M.reshape(*batch, 3), Q.reshape(*batch, 3, 3)],
    )
    assert torch.equal(result, function(M, Q, y, seed=0).reshape(batch))


@every_dtype
@pytest.mark.parametrize("name", NAMES)
def test_the_libraries_factorise_a_large_Q_and_the_kernel_takes_the_rest(
    name, dtype, device, monkeypatch
):
    random, classes = Random(device, dtype), 130
    (M, Q), target = random.gaussians(5, classes), random.labels(5, classes)
    M[torch.arange(5), target] += 3
    Q[1], Q[2, 0, 0] = 0, -1  # singular, and invalid
    monkeypatch.setitem(factored.LIBRARY_CLASSES, device.type, classes)
    monkeypatch.setitem(factored._GROUP_ENTRIES, device.type, 2 * classes**2)

    def results():
        return values_and_gradients(lambda *t: (getattr(wg, name)(*t, target, seed=1),), [M, Q])

    with profile(activities=[ProfilerActivity.CPU]) as trace:
        found = results()
    assert sum(e.name.endswith("::factored_error_probability") for e in trace.events()) == 3
    monkeypatch.setitem(factored.LIBRARY_CLASSES, device.type, math.inf)
    expected = results()
    assert all(t[2].isnan().all() for t in found)
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours[1], theirs[1])
        assert_near([ours[[0, 3, 4]]], [theirs[[0, 3, 4]]])


@both
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(
    ("dtype", "variance"),
    [
        (torch.float32, 1e-20),
        (torch.float32, 1e-30),
        (torch.float64, 1e-60),
        (torch.float64, 1e-300),
    ],
)
def test_a_tiny_covariance_decides_each_row_and_has_no_gradient(
    ops, classes, dtype, variance, device
):
    M = Random(device).normal(17, classes).to(dtype).requires_grad_()
    Q = torch.diag_embed(torch.full_like(M, variance)).requires_grad_()
    target = torch.arange(17, device=device) % classes
    error = ops.error_probability(M, Q, target, seed=1)
    assert torch.equal(error, (M.argmax(1) != target).to(dtype))
    assert not any(gradient.any() for gradient in torch.autograd.grad(error.sum(), (M, Q)))


@both
def test_the_log_has_its_gradient_under_a_tiny_covariance(ops, device):
    """Far behind, log P is -gap² / 2v, where v is the margin's variance."""
    M = torch.tensor([[0.0, 3.0]], dtype=torch.float64, device=device, requires_grad=True)
    Q, target = torch.diag_embed(torch.full_like(M, 1e-30)), torch.tensor([0], device=device)
    ops.log_correct_probability(M, Q, target).backward()
    assert M.grad[0].tolist() == pytest.approx([1.5e30, -1.5e30])


@both
@pytest.mark.parametrize(("classes", "full"), [(2, True), (4, True), (4, False), (5, True)])
@pytest.mark.parametrize("variance", [1e-11, 1e-16, 1e-22, 1e-28])
def test_the_gradient_by_a_tiny_covariance_is_right_or_shortened(
    ops, classes, full, variance, device, monkeypatch
):
    """One rival is 3 ahead, so log P is -9 / 2v, where v is the variance of that margin."""
    monkeypatch.setitem(factored.LIBRARY_CLASSES, device.type, 5)
    M = torch.full((1, classes), -9.0, device=device)
    M[0, :2] = M.new_tensor([0, 3])
    D = torch.full_like(M, variance)
    M, Q = leaves([M, torch.diag_embed(D) if full else D])
    result = ops.log_correct_probability(M, Q, torch.tensor([0], device=device))
    result.backward()
    assert result.item() == pytest.approx(-2.25 / variance, rel=1e-4)
    assert M.grad[0, :2].tolist() == pytest.approx([1.5 / variance, -1.5 / variance], rel=1e-3)
    slope = min(1.125 / variance**2, torch.finfo(M.dtype).max / 256)
    expected = torch.zeros_like(Q[0])
    if full:
        expected[:2, :2] = slope * M.new_tensor([[1, -1], [-1, 1]])
    else:
        expected[:2] = slope
    assert_near([Q.grad[0]], [expected], 1e-3)
