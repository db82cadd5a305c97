"""A quick, seeded run of bench/coverage.py."""

import pytest
import torch

from bench import coverage
from widegauss.certificates.kinds import berry_esseen


@pytest.mark.parametrize("shape", coverage.NARROW)
def test_the_known_risk_is_the_real_networks(shape):
    net = coverage.network(*shape)
    drawn = net.votes(coverage.INPUTS, draws=200_000, seed=0)[:, 1]
    torch.testing.assert_close(drawn, coverage.chance_of_one(net), atol=0.005, rtol=0)


def test_neither_certificate_fails_more_often_than_it_allows():
    assert max(coverage.whole_bound_failures(60, 0.2).values()) <= coverage.allowed(60, 0.2)


def test_the_monte_carlo_step_fails_sometimes_but_within_its_level():
    assert (
        0 < coverage.step_failures(coverage.certified_upper, 400, 0.2) <= coverage.allowed(400, 0.2)
    )


def test_that_check_catches_noise_shared_across_a_batch():
    assert coverage.step_failures(coverage.shared_noise_upper, 400, 0.2) > 1.5 * coverage.allowed(
        400, 0.2
    )


def test_narrow_networks_need_the_berry_esseen_correction():
    understated = 0
    for shape in coverage.NARROW:
        net = coverage.network(*shape)
        truth = coverage.chance_of_one(net)
        with torch.no_grad():
            gaussian, upper = berry_esseen.example_bounds(
                net, coverage.INPUTS, torch.zeros(4).long()
            )
        assert (upper >= truth).all()
        understated += int((gaussian < truth - 0.005).sum())
    assert understated > 0
