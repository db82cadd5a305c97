"""A quick, seeded run of bench/coverage.py."""

import pytest
import torch

from bench import coverage, narrow
from widegauss.certificates.kinds import berry_esseen


@pytest.mark.parametrize("shape", narrow.NARROW)
def test_the_known_risk_is_the_real_networks(shape):
    net = narrow.network(*shape)
    drawn = net.votes(narrow.INPUTS, draws=200_000, seed=0)[:, 1]
    torch.testing.assert_close(drawn, narrow.chance_of_one(net), atol=0.005, rtol=0)


@pytest.mark.parametrize("kind", coverage.KINDS)
def test_each_kind_keeps_its_level_and_its_planted_mistake_does_not(kind):
    trained = kind in ("monte_carlo", "berry_esseen", "draw", "regression")
    samples = 15 if trained else 150 if kind in ("held_out", "by_class", "cost") else 50
    found = coverage.failures(kind, samples)
    assert found["as_it_is"] <= coverage.LEVEL * samples < found["with_mistake"] / 1.5


def test_the_monte_carlo_step_keeps_its_level_unless_a_batch_shares_its_noise():
    found = coverage.step_failures(400)
    assert 0 < found["as_it_is"] <= coverage.LEVEL * 400 < found["with_mistake"] / 1.5


def test_narrow_networks_need_the_berry_esseen_correction():
    understated = 0
    for shape in narrow.NARROW:
        net = narrow.network(*shape)
        truth = narrow.chance_of_one(net)
        with torch.no_grad():
            gaussian, upper = berry_esseen.example_bounds(net, narrow.INPUTS, torch.zeros(4).long())
        assert (upper >= truth).all()
        understated += int((gaussian < truth - 0.005).sum())
    assert understated > 0
