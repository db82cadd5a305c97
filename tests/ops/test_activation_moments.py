import functools
import math

import exact_moments
import numpy as np
import pytest
import torch
from op_cases import (
    Random,
    assert_near,
    both,
    doubled,
    every_dtype,
    values_and_gradients,
)

import widegauss as wg
from widegauss.activations import ACTIVATIONS, Activation

EPSILON = {torch.float32: 1e-5, torch.float64: 1e-12}
every_activation = pytest.mark.parametrize(
    "activation", [*ACTIVATIONS, *exact_moments.VARIANTS], ids=str
)


def phi_of(key):
    return Activation(key) if isinstance(key, str) else Activation(*key)


@functools.cache
def points():
    """Pairs (mu, v), exact in float32, over the whole promised range."""
    rng = np.random.default_rng(0)
    grid = [
        (side * mu, v)
        for mu in (0, 1e-20, 1e-3, 0.75, 3, 12, 1e4)
        for v in (0, 1e-38, 1e-12, 1e-3, 0.0625, 0.0626, 0.25, 0.2501, 1, 1e6)
        for side in (-1, 1)
    ]
    v = 10 ** rng.uniform(-8, 6, 150)
    by_sigma = rng.uniform(-9, 9, 75) * np.sqrt(v[:75])
    by_width = rng.uniform(-6, 6, 75) * np.sqrt(1 + v[75:])
    scattered = np.stack([np.concatenate([by_sigma, by_width]), v], 1)
    return torch.from_numpy(np.concatenate([grid, scattered]).astype(np.float32)).double().T


@functools.cache
def exact(activation):
    rows = [exact_moments.moments(activation, mu, v) for mu, v in points().T.tolist()]
    return torch.tensor(rows, dtype=torch.float64).T


@every_activation
def test_the_oracle_agrees_with_quadrature(activation):
    for mu, v in [(0.4, 0.7), (-1.5, 2.0), (0.1, 0.009)]:
        expected = exact_moments.by_quadrature(activation, mu, v)
        assert exact_moments.moments(activation, mu, v)[:2] == pytest.approx(expected, rel=1e-12)


@both
@every_dtype
@every_activation
def test_accuracy_against_mpmath(ops, activation, dtype, device):
    mu, v = points()
    s = mu.abs() + v.sqrt()
    scales = torch.stack([s, s * s, v])
    if activation in ("sigmoid", "softplus"):  # which are not 0 at 0
        scales[:2] = scales[:2].clamp(min=1)
    if activation in ("sin", "erf", "tanh", "sigmoid"):
        scales = scales.clamp(max=1)
    if activation == "sign":
        scales = torch.tensor([[1], [1], [1e-3]], dtype=torch.float64)
    if activation in exact_moments.EXPONENTIAL:
        slope = phi_of(activation).slope_bound
        scales = scales.clamp(min=1e-30) * torch.tensor([[slope], [slope**2], [slope**2]])
    if activation in exact_moments.CLAMPED:
        size = phi_of(activation).size_bound
        scales = scales.minimum(torch.tensor([[size], [size**2], [size**2]]))
    given = mu.to(device, dtype), v.to(device, dtype)
    first, second = ops.activation_moments(*given, activation=phi_of(activation))
    _, variance = ops.activation_moments(*given, activation=phi_of(activation), central=True)
    assert first.dtype == dtype and (variance >= 0).all()
    error = (torch.stack([first, second, variance]).cpu() - exact(activation)).abs()
    error /= torch.maximum(exact(activation).abs(), scales).clamp(min=1e-30)
    moment, worst = divmod(error.argmax().item(), len(mu))
    assert error.max() <= EPSILON[dtype], f"moment {moment} at {mu[worst]}, {v[worst]}"


@both
@pytest.mark.parametrize(
    "activation", [*exact_moments.WITHOUT_CLOSED_FORM, "elu", "selu", "relu6", "hardtanh"]
)
def test_float32_keeps_a_small_variance_in_the_tail_of_a_wide_gaussian(ops, activation, device):
    t = torch.linspace(-6, 6, 4001, device=device)
    v = torch.tensor([[0.07], [0.26], [3], [30], [1e4], [6e5], [1e6]], device=device)
    mu = t * (v + 3).sqrt()
    found = ops.activation_moments(mu, v, activation=phi_of(activation), central=True)
    mean, variance = wg.activation_moments(
        *doubled([mu, v]), activation=phi_of(activation), central=True
    )
    assert ((found[0] - mean).abs() <= 1e-4 * mean.abs().clamp(min=1)).all()
    assert ((found[1] - variance).abs() <= 1e-4 * variance.maximum(v.clamp(max=1))).all()


