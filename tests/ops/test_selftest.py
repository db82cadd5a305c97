import math

import torch

from widegauss import ops
from widegauss.native.cuda_check import relative_error
from widegauss.ops import selftest


def test_every_op_passes(device):
    with torch.inference_mode():
        errors = selftest.compare(device)
    assert set(errors) == {*ops.__all__, "standard_normal", "conditional_moments"}
    assert all(0 < error < selftest.TOLERANCE for error in errors.values()), errors


def test_a_wrong_gradient_is_reported(monkeypatch):
    sound = ops.gaussian_kl

    def faulty(mean, *rest):
        return sound(mean + 0.01 * (mean - mean.detach()), *rest)

    monkeypatch.setattr(ops, "gaussian_kl", faulty)
    errors = selftest.compare("cpu")
    assert [op for op, error in errors.items() if error > selftest.TOLERANCE] == ["gaussian_kl"]


def test_nan_and_a_wrong_shape_are_infinite_errors():
    exact = torch.ones(2, dtype=torch.float64)
    assert relative_error([torch.tensor([1.0, math.nan])], [exact]) == math.inf
    assert relative_error([torch.ones(1)], [exact]) == math.inf
