"""Large products under autocast. The kernels emulate instructions that the processor lacks."""

import pytest
import torch
from op_cases import Random, assert_near, assert_same, leaves, scalar, values_and_gradients

import widegauss as wg
from widegauss._utils import precision
from widegauss.ops import products
from widegauss.ops.moments import windows

ROWS, WIDTH = 96, 160


def deep(x, *weights):
    return wg.deep_moments(x, list(zip(weights[::2], weights[1::2], strict=True)))


CASES = {
    "network_moments": (lambda r: r.network(ROWS, 300, WIDTH, 3), wg.network_moments),
    "linear_moments": (lambda r: r.output(ROWS, WIDTH, WIDTH), wg.linear_moments),
    "output_moments": (
        lambda r: r.output(ROWS, WIDTH, WIDTH),
        lambda *t: wg.output_moments(*t, covariance="diagonal"),
    ),
    "deep_moments": (
        lambda r: [
            *r.network(ROWS, WIDTH, WIDTH, WIDTH),
            *r.layer(WIDTH, WIDTH),
            *r.layer(3, WIDTH),
        ],
        deep,
    ),
}
every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def has_instructions(monkeypatch):
    for module in (precision, products, windows):
        monkeypatch.setattr(module, "has_bfloat16", lambda _: True)


def case(name, device, dtype=torch.float32):
    make, function = CASES[name]
    return function, make(Random(device, dtype))


def cast(function, device, dtype=torch.bfloat16):
    """Only the forward pass is under autocast, as torch advises."""
    return torch.autocast(device.type, dtype)(function)


def gap(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


@every_case
def test_values_and_gradients_are_rounded_and_stay_float32(name, device):
    function, inputs = case(name, device)
    found = values_and_gradients(cast(function, device), inputs)
    for ours, exact in zip(found, values_and_gradients(function, inputs), strict=True):
        assert ours.dtype == torch.float32 and 2e-5 < gap(ours, exact) < 2e-2
        assert not torch.equal(ours, ours.bfloat16().float())


def test_each_factor_is_rounded_once_and_nothing_else(device):
    function, (mean, var, weight, std) = case("linear_moments", device)
    M, D = cast(function, device)(mean.requires_grad_(), var, weight.requires_grad_(), std)
    incoming = Random(device, torch.float32, seed=1).normal(*M.shape)
    grad_mean, grad_weight = torch.autograd.grad(M, (mean, weight), incoming)

    def product(left, right):
        return left.bfloat16().double() @ right.bfloat16().double()

    spread = product(var, weight.T**2) + product(torch.addcmul(var, mean, mean), std.T**2)
    gradients = [product(incoming, weight), product(incoming.T, mean)]
    assert_near([M, D, grad_mean, grad_weight], [product(mean, weight.T), spread, *gradients])


@every_case
def test_float16_autocast_is_the_same(name, device):
    function, inputs = case(name, device)
    inputs[0] = inputs[0] * 1e-6  # whose square float16 cannot hold
    found, expected = (
        values_and_gradients(cast(function, device, half), inputs)
        for half in (torch.float16, torch.bfloat16)
    )
    assert_same(found, expected)


@every_case
def test_the_forward_pass_decides_for_the_backward_pass(name, device):
    function, inputs = case(name, device)
    total = scalar(function(*(tensors := leaves(inputs))))
    with torch.autocast(device.type):
        found = torch.autograd.grad(total, tensors)
    assert_same(found, values_and_gradients(function, inputs)[2:])


@every_case
def test_a_compiled_function_follows_it(name, device):
    function, inputs = case(name, device)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for run in (lambda f: cast(f, device), lambda f: f):
        found, expected = (values_and_gradients(run(f), inputs) for f in (compiled, function))
        assert_near(found, expected)
    torch.compiler.reset()


def test_torch_func_follows_it(device):
    function, (first, *rest) = case("linear_moments", device)
    found = torch.func.grad(lambda t: scalar(cast(function, device)(t, *rest)))(first)
    assert_same([found], values_and_gradients(cast(function, device), [first, *rest])[2:3])


@every_case
@pytest.mark.parametrize("reason", ["float64", "no instructions"])
def test_it_keeps_its_precision(name, reason, device, monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16", lambda _: reason != "no instructions")
    function, inputs = case(name, device, torch.float64 if reason == "float64" else torch.float32)
    found = values_and_gradients(cast(function, device), inputs)
    assert_same(found, values_and_gradients(function, inputs))


def test_a_full_covariance_is_never_rounded(device, monkeypatch):
    monkeypatch.setattr("widegauss.ops.moments.contraction.FULL_OUTPUTS", {device.type: 64})
    inputs = Random(device, torch.float32).output(ROWS, 200, 64)
    found = values_and_gradients(cast(wg.output_moments, device), inputs)
    assert_same(found, values_and_gradients(wg.output_moments, inputs))


def test_a_large_convolution_follows_it(device):
    random = Random(device, torch.float32)
    inputs = [
        f(*shape)
        for shape in ((2, 24, 5, 5), (24, 24, 3, 3))
        for f in (random.normal, random.positive)
    ]

    def function(*tensors):
        return wg.conv_moments(*tensors, bias_mean=0.3, bias_std=2.0)

    found = values_and_gradients(cast(function, device, torch.float16), inputs)
    for ours, exact in zip(found, values_and_gradients(function, inputs), strict=True):
        assert ours.dtype == torch.float32 and 2e-5 < gap(ours, exact) < 2e-2
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_near(values_and_gradients(cast(compiled, device), inputs), found)
    torch.compiler.reset()
