import math

import exact_moments
import pytest
import torch
from op_cases import Random, assert_near, both, leaves
from torch.nn import functional

import widegauss as wg


def sampled_cross_entropy(M, Q, target, draws=100_000):
    """With antithetic pairs, the part of the loss that is linear has no sampling error."""
    noise = Random("cpu", seed=1).normal(draws // 2, M.shape[1]) @ torch.linalg.cholesky(Q).mT
    logits = M[:, None] + torch.cat([noise, -noise], 1)
    return logits.logsumexp(2).mean(1) - M.gather(1, target[:, None])[:, 0]


def test_the_gaussian_loss_is_the_average_over_the_outputs(device):
    random = Random(device)
    (M, Q), target, noise_var = random.gaussians(4, 3), random.normal(4, 3), random.positive(3)
    D = Q.diagonal(dim1=1, dim2=2)
    # The loss is quadratic, so two points at one deviation give its expectation.
    points = torch.stack([M - D.sqrt(), M + D.sqrt()])
    expected = -torch.distributions.Normal(points, noise_var.sqrt()).log_prob(target).mean(0).sum(1)
    for spread in (D, Q):
        assert_near([wg.expected_gaussian_nll(M, spread, target, noise_var)], [expected])


def test_one_output_takes_a_flat_target_and_never_broadcasts_it():
    M, target = torch.zeros(3, 1), torch.tensor([0, 1, 2])
    expected = 0.5 * math.log(2 * math.pi) + torch.tensor([1, 2, 5]) / 2
    torch.testing.assert_close(wg.expected_gaussian_nll(M, 1.0, target, 1.0), expected)


@both
@pytest.mark.parametrize("classes", [2, 3, 37])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_with_no_variance_it_is_torchs_cross_entropy(ops, classes, smoothing, device):
    random = Random(device)
    M, labels = 5 * random.normal(6, classes), random.labels(6, classes)
    labels[2] = -100
    for target in (labels, random.normal(6, classes).softmax(1)):
        expected = functional.cross_entropy(M, target, reduction="none", label_smoothing=smoothing)
        for D in (0.0, M.new_zeros(6, classes, classes)):
            found = ops.expected_cross_entropy(M, D, target, label_smoothing=smoothing)
            assert_near([found], [expected])


@both
def test_two_classes_are_exact(ops, device):
    M = torch.tensor([0.5, -1.0], dtype=torch.float64, device=device)
    Q, target = M.new_tensor([[9.0, -2.0], [-2.0, 3.0]]), torch.tensor(0, device=device)
    for spread, variance in [(Q, 16), (Q.diagonal(), 12)]:
        expected = exact_moments.by_quadrature("softplus", -1.5, variance)[0]
        found = ops.expected_cross_entropy(M, spread, target).item()
        assert found == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("classes", [3, 10, 33])
@pytest.mark.parametrize(("scale", "tolerance"), [(0.1, 0.002), (1, 0.01), (4, 0.02), (25, 0.06)])
def test_it_is_close_to_sampling(classes, scale, tolerance):
    random = Random("cpu")
    (M, Q), target = random.gaussians(6, classes), random.labels(6, classes)
    M, Q = 2 * M, scale * Q
    D = Q.diagonal(dim1=1, dim2=2)
    for spread, covariance in [(Q, Q), (D, torch.diag_embed(D))]:
        expected = sampled_cross_entropy(M, covariance, target, 40_000)
        assert_near([wg.expected_cross_entropy(M, spread, target)], [expected], tolerance)


@pytest.mark.parametrize(
    ("classes", "lead", "own", "rivals"),
    [(600, 15, 0.01, 20), (200, 10, 2, 9), (300, 40, 100, 1e-4), (40, 12, 1, 1)],
    ids=["many noisy rivals", "all noisy", "a noisy label's far tail", "a small loss"],
)
def test_many_classes_behind_the_label(classes, lead, own, rivals):
    """Given the rivals' draws, the mean over the label's noise is a sum on a fine grid."""
    best = (rivals**0.5 * Random("cpu").normal(4000, classes - 1)).logsumexp(1, keepdim=True)
    z = torch.linspace(-9, 9, 181, dtype=torch.float64)
    losses = functional.softplus(best - lead - own**0.5 * z) @ (-z * z / 2).softmax(0)
    M, D = torch.zeros(classes), torch.full((classes,), float(rivals))
    M[7], D[7] = lead, own
    for spread in (D, torch.diag(D) + 3):  # a shift that all logits share changes nothing
        found = wg.expected_cross_entropy(M, spread, torch.tensor(7))
        assert found.item() == pytest.approx(losses.mean().item(), rel=0.06)


def test_a_covariance_of_low_rank():
    random = Random("cpu")
    M, root, target = random.normal(3, 50), 3 * random.normal(3, 50, 2), random.labels(3, 50)
    (ours,), (theirs,) = leaves([root]), leaves([root])
    found = wg.expected_cross_entropy(M, ours @ ours.mT, target)
    noise = random.normal(10_000, 2) @ theirs.mT
    logits = M[:, None] + torch.cat([noise, -noise], 1)
    expected = logits.logsumexp(2).mean(1) - M.gather(1, target[:, None])[:, 0]
    (found.sum() + expected.sum()).backward()
    assert_near([found], [expected], 0.01)
    by_scale = [(t.grad * root).sum((1, 2)) for t in (ours, theirs)]
    assert_near(by_scale[:1], by_scale[1:], 0.02)


@both
@pytest.mark.parametrize(
    ("classes", "rank", "scale"), [(2, 1, 1), (3, 7, 1), (10, 0, 1), (40, 3, 0), (40, 20, 1)]
)
def test_a_factor_and_a_diagonal(ops, classes, rank, scale, device):
    random = Random("cpu")
    M, target = 2 * random.normal(4, classes), random.labels(4, classes)
    factor = random.normal(4, classes, rank) / max(rank, 1) ** 0.5
    M[0, target[0] - 1], M[1, target[1] - 1], factor[..., 1:2] = -math.inf, -1e9, 0
    Q = wg.LowRank(factor, scale * random.positive(4, classes))
    expected = sampled_cross_entropy(M, Q.dense() + 1e-9 * torch.eye(classes), target, 20_000)
    inputs = leaves([t.to(device).unflatten(0, (2, 2)) for t in (M, *Q)])
    found = ops.expected_cross_entropy(
        inputs[0], wg.LowRank(*inputs[1:]), target.to(device).view(2, 2)
    )
    assert_near([found.flatten().cpu()], [expected], 0.01)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(found.sum(), inputs))


