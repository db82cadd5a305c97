"""The examples that use the ops in a plain torch loop."""

import re

import pytest
from processes import ROOT, python


def figures(output, label):
    """The numbers that follow `label`, on each line that has it."""
    lines = "".join(re.findall(rf"{label}(.*\n)", output))
    return [float(number) for number in re.findall(r"-?\d+\.\d+", lines)]


def test_the_regression_fits_and_its_intervals_cover():
    output = python(ROOT / "examples" / "bayesian_regression.py")
    assert figures(output, "Test RMSE")[0] < 0.25
    assert 0.93 < figures(output, "Coverage")[0] < 0.99


@pytest.mark.toolchain
def test_the_classifier_learns_with_less_noise_than_by_sampling():
    output = python(ROOT / "examples" / "elbo_classifier.py", "4")
    first, variance = figures(output, "At the start")
    assert variance < 0.5
    sampled, _, expected, _ = figures(output, "steps")
    assert sampled < first and expected < first
