"""The softmax of correlated logits. Its gradients estimate the true ones, so draws test them."""

import math

import pytest
import torch
from op_cases import Random, assert_near, both, every_dtype, leaves, values_and_gradients
from torch.nn import functional

import widegauss as wg

FORMS = {"full": wg.LowRank.dense, "low rank": lambda Q: Q}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def problem(classes, rank, shared, own):
    random = Random("cpu", torch.float32, classes)
    factor = random.normal(classes, rank) * (shared / rank) ** 0.5
    return 2 * random.normal(classes), wg.LowRank(factor, torch.full((classes,), float(own)))


def draws(M, Q, count):
    random = Random("cpu", torch.float32, 1)
    noise = random.normal(count // 2, Q.factor.shape[1]) @ Q.factor.T
    noise = noise + Q.diagonal.sqrt() * random.normal(count // 2, len(M))
    return M + torch.cat([noise, -noise])


def relative_gap(found, expected):
    return float((found.cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("classes", "rank", "shared", "own"), [(10, 2, 9, 0), (100, 8, 0.5, 0.5), (100, 100, 4, 1)]
)
def test_the_loss_and_its_gradients(classes, rank, shared, own, device):
    M, Q = problem(classes, rank, shared, own)
    logits = draws(M, Q, 40_000)
    p = logits.softmax(1)
    by_mean = p.mean(0) - functional.one_hot(torch.tensor(0), classes)
    by_covariance = (p.mean(0).diag() - p.T @ p / len(p)) / 2
    expected = {
        (Q.dense(),): [by_mean, by_covariance],
        Q: [by_mean, 2 * by_covariance @ Q.factor, by_covariance.diag()],
    }
    for spread, gradients in expected.items():
        mean, *spread = inputs = leaves([t.to(device) for t in (M, *spread)])
        D = spread[0] if len(spread) == 1 else wg.LowRank(*spread)
        loss = wg.expected_cross_entropy(mean, D, torch.tensor(0, device=device))
        assert loss.item() == pytest.approx(float(logits.logsumexp(1).mean() - M[0]), abs=0.05)
        assert max(map(relative_gap, torch.autograd.grad(loss, inputs), gradients)) < 0.2


@every_form
def test_training_cannot_fit_the_points(form):
    """The factor may turn any way, at a fixed size. The loss must stay that of real draws."""
    M, own, label = torch.zeros(60), torch.full((60,), 1e-3), torch.tensor(0)
    M[0], free = 6, Random("cpu", torch.float32).normal(60, 24).requires_grad_()
    optimiser = torch.optim.Adam([free], lr=0.05)
    for _ in range(120):
        Q = wg.LowRank(2 * functional.normalize(free - free.mean(0)), own)
        loss = wg.expected_cross_entropy(M, form(Q), label)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    true = draws(M, Q, 20_000).logsumexp(1).mean() - M[0]
    assert loss.item() == pytest.approx(true.item(), abs=0.06)


@every_form
@pytest.mark.parametrize("lead", [15, 40])
def test_a_small_loss_keeps_its_digits(lead, form, device):
    """All the noise lies in one direction, so a fine grid gives the loss."""
    M, factor = torch.tensor([[0.0, -lead, -lead - 3], [2, -3, -2]], device=device)
    z = torch.linspace(-14, 14, 2001, dtype=torch.float64, device=device)
    leads = M[1:] + (factor[1:] - factor[0]) * z[:, None]
    expected = leads.exp().sum(1).log1p() @ (-z * z / 2).softmax(0)
    Q = form(wg.LowRank(factor[:, None], torch.zeros_like(M)))
    loss = wg.expected_cross_entropy(M, Q, torch.tensor(0, device=device))
    assert loss.item() == pytest.approx(expected.item(), rel=0.05, abs=0)


@pytest.mark.parametrize("variance", [2, 9, 50])
@pytest.mark.parametrize("classes", [5, 100])
def test_rare_classes_have_the_right_size(classes, variance, device):
    """With a factor of rank 2, a grid gives every probability."""
    M, Q = problem(classes, 2, variance, 0)
    M[1] = -30
    z = torch.cartesian_prod(*[torch.linspace(-9, 9, 161, dtype=torch.float64)] * 2)
    expected = (-z.square().sum(1) / 2).softmax(0) @ (M + z @ Q.factor.double().T).softmax(1)
    p = wg.class_probabilities(M.to(device), Q.dense().to(device), "softmax")
    assert expected.min() < 1e-3 and (p.cpu() / expected).log().abs().max() < 0.15


@pytest.mark.parametrize(
    ("link", "classes", "rank", "own"),
    [("argmax", 100, 8, 1e-3), ("argmax", 400, 4, 0.1), ("softmax", 400, 32, 1)],
)
@every_form
def test_the_log_loss_of_many_classes(form, link, classes, rank, own, device):
    M, Q = problem(classes, rank, 4, own)
    logits = draws(M, Q, 40_000)
    wins = logits.argmax(1).bincount(minlength=classes) / len(logits)
    true = wins if link == "argmax" else logits.softmax(1).mean(0)
    p = wg.class_probabilities(
        M.to(device), form(wg.LowRank(*(t.to(device) for t in Q))), link
    ).cpu()
    assert (torch.xlogy(true, true) - true * p.log()).sum() < 0.02
    assert (p / true)[true > 5e-4].min() > 0.05


@pytest.mark.parametrize(
    ("link", "classes", "tolerance"),
    [("softmax", 10, 0.05), ("softmax", 300, 0.1), ("argmax", 70, 0.2)],
)
@every_form
def test_the_gradient_of_a_probability(form, link, classes, tolerance, device):
    """A part that all logits share changes nothing, so the integral over variances is exact."""
    random = Random(device)
    M, D = 2 * random.normal(classes), random.positive(classes)

    def of_the_leader(M, Q):
        return (wg.class_probabilities(M, Q, link)[M.argmax()].log(),)

    shared = torch.ones_like(M)[:, None]
    found = values_and_gradients(lambda M, D: of_the_leader(M, form(wg.LowRank(shared, D))), [M, D])
    expected = values_and_gradients(of_the_leader, [M, D])
    assert max(map(relative_gap, found, (t.cpu() for t in expected))) < tolerance


@both
@every_form
def test_second_derivatives(ops, form, device):
    random = Random(device)
    inputs, label = (random.normal(4), random.positive(4)), random.labels(1, 4)[0]

    def hessian(covariance):
        def loss(M, D):
            return ops.expected_cross_entropy(M, covariance(D), label, points=4096)

        return [block for row in torch.autograd.functional.hessian(loss, inputs) for block in row]

    found = hessian(lambda D: form(wg.LowRank(torch.ones_like(D)[:, None], D)))
    assert_near(found, hessian(lambda D: D), 0.05)


@every_dtype
@pytest.mark.parametrize(
    ("classes", "rank", "points"), [(45, 45, 600), (300, 5, 70), (300, 300, 9)]
)
def test_the_kernels_match_their_twins(classes, rank, points, dtype, device):
    """Several tiles of points, and sizes that fill no vector."""
    random = Random(device, dtype)
    inputs = [random.normal(2, classes), random.normal(2, classes, rank) / rank**0.5]
    inputs, labels = [*inputs, random.positive(2, classes)], random.labels(2, classes)

    def run(ops):
        def function(M, *fields):
            Q = wg.LowRank(*fields).dense() if rank == classes else wg.LowRank(*fields)
            p = ops.class_probabilities(M, Q, "softmax", points=points)
            return p, ops.expected_cross_entropy(M, Q, labels, points=points)

        return values_and_gradients(function, inputs)

    assert_near(run(wg), run(wg.reference))


def test_classes_that_share_a_row_of_normals_are_independent(device):
    """With 4,096 pairs, every 512th class does."""
    M, live = torch.full((1100,), -math.inf, device=device), [5, 517, 1029]
    M[live], D = M.new_tensor([0, 1, 2]), torch.full_like(M, 4)
    Q = wg.LowRank(M.new_zeros(1100, 1), D)
    for link in ("softmax", "argmax"):
        p = wg.class_probabilities(M, Q, link, points=8192)
        assert_near([p], [wg.class_probabilities(M, D, link)], 0.03)


@both
def test_a_matrix_that_is_no_covariance_gives_nan(ops, device):
    M, Q = Random(device, torch.float32).gaussians(4, 5)
    Q[0, 1, 2] = Q[0, 2, 1] = 50
    Q[1, 3, 0], Q[2, 4, 4] = math.nan, math.inf
    loss = ops.expected_cross_entropy(M, Q, torch.zeros(4, dtype=torch.long, device=device))
    assert loss.isnan().tolist() == [True, True, True, False]
    assert ops.class_probabilities(M, Q, "softmax").isnan().sum(1).tolist() == [5, 5, 5, 0]
