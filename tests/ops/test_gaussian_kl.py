import itertools
import math

import mpmath as mp
import pytest
import torch
from op_cases import Random, assert_near, both, doubled, every_dtype, leaves, values_and_gradients
from torch.distributions import Normal, kl_divergence

import widegauss as wg


def by_torch(mean, std, prior_mean, prior_std):
    return (kl_divergence(Normal(mean, std), Normal(prior_mean, prior_std)).sum(),)


def operands(random, shapes):
    draws = [random.normal, random.positive] * 2
    return [draw(*shape) for draw, shape in zip(draws, shapes, strict=True)]


@both
@every_dtype
@pytest.mark.parametrize("size", [1, 17, 512, 1031, 70_001])
def test_against_torch_distributions(ops, size, dtype, device):
    for others in itertools.product([(size,), ()], repeat=3):
        inputs = operands(Random(device, dtype), [(size,), *others])
        results = values_and_gradients(lambda *t: (ops.gaussian_kl(*t),), inputs)
        assert_near(results, values_and_gradients(by_torch, doubled(inputs)))


@both
def test_gradcheck_with_broadcasting(ops, device):
    inputs = operands(Random(device), [(3, 4), (3, 1), (4,), ()])
    assert_near([ops.gaussian_kl(*inputs)], by_torch(*inputs))
    assert torch.autograd.gradcheck(ops.gaussian_kl, leaves(inputs))


@both
@every_dtype
def test_the_prior_itself_is_exactly_zero(ops, dtype, device):
    mean, std = Random(device, dtype).layer(30, 41)
    results = values_and_gradients(lambda *t: (ops.gaussian_kl(*t),), [mean, std, mean, std])
    assert not any(tensor.any() for tensor in results)


@both
@every_dtype
@pytest.mark.parametrize("ratio", [1e-35, 1e-3, 0.5, 0.99, 1.0001, 1.01, 1e6])
def test_a_std_near_or_far_from_the_prior(ops, ratio, dtype, device):
    prior = torch.full((20,), 0.3, device=device, dtype=dtype)
    std = prior * ratio
    with mp.workdps(50):
        exact = mp.mpf(std[0].item()) / mp.mpf(prior[0].item())
        expected = float(20 * ((exact**2 - 1) / 2 - mp.log(exact)))
    # The term is the square of ratio - 1, and is found from numbers of the size of ratio - 1.
    tolerance = 8 * torch.finfo(dtype).eps / min(1, abs(ratio - 1))
    assert ops.gaussian_kl(prior, std, prior, prior).item() == pytest.approx(
        expected, rel=tolerance
    )


@both
def test_millions_of_float32_terms_lose_nothing(ops, device):
    mean = torch.full((2**22,), 0.1, device=device)
    expected = 2**21 * mean[0].item() ** 2
    assert ops.gaussian_kl(mean, 1.0, 0.0, 1.0).item() == pytest.approx(expected, rel=1e-6)


@both
@every_dtype
@pytest.mark.parametrize("as_number", [False, True])
def test_bad_values_are_never_finite(ops, as_number, dtype, device):
    def kl(which, value):
        inputs = [torch.ones(40, device=device, dtype=dtype) for _ in range(4)]
        inputs[which][21] = value
        if as_number:
            inputs[1:] = [tensor[21] for tensor in inputs[1:]]
        return ops.gaussian_kl(*inputs).item()

    assert all(math.isnan(kl(which, math.nan)) for which in range(4))
    assert math.isnan(kl(1, -1)) and math.isnan(kl(3, -1))
    assert kl(1, 0) == math.inf and kl(0, math.inf) == math.inf
    assert not any(math.isfinite(kl(*bad)) for bad in [(3, 0), (1, math.inf), (3, math.inf)])


@both
def test_no_elements(ops, device):
    inputs = operands(Random(device), [(0, 3), (), (3,), ()])
    results = values_and_gradients(lambda *t: (ops.gaussian_kl(*t),), inputs)
    assert not any(tensor.any() for tensor in results)
    assert wg.gaussian_kl(inputs[0], 1.0, 0.0, 2.0).item() == 0
