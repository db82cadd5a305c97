"""`class_probabilities` and `predict_proba`, against closed forms and draws."""

import math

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


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("q", "rank", "scale"), [(5, 2, 1), (5, 9, 0), (5, 0, 1), (70, 0, 1), (70, 3, 1), (70, 3, 0)]
)
def test_a_low_rank_covariance(q, rank, scale, link, device):
    M = torch.randn(2, q, dtype=torch.float64, device=device)
    factor, std = torch.randn(2, q, rank).to(M), 2 * scale * torch.rand_like(M)
    M[0, 1], M[1, 2], factor[..., 1:2] = -torch.inf, -1e9, 0
    expected = by_drawing(M, torch.cat([factor, torch.diag_embed(std)], 2), link)
    Q = wg.LowRank(factor[None].float(), std[None].float() ** 2)
    with torch.device("meta"):
        p = wg.class_probabilities(M[None].float(), Q, link)
    torch.testing.assert_close(p, expected[None].float(), rtol=0, atol=0.012)


@pytest.mark.parametrize("link", LINKS)
def test_classes_beyond_sobols_table_are_independent(link, device):
    """The classes that count have the same place in three blocks of dimensions."""
    M, live = torch.full((1, 2100), -1e9, dtype=torch.float64, device=device), [5, 1029, 2053]
    Q = wg.LowRank(torch.randn(1, 2100, 2).to(M), torch.full_like(M, 4))
    M[:, live] = M.new_tensor([0, 1, 2])
    root = torch.linalg.cholesky(wg.LowRank(Q.factor[:, live], Q.diagonal[:, live]).dense())
    state = torch.get_rng_state()
    p = wg.class_probabilities(M, Q, link)
    assert torch.equal(p, wg.class_probabilities(M, Q, link))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(p[:, live], by_drawing(M[:, live], root, link), rtol=0, atol=0.02)


def test_a_leader_against_a_vocabulary(device):
    """Its rivals' exponentials sum to their mean, which leaves an integral in one dimension."""
    M = torch.zeros(50_257, device=device)
    Q = wg.LowRank(M.new_zeros(len(M), 2), torch.ones_like(M))
    M[-1], Q.factor[-1, 0], Q.diagonal[-1] = 10, 1.2, 1.6**2
    z = torch.linspace(-8, 8, 161)
    shares = (10 + 2 * z - math.log(len(M) - 1) - 0.5).sigmoid()
    expected = shares @ (-z * z / 2).softmax(0)
    p = wg.class_probabilities(M, Q, "softmax", points=256)
    assert p[-1].item() == pytest.approx(expected.item(), abs=0.02)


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


def test_gradients_on_the_lattice_a_few_classes_at_a_time(device, monkeypatch):
    def function(M, factor):  # one argument is made from another
        return wg.class_probabilities(M, wg.LowRank(factor, M.exp()), points=16)

    M, _, factor = gaussian(2, 4, device, 2)
    inputs = M.requires_grad_(), factor.requires_grad_()
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    monkeypatch.setattr("widegauss.ops.correlated_classes.elements_in_a_tile", lambda _: 100)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("q", [4, 70])
@pytest.mark.parametrize(("size", "variance"), [(0, 0), (1, 0), (1, 1e-30), (1e4, 1)])
def test_low_rank_logs_and_their_gradients_are_finite(size, variance, q, dtype, link, device):
    M = 30 * torch.randn(2, q, dtype=dtype, device=device)
    M[0, 1], M[1, 1] = -torch.inf, -1e9
    inputs = M, size * torch.randn(2, q, 2).to(M), torch.full_like(M, variance)
    M, *Q = (tensor.requires_grad_() for tensor in inputs)
    logs = wg.class_probabilities(M, wg.LowRank(*Q), link, points=32).log()
    gradients = torch.autograd.grad(logs.sum(), inputs)
    assert all(tensor.isfinite().all() for tensor in (logs, *gradients))


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("q", [4, 70])
def test_a_bad_low_rank(q, link, device):
    M, _, factor = gaussian(3, q, device, 2)
    D = torch.ones_like(M)
    factor[0, 0, 0], D[1, 1] = torch.nan, -1e-3
    p = wg.class_probabilities(M, wg.LowRank(factor, D), link)
    assert p.isnan().sum(1).tolist() == [q, q, 0]
    assert wg.class_probabilities(M[:0], wg.LowRank(factor[:0], D[:0]), link).shape == (0, q)
    with pytest.raises(ValueError, match=rf"Q.factor has shape .* calls for \(3, {q}, rank\)"):
        wg.class_probabilities(M, wg.LowRank(factor.mT, D), link)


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


def test_the_first_call_may_be_under_vmap():
    M, D = torch.randn(3, 2, 5), torch.rand(3, 2, 5)

    def probabilities(M, D):
        return wg.class_probabilities(M, D, "softmax", points=77)  # no other test has their table

    torch.testing.assert_close(torch.vmap(probabilities)(M, D), probabilities(M, D))
