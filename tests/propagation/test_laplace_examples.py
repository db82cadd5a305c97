import pytest
from processes import ROOT, python

pytestmark = pytest.mark.toolchain


def printed(example):
    return [line.split() for line in python(ROOT / "examples" / example).splitlines()]


def test_the_posterior_improves_the_log_loss_as_in_laplace_torch():
    rows = {name: values for name, *values in printed("laplace_classifier.py")}
    for images in 0, 1:  # clean, and rotated
        plain, ours, theirs = (
            float(rows[name][images]) for name in ("plain", "propagate", "laplace_sampled")
        )
        assert ours < plain and ours == pytest.approx(theirs, rel=0.1)


def test_thompson_sampling_beats_random_search():
    *_, found, by_chance = printed("bayesian_optimisation.py")
    assert float(found[-1]) < float(by_chance[-1])
