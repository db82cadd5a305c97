"""The softmax of independent logits, against sums on fine grids that share nothing with it."""

import math

import pytest
import torch
from op_cases import Random, assert_near, both, every_dtype, leaves, values_and_gradients

import widegauss as wg

VARIANCES = {
    "small": lambda u: 0.1 * u,
    "near 1": lambda u: 0.5 + u,
    "100": lambda u: 100 + 0 * u,
    "0 to 100": lambda u: 100 * u**6,
}


def on_grids(M, D):
    """E[softmax] and E[logsumexp] of one row, from the true Gumbel distribution."""
    sigma = D.sqrt()
    start, end = (float((M + reach * sigma).detach().max()) for reach in (-13, 8))
    t = torch.arange(start - 5, end + 25, 0.4, dtype=torch.float64)
    below, density = [], []
    for mean, deviation in zip(M, sigma, strict=True):
        z = torch.arange(-14, 14, min(0.5, 0.4 / deviation.item()), dtype=torch.float64)
        weights = (-z * z / 2).softmax(0)
        rate = (mean + deviation * z - t[:, None]).clamp(max=6).exp()
        below.append((-rate).exp() @ weights)
        density.append(rate * (-rate).exp() @ weights)
    below, density = torch.stack(below), torch.stack(density)
    largest = t[0] - 0.2 + 0.4 * (1 - below.prod(0)).sum()
    return 0.4 * (density / below * below.prod(0)).sum(1), largest - 0.5772156649015329


def logits(classes, variances, spread=3):
    random = Random("cpu", seed=classes)
    return spread * random.normal(classes), VARIANCES[variances](random.positive(classes) - 0.2)


@every_dtype
@pytest.mark.parametrize("variances", VARIANCES)
@pytest.mark.parametrize("classes", [3, 12, 40])
def test_the_loss_and_every_log_probability(classes, variances, dtype, device):
    M, D = logits(classes, variances)
    p, logsumexp = on_grids(M, D)
    mean, variance = M.to(device, dtype), D.to(device, dtype)
    labels = torch.arange(classes, device=device)
    losses = wg.expected_cross_entropy(mean.expand(classes, -1), variance, labels)
    assert (losses.cpu() - (logsumexp - M)).abs().max() < 1e-3
    assert (wg.class_probabilities(mean, variance, "softmax").cpu() / p).log().abs().max() < 0.01


@every_dtype
@pytest.mark.parametrize("variances", VARIANCES)
def test_their_gradients(variances, dtype, device):
    M, D = logits(6, variances, spread=2)
    label = M.argmax()

    def exact(M, D):
        p, logsumexp = on_grids(M, D)
        return logsumexp - M[label], p.log()

    def ours(M, D):
        loss = wg.expected_cross_entropy(M, D, label.to(device))
        return loss, wg.class_probabilities(M, D, "softmax").log()

    for part in (0, 1):
        found = values_and_gradients(
            lambda *t, i=part: ours(*t)[i : i + 1], [t.to(device, dtype) for t in (M, D)]
        )
        expected = values_and_gradients(lambda *t, i=part: exact(*t)[i : i + 1], [M, D])
        assert_near([t.cpu() for t in found], expected, 0.01)


@both
@pytest.mark.parametrize(
    ("lead", "own", "rival"), [(20, 1, 1), (40, 0, 9), (60, 100, 0), (30, 25, 25)]
)
def test_a_small_loss_and_a_rare_class_keep_their_digits(ops, lead, own, rival, device):
    z = torch.linspace(-14, 14, 4001, dtype=torch.float64)
    weights, margin = (-z * z / 2).softmax(0), (own + rival) ** 0.5 * z - lead
    M = torch.tensor([0, -lead, -math.inf], device=device)
    D = torch.tensor([own, rival, 1.0], device=device)
    loss = ops.expected_cross_entropy(M, D, torch.tensor(0, device=device))
    assert loss.item() == pytest.approx(float(margin.exp().log1p() @ weights), rel=0.01, abs=0)
    p = ops.class_probabilities(M, D, "softmax")[1]
    assert p.item() == pytest.approx(float(margin.sigmoid() @ weights), rel=0.01, abs=0)


def test_a_vocabulary(device):
    """The rivals' exponentials sum to their mean, which leaves an integral in one dimension."""
    M, D = torch.zeros(50_257, device=device), torch.ones(50_257, device=device)
    M[0], D[0] = 10, 4
    z = torch.linspace(-8, 8, 161, dtype=torch.float64)
    weights, margin = (-z * z / 2).softmax(0), math.log(len(M) - 1) + 0.5 - 10 - 2 * z
    loss = wg.expected_cross_entropy(M, D, torch.tensor(0, device=device))
    assert loss.item() == pytest.approx(float(margin.exp().log1p() @ weights), abs=3e-4)
    p = wg.class_probabilities(M, D, "softmax")
    assert p[0].item() == pytest.approx(float((-margin).sigmoid() @ weights), abs=1e-4)


@every_dtype
@pytest.mark.parametrize("variances", VARIANCES)
@pytest.mark.parametrize("classes", [3, 300])
def test_the_chance_to_lead_is_the_chance_to_be_correct(classes, variances, dtype, device):
    M, D = (t.to(device) for t in logits(classes, variances, spread=1))
    labels = torch.arange(0, classes, classes // 30 + 1, device=device)
    rows = [t.expand(len(labels), -1) for t in (M, D)]
    expected = wg.log_correct_probability(*rows, labels, points=256)
    found = wg.class_probabilities(M.to(dtype), D.to(dtype)).log()[labels]
    assert ((found - expected).abs() * (expected > -60)).max() < 0.005


@pytest.mark.parametrize("link", ["softmax", "argmax"])
def test_quiet_classes_beside_a_very_noisy_one(link, device):
    """That one wins or loses outright, and the others share what it leaves."""
    M, D = torch.tensor([[0.0, 1, -1, 300], [1, 1, 1, 1e6]], device=device)
    left = torch.special.ndtr(torch.tensor(-0.3, device=device))
    expected = left * wg.class_probabilities(M[:3], D[:3], link)
    assert_near([wg.class_probabilities(M, D, link)[:3]], [expected], 2e-3)


@every_dtype
@pytest.mark.parametrize("link", ["softmax", "argmax"])
def test_the_kernels_match_their_twins_over_several_batches_of_classes(link, dtype, device):
    random = Random(device, dtype)
    inputs, labels = [random.normal(2, 301), 9 * random.positive(2, 301)], random.labels(2, 301)

    def run(ops):
        return values_and_gradients(
            lambda *t: (ops.class_probabilities(*t, link), ops.expected_cross_entropy(*t, labels)),
            inputs,
        )

    assert_near(run(wg), run(wg.reference))


def test_an_ignored_row_is_never_read(device):
    M, D = leaves(torch.full((2, 2, 5), math.nan, device=device))
    loss = wg.expected_cross_entropy(M, D, torch.tensor([-100, 1], device=device))
    for tensor in (loss[:, None], *torch.autograd.grad(loss.sum(), (M, D))):
        assert (tensor[0] == 0).all() and tensor[1].isnan().all()
