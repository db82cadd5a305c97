"""Activations with no kernel: the user's own functions, and slopes that are learned."""

import exact_moments
import numpy as np
import pytest
import torch
from op_cases import Random, assert_near, both, every_dtype, leaves, values_and_gradients
from scipy import stats
from torch import nn

import widegauss as wg
from widegauss.activations import resolve

FUNCTIONS = [nn.ELU(inplace=True), nn.SELU(), nn.Mish(), nn.Hardswish(), nn.Hardtanh(), nn.ReLU6()]
FUNCTIONS += [nn.GELU("tanh"), nn.Softplus(2), nn.Hardshrink(), nn.LogSigmoid(), lambda y: y > 0]


def every_op(ops, activation, x, *weights):
    layers = [weights[:2], weights[2:], weights[2:]]
    return (
        *ops.activation_moments(x, 0.5, activation=activation),
        *ops.output_moments(x, 0.5, *weights[:2], activation=activation),
        *ops.network_moments(x, *weights, activation=activation),
        *ops.deep_moments(x, layers, activation),
    )


@every_dtype
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: type(f).__name__)
def test_the_stated_accuracy(function, dtype, device):
    rng = np.random.default_rng(0)
    v = (10 ** rng.uniform(-4, 6, 120)).astype(np.float32).astype(float)
    mu = (
        (rng.uniform(-5, 5, 120) * np.sqrt(v + np.arange(120) % 2)).astype(np.float32).astype(float)
    )

    def on_arrays(y):
        return function(torch.tensor(y)).double().numpy()

    exact = [exact_moments.by_panels(on_arrays, *point) for point in zip(mu, v, strict=True)]
    mean, variance = torch.tensor(exact).T
    mu, v = torch.tensor(mu), torch.tensor(v)
    given = mu.to(device, dtype), v.to(device, dtype)
    found = wg.activation_moments(*given, activation=function, central=True)
    assert ((found[0].cpu() - mean).abs() <= 1e-4 * mean.abs().clamp(min=1)).all()
    assert ((found[1].cpu() - variance).abs() <= 1e-4 * variance.maximum(v.clamp(max=1))).all()


@both
@pytest.mark.parametrize("name", ["tanh", "relu", "sign"])
def test_values_and_gradients_agree_with_the_named_activation(ops, name, device):
    inputs, phi = Random(device).network(5, 4, 4, 4), resolve(name)
    found = values_and_gradients(lambda *t: every_op(ops, lambda y: phi(y), *t), inputs)
    assert_near(found, values_and_gradients(lambda *t: every_op(wg, name, *t), inputs), 1e-5)


BROKEN = {
    "threshold": (nn.Threshold(1.7, -0.4), [1.7]),
    "hardshrink": (nn.Hardshrink(0.3), [-0.3, 0.3]),
    "clamp": (lambda y: y.clamp(-2.2, 4.1), [-2.2, 4.1]),
    "two bits": (lambda y: (y / 0.7).round().clamp(-2, 1), [-1.05, -0.35, 0.35]),
    "far step on a curve": (lambda y: y.tanh() + (y > 11), [11]),
}


@every_dtype
@pytest.mark.parametrize("name", BROKEN)
def test_jumps_and_kinks_anywhere(name, dtype, device):
    function, breaks = BROKEN[name]
    mu, sigma = (t.ravel() for t in np.meshgrid(breaks[0] + np.array([-1.2, 0, 0.1]), [0.1, 1, 7]))
    mean, var = leaves([torch.tensor(t, dtype=dtype, device=device) for t in (mu, sigma**2)])
    found = wg.activation_moments(mean, var, activation=function)
    found = [*found, *torch.autograd.grad(found[0].sum(), (mean, var))]

    nodes, weights = np.polynomial.legendre.leggauss(12)
    for i, (m, s) in enumerate(zip(mu, sigma, strict=True)):
        edges = np.unique([*np.linspace(-9, 9, 145), *((np.array(breaks) - m) / s).clip(-9, 9)])
        half = np.diff(edges)[:, None] / 2
        z = (edges[:-1, None] + half * (1 + nodes)).ravel()
        f = function(torch.tensor(m + s * z)).numpy()
        terms = np.stack([f, f * f, f * z / s, f * (z * z - 1) / (2 * s * s)])
        exact = terms @ ((half * weights).ravel() * stats.norm.pdf(z))
        assert [t[i].item() for t in found] == pytest.approx(exact, rel=5e-4, abs=5e-4)


