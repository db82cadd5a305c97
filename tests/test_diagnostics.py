import pytest
import torch
from tasks import blobs, trained

import widegauss as wg
from widegauss.diagnostics import (
    MomentError,
    central_limit_bound,
    distance_moved,
    gaussian_distance,
)


def test_the_bound_by_hand():
    """With the sign activation, E|phi|^3 = E[phi^2] = 1."""
    net = wg.WideNet(6, 50, 3, activation="sign", prior_std=(1, 0.5))
    m = net.head.output.weight.mean.detach().double()
    B = 3**0.5 * (2 * 0.5**3 + 8 * m.abs() ** 3).sum().item() / 50 / 0.25**1.5
    found = central_limit_bound(net, blobs(1)[0])
    expected = [B, 4 * 3**0.25 * B / 50**0.5, (42 * 3**0.25 + 16) * B / 50**0.5]
    assert [float(t) for t in (found.B, found.paper, found.proven)] == pytest.approx(
        expected, rel=1e-5
    )


def test_bound_and_measured_distance_fall_with_width():
    x = blobs(2)[0]
    nets = [wg.WideNet(6, width, 2) for width in (2, 1024, 16384)]
    bounds = [central_limit_bound(net, x).paper for net in nets]
    torch.testing.assert_close(
        bounds[1] / bounds[2], torch.full((2,), 4.0).double(), rtol=0.2, atol=0
    )
    narrow, wide = (gaussian_distance(net, x, draws=20_000, seed=0) for net in nets[:2])
    assert wide.max() < 0.02 and narrow.min() > 0.08


def test_training_is_lazy():
    fixed, learned = (distance_moved(trained(learn_std=flag)[0]) for flag in (False, True))
    assert fixed.squared_distance == pytest.approx(fixed.twice_kl, rel=1e-6)
    assert 0 < learned.squared_distance < learned.twice_kl


@pytest.mark.parametrize("count", [5, 50])
def test_a_low_rank_q_has_the_errors_of_its_dense_form(count):
    generator = torch.Generator().manual_seed(0)
    draws, factor = (torch.randn(s, generator=generator) for s in [(count, 2, 9), (2, 9, 3)])
    M, Q = draws[0].clone(), wg.LowRank(factor, draws[1].square())
    M[:, 4] = draws[:, :, 4] = -torch.inf
    found, expected = (vars(MomentError.of(M, each, draws)) for each in (Q, Q.dense()))
    assert found == pytest.approx(expected, rel=1e-5)