def test_the_gaussian_loss_of_a_factor_and_a_diagonal(device):
    random = Random(device)
    M, Q = random.normal(4, 3), wg.LowRank(random.normal(4, 3, 2), random.positive(4, 3))
    found, expected = (wg.expected_gaussian_nll(M, D, M.flip(0), 0.5) for D in (Q, Q.dense()))
    assert_near([found], [expected])


def test_errors_name_the_field_of_a_low_rank():
    M, factor, labels = torch.ones(4, 3), torch.ones(4, 3, 2), torch.zeros(4, dtype=torch.long)
    for fields, error, message in [
        ((M, M), ValueError, r"D.factor has shape \(4, 3\), but M calls for \(4, 3, rank\)"),
        ((factor, M[:2]), ValueError, r"D.diagonal has shape \(2, 3\)"),
        ((factor.double(), M), TypeError, "D.factor has dtype torch.float64"),
        ((factor, M.to("meta")), ValueError, "D.diagonal is on meta"),
        ((None, M), TypeError, "D.factor is a NoneType"),
    ]:
        with pytest.raises(error, match=message):
            wg.expected_cross_entropy(M, wg.LowRank(*fields), labels)
    for op in (wg.error_probability, wg.log_correct_probability):
        with pytest.raises(TypeError, match=r"Q.dense\(\)"):
            op(M, wg.LowRank(factor, M), labels)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_with_no_variance_the_gradient_by_it_is_half_the_hessian(dtype, device):
    M, target = Random(device, dtype).normal(4, 5), torch.arange(4, device=device)
    p = M.softmax(1)
    half = (torch.diag_embed(p) - p[:, :, None] * p[:, None]) / 2
    for expected in (half, half.diagonal(0, 1, 2)):
        (spread,) = leaves([torch.zeros_like(expected)])
        wg.expected_cross_entropy(M, spread, target).sum().backward()
        assert_near([spread.grad], [expected], 0.01)


@both
def test_ignored_rows_masked_classes_and_huge_logits(ops, device):
    M = torch.tensor([[1.0, 2, 3, 0], [1, 2, 3, -math.inf], [1e6, 0, -1e6, 0]], device=device)
    M, D = leaves([M, torch.ones_like(M)])
    target = torch.tensor([1, 0, 0], device=device)
    loss = ops.expected_cross_entropy(M, D, target, ignore_index=1)
    others = ops.expected_cross_entropy(M[1, :3], 1.0, target[1])
    assert loss.tolist() == pytest.approx([0, others.item(), 0])
    for gradient in torch.autograd.grad(loss.sum(), [M, D]):
        assert gradient.isfinite().all() and (gradient[0] == 0).all() and gradient[1, 0] != 0


@both
def test_a_negative_variance_gives_nan(ops):
    M, D = torch.zeros(2, 2), torch.tensor([[2, -1.0], [1, 1]])
    for spread in (D, torch.diag_embed(D), wg.LowRank(torch.ones(2, 2, 3), D)):
        assert ops.expected_gaussian_nll(M, spread, M, 1.0).isnan().tolist() == [True, False]
        assert ops.expected_cross_entropy(M, spread, M + 0.5).isnan().tolist() == [True, False]


def test_a_bad_label_gives_nan_where_it_cannot_raise():
    mapped = torch.vmap(wg.expected_cross_entropy, (0, None, 0))
    assert mapped(torch.zeros(2, 3), 1.0, torch.tensor([3, 2])).isnan().tolist() == [True, False]


@both
def test_errors_name_the_argument(ops):
    M, labels = torch.zeros(4, 3), torch.zeros(4, dtype=torch.long)
    entropy, nll = ops.expected_cross_entropy, ops.expected_gaussian_nll
    for call, message in [
        (lambda: entropy(M, 1, labels + 3), "the label 3, but with 3 classes"),
        (lambda: entropy(M, 1, labels[:, None]), r"target has shape \(4, 1\)"),
        (lambda: entropy(M, 1, labels.float()), "labels of an integer dtype"),
        (lambda: entropy(M, 1, labels, label_smoothing=2), "label_smoothing is 2"),
        (lambda: entropy(M[:, :1], 1, labels), "at least two classes"),
        (lambda: entropy(M, torch.ones(4, 3, 2), labels), r"D has shape \(4, 3, 2\)"),
        (lambda: nll(M, 1, labels, 1), r"target has shape \(4,\)"),
        (lambda: nll(M, 1, M, 0), "noise_var is 0"),
        (lambda: nll(M, 1, M, torch.ones(4)), "noise_var has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