@pytest.mark.parametrize(
    ("function", "var"),
    [(lambda y: (20 * y).cos(), 1.0), (torch.floor, 9.0), (torch.exp, 25.0)],
    ids=["oscillation", "staircase", "growth"],
)
def test_what_quadrature_cannot_follow_is_refused_or_nan(function, var):
    def mean_of(var):
        return wg.activation_moments(torch.tensor(0.4), var, activation=function)[0]

    with pytest.raises(ValueError, match=f"cannot follow .* mean 0.4 and deviation {var**0.5:.0f}"):
        mean_of(var)
    mapped = torch.vmap(mean_of)(torch.tensor([var, 1e-6]))
    assert mapped[0].isnan() and abs(mapped[1] - function(torch.tensor(0.4))) < 1e-3


def test_a_jump_too_far_out_to_matter_is_no_reason_to_refuse():
    mu = torch.linspace(0.1, 0.2, 50, dtype=torch.float64)
    mean, _ = wg.activation_moments(mu, 1e-4, activation=lambda y: 20.0 * (y < 0.1))
    assert mean.tolist() == pytest.approx(20 * stats.norm.cdf(0.1, mu, 0.01), abs=1e-5)


def test_what_is_not_elementwise_is_nan_where_it_cannot_raise():
    mapped = torch.vmap(lambda x: wg.activation_moments(x, 0.0, activation=nn.Softmax(-1))[0])
    assert mapped(torch.zeros(2, 3, 4)).isnan().all()


def test_with_no_variance_it_is_the_function(device):
    (mu,) = leaves([Random(device).normal(7)])
    mean, variance = wg.activation_moments(mu, 0.0, activation=nn.Mish(), central=True)
    assert_near([mean], [nn.Mish()(mu)], 1e-15)
    assert (variance < 1e-30).all()
    assert_near(*(torch.autograd.grad(t.sum(), mu) for t in (mean, nn.Mish()(mu))))


@both
@pytest.mark.parametrize(
    "make",
    [wg.LeakyReLU, lambda a: lambda y: y + torch.sin(a * y) ** 2 / a],
    ids=["slope", "snake"],
)
@pytest.mark.parametrize("shape", [(), (4,)])
def test_its_own_parameters_get_gradients(ops, make, shape, device):
    random = Random(device)
    inputs = [random.positive(*shape), *random.network(2, 4, 4, 4)]
    assert torch.autograd.gradcheck(
        lambda a, *t: every_op(ops, make(a), *t), leaves(inputs), fast_mode=True
    )


def test_prelu_is_exact_and_has_its_channels_where_torch_does(device):
    prelu, mu = nn.PReLU(2).to(device), Random(device).normal(3, 2, 2)
    prelu.weight.data = torch.tensor([0.25, -0.5], device=device)
    mean, _ = wg.activation_moments(mu, 2.0, activation=prelu)
    for channel, slope in enumerate(prelu.weight.tolist()):
        exact, _ = wg.activation_moments(mu[:, channel], 2.0, activation=wg.LeakyReLU(slope))
        assert_near([mean[:, channel]], [exact])
    mean.sum().backward()
    left = -wg.activation_moments(-mu, 2.0)[0]
    assert_near([prelu.weight.grad], [left.sum((0, 2))])
    assert resolve(prelu).function is prelu
    assert torch.equal(resolve(prelu)(mu.float()), prelu(mu.float()))


def test_a_learned_slope_is_held_by_a_module():
    slope = nn.Parameter(torch.tensor(0.3))
    phi, mu = wg.LeakyReLU(slope), torch.tensor([-1.0])
    assert phi.kind is None and list(phi.function.parameters()) == [slope]
    assert resolve(phi.function).moments(mu, -mu) == phi.moments(mu, -mu)


@pytest.mark.parametrize(
    "activation", [nn.Tanh(), torch.relu, nn.Hardtanh(-0.3, 2), nn.Mish(), nn.PReLU()]
)
def test_compile_vmap_and_autocast(activation):
    x, *weights = Random("cpu", torch.float32).network(5, 4, 4, 4)

    def function(x):
        return wg.deep_moments(x, [weights[:2], weights[2:], weights[2:]], activation)

    def cast(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return function(x)

    expected = values_and_gradients(function, [x])
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    for transformed in (compiled, torch.vmap(function), cast):
        assert_near(values_and_gradients(transformed, [x]), expected)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.Softmax(-1), "mixes elements"),
        (nn.Softmax(0), "mixes elements"),
        (nn.LayerNorm(4), "mixes elements"),
        (nn.RReLU(), "is random"),
        (nn.GLU(), r"into \(32, 2\)"),
        (lambda y: 1.0, "into float"),
        (nn.PReLU(3), r"slope has shape \(3,\)"),
    ],
)
def test_what_is_not_elementwise_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        wg.activation_moments(torch.zeros(2, 4), 1.0, activation=function)
