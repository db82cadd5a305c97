import math

import pytest
import torch

from widegauss import ops
from widegauss.ops import selftest
from widegauss.ops.selftest import cases, relative_error


@pytest.mark.parametrize(("dtype", "tolerance"), selftest.TOLERANCES.items(), ids=str)
def test_every_op_passes(device, dtype, tolerance):
    state = torch.get_rng_state()
    with torch.inference_mode():
        errors = selftest.compare(device, dtype)
    assert set(errors) >= {*ops.__all__, "standard_normal", "conditional_moments"}
    assert max(errors.values()) < tolerance, errors
    assert torch.equal(torch.get_rng_state(), state)


def test_products_are_in_full_precision_whatever_the_caller_chose(monkeypatch):
    matmul, seen = torch.backends.cuda.matmul, []

    def spy(x):
        seen.append(matmul.fp32_precision)
        return x + 1

    check = cases.Check(spy, lambda x: x + 1, lambda draw: iter([cases.Call(draw.normal(2))]))
    monkeypatch.setattr(selftest, "CHECKS", {"spy": check})
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        selftest.compare("cpu")
        assert set(seen) == {"ieee"} and matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


def test_nan_and_a_wrong_shape_are_infinite_errors():
    exact = torch.ones(2, dtype=torch.float64)
    assert relative_error([torch.tensor([1.0, math.nan])], [exact]) == math.inf
    assert relative_error([torch.ones(1)], [exact]) == math.inf
