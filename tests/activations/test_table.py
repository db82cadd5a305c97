"""Every entry of the table of activations, and the ways to name one."""

import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn

import widegauss as wg
from widegauss.activations import ACTIVATIONS, Activation, from_torch, resolve
from widegauss.activations.table import TABLE

every_name = pytest.mark.parametrize("name", ACTIVATIONS)
GRID = torch.linspace(-40, 40, 80_001, dtype=torch.float64)
MODULES = {
    Activation("gelu_tanh"): nn.GELU("tanh"),
    Activation("elu", -2.5): nn.ELU(-2.5),
    Activation("elu", 0.1): nn.ELU(0.1, inplace=True),
    Activation("celu", 7.0): nn.CELU(7),
    Activation("celu", 0.2): nn.CELU(0.2),
    Activation("hardtanh", (-7.1, 0.3)): nn.Hardtanh(-7.1, 0.3),
    Activation("hardtanh", (0.0, 2.0)): nn.Hardtanh(0, 2),
    Activation("hardtanh", (0.1, math.inf)): nn.Hardtanh(0.1, math.inf),
}


@pytest.mark.parametrize("phi", [*map(Activation, ACTIVATIONS), *MODULES], ids=str)
def test_the_bounds_hold_and_are_close(phi):
    values = phi(GRID)
    steepest = (values.diff() / GRID.diff()).abs().max().item()
    assert 0.99 * min(phi.slope_bound, 1000) <= steepest <= phi.slope_bound * (1 + 1e-9)
    assert 0.99 * min(phi.size_bound, 40) <= values.abs().max() <= phi.size_bound


def test_the_slope_bound_follows_the_parameter():
    assert [wg.LeakyReLU(slope).slope_bound for slope in (0.5, -3.0)] == [1.0, 3.0]


@every_name
def test_the_slope_is_the_derivative_of_the_mean(name):
    mu = torch.linspace(-5, 5, 21, dtype=torch.float64).repeat(3).requires_grad_()
    v = torch.tensor([0.01, 0.7, 30.0], dtype=torch.float64).repeat_interleave(21)
    mean, _, slope = Activation(name).moments(mu, v)
    torch.testing.assert_close(slope, torch.autograd.grad(mean.sum(), mu)[0], rtol=0, atol=1e-12)


@every_name
def test_torchs_own_forms_are_recognised_and_are_the_same_function(name):
    entry = TABLE[name]
    forms = [*entry.torch_functions, *([entry.torch_module()] if entry.torch_module else [])]
    if name == "gelu_tanh":
        forms = [functools.partial(form, approximate="tanh") for form in entry.torch_functions]
    for form in forms:
        assert from_torch(form) == Activation(name)
        assert resolve(form).kernel_arguments == Activation(name).kernel_arguments
        assert resolve(form).function is (form if entry.stored_as_callable else None)
        torch.testing.assert_close(Activation(name)(GRID), form(GRID.clone()), rtol=0, atol=3e-9)


@pytest.mark.parametrize("phi", MODULES, ids=str)
def test_a_modules_settings_reach_the_kernels_exactly(phi):
    given = resolve(MODULES[phi])
    assert Activation.from_kind(*given.kernel_arguments) == phi == Activation.from_spec(phi.spec())
    assert (given.slope_bound, given.size_bound) == (phi.slope_bound, phi.size_bound)
    found = wg.activation_moments(GRID, 0.0, activation=given)[0]
    torch.testing.assert_close(found, MODULES[phi](GRID.clone()), rtol=1e-13, atol=1e-14)


def test_a_module_that_changes_is_followed():
    phi = resolve(module := nn.ELU())
    module.alpha = 3.0
    assert phi.slope_bound == 3 and phi.kernel_arguments[1] == 3
    module.register_forward_hook(lambda module, args, result: 2 * result)
    assert phi.kind is None and phi.slope_bound == math.inf


@pytest.mark.parametrize(
    ("name", "parameter", "message"),
    [
        ("celu", -1.0, "must be positive"),
        ("elu", math.nan, "must be finite"),
        ("elu", torch.ones(3), "must be a number"),
        ("hardtanh", 1.0, "a lower limit and a higher one"),
        ("hardtanh", (2.0, 1.0), "a lower limit and a higher one"),
    ],
)
def test_a_parameter_that_the_kernels_do_not_take_is_refused(name, parameter, message):
    with pytest.raises(ValueError, match=message):
        Activation(name, parameter)


def test_a_module_that_is_another_function_is_not_mistaken():
    class Shifted(nn.ReLU):
        def forward(self, y):
            return super().forward(y) - 1

    hooked = nn.ReLU()
    hooked.register_forward_hook(lambda module, args, result: 2 * result)
    for module in (
        nn.CELU(-1.0),
        functools.partial(nn.functional.hardtanh, min_val=1.0, max_val=1.0),
        nn.Softplus(beta=2),
        nn.Softplus(threshold=1),
        Shifted(),
        hooked,
    ):
        phi = resolve(module)
        assert from_torch(module) is None and phi.kind is None and phi.function is module
        assert torch.equal(phi(GRID), module(GRID))
    assert resolve(nn.LeakyReLU(0.3)) == wg.LeakyReLU(0.3)


def test_a_parameter_is_used_or_refused():
    assert Activation("leaky_relu")(torch.tensor(-2.0)).item() == pytest.approx(-0.02)
    assert Activation("leaky_relu", 0.0)(torch.tensor(-2.0)) == 0
    assert wg.LeakyReLU(torch.tensor(0.5)) == wg.LeakyReLU(0.5)
    for parameter in (30, nn.Parameter(torch.tensor(30.0))):
        with pytest.raises(ValueError, match="sin takes no parameter"):
            Activation("sin", parameter)


@pytest.mark.parametrize(
    ("name", "parameter", "at_minus_two"),
    [("relu", 0.0, 0.0), ("leaky_relu", 0.0, 0.0), ("leaky_relu", 0.5, -1.0), ("abs", 30, 2.0)],
)
def test_a_saved_spec_opens_as_the_function_that_it_was(name, parameter, at_minus_two):
    spec = {"name": name, "parameter": parameter}
    phi = Activation.from_spec(spec)
    for same in (phi, copy.deepcopy(phi), pickle.loads(pickle.dumps(phi))):
        assert repr(same.spec()) == repr(spec) and same(torch.tensor(-2.0)) == at_minus_two


def test_a_pickle_that_names_the_public_module_loads():
    saved = (
        b"\x80\x02cwidegauss.activations\nActivation\n)\x81}(X\x04\x00\x00\x00name"
        b"X\n\x00\x00\x00leaky_reluX\t\x00\x00\x00parameterG?\xe0\x00\x00\x00\x00\x00\x00ub."
    )
    assert pickle.loads(saved) == wg.LeakyReLU(0.5) and pickle.loads(saved).function is None


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("rellu", ValueError, "Did you mean 'relu'"),
        (None, ValueError, "activation is None"),
        (nn.ReLU, TypeError, r"an instance, such as ReLU\(\)"),
    ],
)
def test_what_is_no_activation_is_refused(activation, error, message):
    with pytest.raises(error, match=message):
        resolve(activation)
