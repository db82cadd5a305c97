"""conv_moments and pool_moments."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from op_cases import Random, assert_near, both, every_dtype, values_and_gradients
from scipy import stats
from torch.nn import functional

import widegauss as wg
from widegauss.formulas.maximum import ABSENT

every_dims = pytest.mark.parametrize("dims", [1, 2, 3])
WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": 3, "stride": 3, "padding": 1, "ceil_mode": True},
    {"kernel_size": 2, "stride": 3, "ceil_mode": True},
]


def images(device, dims):
    random, shape = Random(device), (2, 4, *(7, 6, 5)[:dims])
    return random.normal(*shape), random.positive(*shape)


def linear_variance(function, variance):
    """The variance of a linear function of independent inputs, from its matrix."""
    units = torch.eye(variance.numel()).to(variance).reshape(-1, *variance.shape)
    return torch.tensordot(variance.flatten(), torch.vmap(function)(units).square(), 1)


@every_dims
@pytest.mark.parametrize(
    "options",
    [{}, {"stride": 2, "padding": 1}, {"padding": "same", "dilation": 2}, {"groups": 2}],
    ids=str,
)
def test_a_convolution_has_the_moments_of_its_draws(dims, options):
    mean, var = (t[:1, :, ...].float() for t in images("cpu", dims))
    random, convolve = Random("cpu", torch.float32, 1), getattr(functional, f"conv{dims}d")
    shape = (2, 4 // options.get("groups", 1), *[3] * dims)
    a, b, bias_mean = random.normal(*shape), random.positive(*shape), random.normal(2)
    M, V = wg.conv_moments(mean, var, a, b, bias_mean=bias_mean, bias_std=2.0, **options)
    assert_near([M], [convolve(mean, a, bias_mean, **options)])

    draws, groups = 2000, options.get("groups", 1)
    x = mean + var.sqrt() * random.normal(draws, *mean.shape[1:])
    weights, biases = a + b * random.normal(draws, *shape), bias_mean + 2 * random.normal(draws, 2)
    apart = {**options, "groups": draws * groups}  # each draw is a group of its own
    outputs = convolve(x.flatten(0, 1), weights.flatten(0, 1), biases.flatten(), **apart)
    ratio = outputs.unflatten(0, (draws, 2)).var(0) / V[0]
    assert (ratio - 1).abs().max() < 0.17 and ratio.mean().item() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("known", [False, True])
def test_a_convolution_over_the_whole_input_is_a_dense_layer(known, device):
    (mean, var), random = images(device, 2), Random(device, seed=1)
    a, b = random.normal(3, 4, 7, 6), random.positive(3, 4, 7, 6)
    biases = {"bias_mean": random.normal(3), "bias_std": random.positive(3)}
    found = wg.conv_moments(mean, 0.0 if known else var, a, b, **biases)
    flat = [t.flatten(1) for t in (mean, 0 * var if known else var, a, b)]
    assert_near([t.flatten(1) for t in found], wg.linear_moments(*flat, **biases))


@every_dims
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_an_average_is_exact(dims, window, count_include_pad, device):
    mean, var = (t[0, :1] for t in images(device, dims))
    options = {**window, "kernel_size": (window["kernel_size"],) * dims}
    options["count_include_pad"] = count_include_pad

    def pool(x):
        return getattr(functional, f"avg_pool{dims}d")(x, **options)

    assert_near(wg.pool_moments(mean, var, **options), [pool(mean), linear_variance(pool, var)])


@both
@every_dims
@pytest.mark.parametrize("window", [*WINDOWS, {"kernel_size": 2, "dilation": 3}], ids=str)
def test_a_maximum_with_no_variance_is_torchs(ops, dims, window, device):
    mean = images(device, dims)[0].requires_grad_()
    M, V = ops.pool_moments(mean, 0.0, mode="max", **window)
    expected = getattr(functional, f"max_pool{dims}d")(mean, **window)
    assert torch.equal(M, expected) and (V == 0).all()
    assert_near(*(torch.autograd.grad(t.sum(), mean) for t in (M, expected)))


@both
def test_the_maximum_of_two_is_exact(ops, device):
    zeros = torch.zeros(1, 1, 2, dtype=torch.float64, device=device)
    M, V = ops.pool_moments(zeros, 1.0, 2, "max")
    assert [M.item(), V.item()] == pytest.approx([math.pi**-0.5, 1 - 1 / math.pi], rel=1e-12)


def maximum_by_its_density(mean, sigma):
    def moment(power):
        edges = np.unique(mean[:, None] + sigma[:, None] * np.arange(-8, 9))
        nodes, weights = np.polynomial.legendre.leggauss(8)
        half = np.diff(edges)[:, None] / 2
        x, dx = (edges[:-1, None] + half * (1 + nodes)).ravel(), (half * weights).ravel()
        below = stats.norm.cdf(x[:, None], mean, sigma)
        shares = stats.norm.pdf(x[:, None], mean, sigma) / below.clip(1e-300)
        return dx @ (x**power * below.prod(1) * shares.sum(1))

    return moment(1), moment(2) - moment(1) ** 2


@every_dtype
@pytest.mark.parametrize("size", [(1, 3), (2, 2), (3, 3), (5, 5)], ids=str)
@pytest.mark.parametrize(("decades", "tolerance"), [(0, 1e-3), (0.3, 1e-3), (2, 1e-2)])
def test_a_maximum_has_the_moments_of_its_density(size, decades, tolerance, dtype, device):
    random = np.random.default_rng(0)
    mean = random.normal(size=(6, *size)) * np.array([0, 0, 0.1, 1, 1, 3])[:, None, None]
    sigma = 10 ** (-decades * random.random((6, *size)))
    exact = [maximum_by_its_density(m.ravel(), s.ravel()) for m, s in zip(mean, sigma, strict=True)]
    exact_mean, exact_variance = torch.tensor(exact, device=device).T
    given = (torch.tensor(t, dtype=dtype, device=device) for t in (mean, sigma**2))
    M, V = (t.flatten() for t in wg.pool_moments(*given, size, "max"))
    assert ((M - exact_mean) / exact_variance.sqrt()).abs().max() < tolerance
    assert (V / exact_variance - 1).abs().max() < tolerance


@every_dtype
def test_a_maximum_of_one_noisy_entry_and_zeros_is_a_relu(dtype, device):
    mean, var = torch.zeros(2, 7, 1, 3, 3, dtype=dtype, device=device)
    mean[:, 0, 1, 2], var[:, 0, 1, 2] = torch.linspace(-3, 6, 7), 1
    found = values_and_gradients(
        lambda *t: [m.flatten() for m in wg.pool_moments(*t, 3, "max")], [mean, var]
    )
    exact = values_and_gradients(
        lambda *t: wg.activation_moments(*t, central=True), [mean[:, 0, 1, 2], var[:, 0, 1, 2]]
    )
    assert all(t.isfinite().all() for t in found)
    assert_near([*found[:2], *(t[:, 0, 1, 2] for t in found[2:])], exact, 1e-3)


@every_dtype
@every_dims
@pytest.mark.parametrize(
    "window", [*WINDOWS, {"kernel_size": 3, "stride": 1, "dilation": 2}], ids=str
)
def test_the_kernel_of_a_maximum_matches_its_twin(dims, window, dtype, device):
    mean, var = (t.to(dtype) for t in images(device, dims))
    mean[0, 0, 2], var[0, 1, 2] = -math.inf, 0
    found, expected = (
        values_and_gradients(
            lambda *t, o=ops: o.pool_moments(*t, mode="max", **window), [mean, var]
        )
        for ops in (wg, wg.reference)
    )
    assert_near(found, expected)


@both
def test_a_negative_variance_gives_nan_where_it_reaches(ops, device):
    mean = torch.zeros(1, 1, 4, device=device)
    var = torch.tensor([1, -0.1, 1, 1], device=device)
    results = [ops.pool_moments(mean, var, 2, mode)[1] for mode in ("avg", "max")]
    results.append(ops.pool_moments(mean, var, 3, "max", stride=3, padding=1)[0])
    results.append(ops.conv_moments(mean, var, torch.ones_like(mean[..., :2]), 1.0, stride=2)[1])
    assert [t.isnan().flatten().tolist() for t in results] == [[True, False]] * 4


@both
def test_errors_name_the_argument(ops):
    x, weight = torch.ones(2, 3, 5, 5), torch.ones(4, 3, 2, 2)
    for call, message in [
        (lambda: ops.conv_moments(x, 0, weight[:, :2], 1), r"weight_mean has .* mean's 3 channels"),
        (lambda: ops.conv_moments(x, 0, weight[0, 0], 1), "1, 2 or 3 kernel sizes"),
        (lambda: ops.conv_moments(x[0, 0], 0, weight, 1), r"mean has shape \(5, 5\)"),
        (lambda: ops.conv_moments(x, 0, weight, torch.ones(3)), "weight_std has shape"),
        (lambda: ops.conv_moments(x, 0, weight, 1, dilation=5), "too small"),
        (lambda: ops.conv_moments(x, 0, weight, 1, stride=0), "stride is 0"),
        (lambda: ops.conv_moments(x, 0, weight, 1, padding="full"), "padding is 'full'.*same"),
        (lambda: ops.pool_moments(x, 1, 2, "mean"), "mode is 'mean'"),
        (lambda: ops.pool_moments(x, 1, 6), "too small"),
        (lambda: ops.pool_moments(x, 1, 2, padding=2), "at most half"),
        (lambda: ops.pool_moments(x, 1, 2, stride=(1, 1, 1)), "one number or 2 of them"),
        (lambda: ops.pool_moments(x, 1, 2, dilation=2), 'unless mode="max"'),
        (lambda: ops.pool_moments(x, torch.ones(4), 2), "var has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_ceil_mode_takes_just_the_sizes_that_torch_takes(mode, device):
    pool = functional.avg_pool2d if mode == "avg" else functional.max_pool2d
    gaps = [{}] if mode == "avg" else [{"dilation": 1}, {"dilation": 2}]
    for size, taps, stride, padding, gap in product((1, 2, 4), (3, 4), (1, 2, 3), (0, 1), gaps):
        x = Random(device).normal(1, 2, size, 5)
        window = {"stride": stride, "padding": padding, "ceil_mode": True, **gap}
        try:
            expected = pool(x, taps, **window).clamp(min=ABSENT)  # a window of padding alone
        except RuntimeError:
            with pytest.raises(ValueError, match="too small"):
                wg.pool_moments(x, 0.0, taps, mode, **window)
        else:
            torch.testing.assert_close(wg.pool_moments(x, 0.0, taps, mode, **window)[0], expected)
