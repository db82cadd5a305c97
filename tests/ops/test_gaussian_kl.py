import itertools
import math

import mpmath as mp
import pytest
import torch
from op_cases import Random, assert_near, both, doubled, every_dtype, values_and_gradients
from torch.distributions import Normal, kl_divergence

import widegauss as wg
from widegauss.ops.kl import total_gaussian_kl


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
def test_operands_broadcast(ops, device):
    inputs = operands(Random(device), [(3, 4), (3, 1), (4,), ()])
    assert_near([ops.gaussian_kl(*inputs)], by_torch(*inputs))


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


both_totals = pytest.mark.parametrize(
    "total", [total_gaussian_kl, wg.reference.total_gaussian_kl], ids=["kernel", "reference"]
)


@both_totals
@every_dtype
@pytest.mark.parametrize("trained_prior", [False, True])
def test_a_network_against_torch_distributions(total, trained_prior, dtype, device):
    random, shapes = Random(device, dtype), [(70_001,), (0, 3), (), (31, 17)]
    means, prior_means = ([random.normal(*shape) for shape in shapes] for _ in range(2))
    means[3] = means[3].T.contiguous().T
    prior_stds = [random.positive() for _ in shapes]

    def expected(means, ratios, prior_means, prior_stds):
        stds = [s if r is None else s * r.exp() for s, r in zip(prior_stds, ratios, strict=True)]
        return sum(by_torch(*t)[0] for t in zip(means, stds, prior_means, prior_stds, strict=True))

    def results(function, cast):
        def of(third, last, prior_std, *means):
            stds = [prior_std if trained_prior else prior_std.detach(), *cast(prior_stds[1:])]
            kl = function(means, [None, None, third, last], cast(prior_means), stds)
            return (kl + 0 * prior_std,)

        return values_and_gradients(of, cast(inputs))

    inputs = [random.normal(), random.normal(31, 17), prior_stds[0], *means]
    assert_near(results(total, list), results(expected, doubled))


@both_totals
@pytest.mark.parametrize(
    ("ratio", "prior_std", "expected"),
    [(0, 1, 0), (1e-3, 1, 1.000667e-6), (-200, 1, 199.5), (200, 1, math.inf),
     (math.nan, 1, math.nan), (0, 0, math.nan), (0, -1, math.nan)],
)  # fmt: skip
def test_a_network_at_the_edges(total, ratio, prior_std, expected, device):
    mean = torch.ones(1, device=device)
    found = total([mean], [ratio * mean], [mean], [prior_std * mean[0]]).item()
    assert found == pytest.approx(expected, rel=3e-4, abs=0, nan_ok=True)


def test_a_network_with_lists_that_do_not_match(device):
    mean = torch.ones(3, device=device)
    with pytest.raises(ValueError, match=r"lengths \[1, 0, 1, 1\]"):
        total_gaussian_kl([mean], [], [mean], [mean[0]])
    with pytest.raises(ValueError, match=r"prior_stds\[0\] has shape \(3,\)"):
        total_gaussian_kl([mean], [None], [mean], [mean])
