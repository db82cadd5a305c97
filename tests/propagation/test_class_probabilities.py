"""`class_probabilities` and `predict_proba`, against closed forms and draws."""

import pytest
import torch
from tasks import blobs, small_cnn, trained
from torch import nn
from torch.nn import functional as F

import widegauss as wg

LINKS = ["argmax", "softmax"]


def gaussian(rows, q, device, rank=None):
    """M, Q, and a square root of Q."""
    M = torch.randn(rows, q, dtype=torch.float64, device=device)
    root = torch.randn(rows, q, rank or q, dtype=torch.float64, device=device) / (rank or q) ** 0.5
    return M, root @ root.mT, root


def by_drawing(M, root, link, draws=40_000):
    normals = torch.randn(root.shape[2], draws, dtype=M.dtype, device=M.device)
    logits = (M[..., None] + root @ normals).mT
    shares = logits.softmax(2) if link == "softmax" else F.one_hot(logits.argmax(2), M.shape[1])
    return shares.double().mean(1)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("q", "rank"), [(2, 2), (10, 10), (6, 2), (70, 140)])
def test_a_full_covariance(q, rank, link, device):
    M, Q, root = gaussian(2, q, device, rank)
    with torch.device("meta"):  # no tensor may be made on the default device
        p = wg.class_probabilities(M.float(), Q.float(), link)
    assert p.dtype == torch.float32
    torch.testing.assert_close(p.double(), by_drawing(M, root, link), rtol=0, atol=0.012)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("q", [2, 5, 70])
def test_independent_logits(q, link, device):
    M, _, _ = gaussian(2, q, device)
    std = 0.2 + 2 * torch.rand_like(M)
    expected = by_drawing(M, torch.diag_embed(std), link)
    torch.testing.assert_close(wg.class_probabilities(M, std**2, link), expected, rtol=0, atol=0.01)


def test_two_classes_have_a_closed_form(device):
    M, Q, _ = gaussian(6, 2, device)
    spread = (Q[:, 0, 0] + Q[:, 1, 1] - 2 * Q[:, 0, 1]).sqrt()
    p = wg.class_probabilities(M.view(2, 3, 2), Q.view(2, 3, 2, 2))
    torch.testing.assert_close(
        p[..., 0].flatten(), torch.special.ndtr((M[:, 0] - M[:, 1]) / spread)
    )


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("q", "full"), [(2, True), (4, True), (4, False), (70, True), (300, False)]
)
@pytest.mark.parametrize("variance", [0.0, 1e-12, 1.0, 1e8])
def test_logs_and_their_gradients_are_finite_and_rows_sum_to_one(variance, q, full, link, device):
    M = (1000 * torch.randn(2, q, device=device)).requires_grad_()
    D = torch.full_like(M, variance).requires_grad_()
    p = wg.class_probabilities(M, torch.diag_embed(D) if full else D, link, points=32)
    torch.testing.assert_close(p.sum(1), p.new_ones(2))
    gradients = torch.autograd.grad(p.log()[:, 0].sum(), (M, D))
    assert all(tensor.isfinite().all() for tensor in (p.log(), *gradients))


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
def test_with_no_variance(shape, device):
    M, Q = torch.tensor([2.0, 2.0, 1.0], device=device), torch.zeros(shape, device=device)
    torch.testing.assert_close(wg.class_probabilities(M, Q), M.new_tensor([0.5, 0.5, 0.0]))
    torch.testing.assert_close(wg.class_probabilities(M, Q, "softmax"), M.softmax(0))


@pytest.mark.parametrize("link", LINKS)
def test_a_masked_class_leaves_the_others_alone(link, device):
    M, Q, root = gaussian(2, 4, device)
    M[:, 1] = -torch.inf
    p = wg.class_probabilities(M, Q, link)
    torch.testing.assert_close(p, by_drawing(M, root, link), rtol=0, atol=0.012)


@pytest.mark.parametrize(("q", "link"), [(4, "argmax"), (4, "softmax"), (66, "argmax")])
def test_gradients(q, link, device):
    M, _, root = gaussian(1, q, device, 2 * q)
    assert torch.autograd.gradcheck(
        lambda M, root: wg.class_probabilities(M, root @ root.mT, link, points=16),
        (M.requires_grad_(), root.requires_grad_()),
        fast_mode=True,
    )


@pytest.mark.parametrize("link", LINKS)
def test_bad_input(link, device):
    M, Q, _ = gaussian(3, 4, device)
    M[0, 0], Q[1] = torch.nan, -Q[1]
    for covariance in Q, Q.diagonal(0, 1, 2):
        assert wg.class_probabilities(M, covariance, link).isnan().sum(1).tolist() == [4, 4, 0]
    assert wg.class_probabilities(M[:0], Q[:0], link).shape == (0, 4)
    with pytest.raises(ValueError, match="Q has shape"):
        wg.class_probabilities(M, Q[:, :3], link)
    with pytest.raises(ValueError, match="link is 'probit'"):
        wg.class_probabilities(M, Q, "probit")


def test_predict_proba_agrees_with_votes(device):
    net, x, _ = trained(width=200, epochs=1, device=device)
    votes = net.votes(x[:20], draws=4000, seed=0)
    p = net.predict_proba(x[:20].cpu().numpy())
    assert (p - votes).abs().max() < 0.035 and (votes.amax(1) < 0.9).any()
    assert net.predict_proba(x[:0], covariance="diagonal").shape == (0, 3)


def test_predict_proba_averages_over_a_stochastic_body(device):
    x = blobs(6)[0].to(device)
    net = wg.stochastic(small_cnn().eval(), seen=None, prior_std=0.5).to(device)
    votes = net.votes(x, draws=1000, seed=0)
    p = net.predict_proba(x, draws=400, seed=1)
    assert net.sampled_body is not None and torch.equal(p, net.predict_proba(x, draws=400, seed=1))
    one_draw = net.predict_proba(x, draws=1, seed=1)
    assert (p - votes).abs().max() < 0.07 < (one_draw - votes).abs().max()


def test_gaussian_distance_takes_deep_networks(device):
    x = blobs(2)[0]
    narrow, wide = (
        wg.diagnostics.gaussian_distance(wg.WideNet(6, [n, n], 2).to(device), x, draws=5000, seed=0)
        for n in (2, 128)
    )
    assert wide.max() < 0.04 and narrow.min() > 0.08


def test_gaussian_distance_takes_a_stochastic_body(device):
    """Small noise is nearly linear, and so nearly Gaussian. Strong noise has heavy tails."""
    x, distances = blobs(2)[0], []
    for std in 1e-3, 10.0:
        net = wg.stochastic(
            nn.Sequential(*(nn.Linear(n, 2) for n in (6, 2, 2))), seen=None, prior_std=std
        )
        assert net.sampled_body is not None
        distances.append(wg.diagnostics.gaussian_distance(net.to(device), x, draws=2000, seed=0))
    assert distances[0].max() < 0.035 and distances[1].min() > 0.06