@every_dtype
@every_activation
@pytest.mark.parametrize("central", [False, True])
def test_gradients_match_the_reference(activation, central, dtype, device):
    random = Random(device, dtype)
    inputs = [3 * random.normal(3, 531), (2 * random.normal(3, 531)).exp()]
    ours, theirs = (
        functools.partial(ops.activation_moments, activation=phi_of(activation), central=central)
        for ops in (wg, wg.reference)
    )
    assert_near(values_and_gradients(ours, inputs), values_and_gradients(theirs, doubled(inputs)))


@both
@every_dtype
@every_activation
def test_gradients_are_finite_over_the_whole_range(ops, activation, dtype, device):
    mu, v = points().to(device, dtype)
    ordinary = (v == 0) | (v > 1e-30)  # below this, sign's true derivative by v overflows float32
    function = functools.partial(ops.activation_moments, activation=phi_of(activation))
    for tensor in values_and_gradients(function, [mu[ordinary], v[ordinary]]):
        assert tensor.isfinite().all()


@every_dtype
@every_activation
def test_zero_variance_is_the_activation_itself(activation, dtype, device):
    mu = torch.tensor([-2.5, -0.5, 0.0, 0.25, 3.0], device=device, dtype=dtype)
    first, variance = wg.activation_moments(mu, 0.0, activation=phi_of(activation), central=True)
    assert_near([first], [phi_of(activation)(mu.double())])
    assert (variance == 0).all() and (first[2] == 0) == (phi_of(activation)(mu)[2] == 0)
    ours, theirs = (
        functools.partial(ops.activation_moments, activation=phi_of(activation))
        for ops in (wg, wg.reference)
    )
    inputs = [mu, torch.zeros_like(mu)]
    assert_near(values_and_gradients(ours, inputs), values_and_gradients(theirs, doubled(inputs)))


@both
@every_dtype
@every_activation
def test_nan_and_negative_variance_give_nan_there_only(ops, activation, dtype, device):
    mu = torch.tensor([math.nan, math.nan, 1, 1, 0, 1], device=device, dtype=dtype)
    v = torch.tensor([1, 0, math.nan, -1e-6, -1, 1], device=device, dtype=dtype)
    for central in (False, True):
        function = functools.partial(
            ops.activation_moments, activation=phi_of(activation), central=central
        )
        for tensor in values_and_gradients(function, [mu, v]):
            assert tensor.isnan().tolist() == [True] * 5 + [False]


@both
@pytest.mark.parametrize(("slope", "same"), [(0.0, "relu"), (-1.0, "abs")])
def test_leaky_relu_takes_its_slope(ops, slope, same, device):
    mu, v = Random(device).output(4, 9, 1)[:2]
    leaky = ops.activation_moments(mu, v, activation=wg.LeakyReLU(slope))
    assert_near(leaky, ops.activation_moments(mu, v, activation=same))
    assert_near(ops.activation_moments(mu, v, activation=wg.LeakyReLU(1)), [mu, mu * mu + v])


@every_dtype
def test_sin_of_huge_means(dtype, device):
    mu = torch.tensor([1.0, 12801.0, -3e6, 1e20], device=device, dtype=dtype)
    assert_near(wg.activation_moments(mu, 0.0, activation="sin")[:1], [mu.double().sin()])


@both
@pytest.mark.parametrize("shape", [(), (0,), (3,), (0, 4), (4, 0), (2, 3, 5)])
def test_any_shape(ops, shape, device):
    mu = torch.zeros(shape, device=device, requires_grad=True)
    first, second = ops.activation_moments(mu, 4.0)
    torch.testing.assert_close(first, torch.full_like(mu, math.sqrt(2 / math.pi)))
    torch.testing.assert_close(second, torch.full_like(mu, 2))
    torch.testing.assert_close(torch.autograd.grad(first.sum(), mu)[0], torch.full_like(mu, 0.5))
