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
def test_the_convolutional_network_learns_and_predicts_its_own_error():
    output = python(ROOT / "examples" / "bayesian_convnet.py")
    real, predicted = figures(output, "Test error")[:2]
    assert real < 0.12 and abs(predicted - real) < 0.02
    as_trained, convolutions_alone = figures(output, "over real variance")[::3]
    assert as_trained == pytest.approx(0.96, abs=0.06)
    assert convolutions_alone == pytest.approx(0.86, abs=0.08)
