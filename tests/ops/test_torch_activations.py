"""Torch's modules and functions for GELU's tanh form, ELU and Hardtanh reach the kernels."""

import functools
import io
import math

import pytest
import torch
from op_cases import Random, assert_near, doubled, native_calls, values_and_gradients
from torch import nn
from torch.nn import functional

import widegauss as wg
from widegauss.activations import resolve
from widegauss.formulas import sampling as plain_sampling
from widegauss.ops.moments.layer import layer_moments, layer_moments_for
from widegauss.ops.sampling import conditional_moments

CPU = torch.device("cpu")
MODULES = [nn.GELU("tanh"), nn.ELU(-0.4), nn.CELU(0.6), nn.SELU(inplace=True), nn.ReLU6()]
MODULES += [nn.Hardtanh(-0.3, 0.9), nn.Hardtanh(-math.inf, 0.1)]
every_module = pytest.mark.parametrize("module", MODULES, ids=str)


@every_module
def test_the_ops_and_a_networks_draws_run_the_kernels(module):
    net, x = wg.WideNet(3, 8, 2, activation=module), torch.randn(4, 3)

    def work():
        wg.activation_moments(x, 1.0, activation=module)
        net(x)[1].sum().backward()
        net.sample(x)

    expected = {"activation_moments", "network_moments_backward", "conditional_moments"}
    assert expected <= native_calls(work, CPU)


@every_module
def test_the_slope_and_its_gradients_match_the_reference(module, device):
    random = Random(device, torch.float32)
    inputs, phi = [2 * random.normal(3, 77), (2 * random.normal(3, 77)).exp()], resolve(module)
    ours, theirs = (
        functools.partial(f, phi=phi) for f in (layer_moments, layer_moments_for(False))
    )
    assert_near(values_and_gradients(ours, inputs), values_and_gradients(theirs, doubled(inputs)))


@every_module
def test_the_kernel_draws_what_torchs_module_gives(module, device):
    mean, *rest = Random(device).output(3, 40, 2)
    args = (4 * mean, *rest, torch.tensor(7, device=device), [0, 0, 0, 0], 8)
    found = conditional_moments(*args, *resolve(module).kernel_arguments)
    assert_near(found, plain_sampling.conditional_moments(*args, resolve(lambda y: module(y))))


@pytest.mark.parametrize(
    "function",
    [
        *MODULES,
        lambda y: functional.elu_(y, 0.3),
        lambda y: torch.celu(y, 2),
        lambda y: y.clamp(-0.2, 1),
        lambda y: torch.clip(y, min=0.1),
    ],
)
def test_propagate_runs_the_kernels(function):
    class Model(nn.Module):
        def forward(self, x):
            return function(x + 0)

    x, found = Random(CPU).normal(3, 4), []
    options = {"input_std": 0.8, "covariance": "diagonal", "draws": 0}
    calls = native_calls(lambda: found.extend(wg.propagate(Model(), x, **options)), CPU)
    assert "layer_moments" in calls
    by_quadrature = wg.activation_moments(x, 0.64, activation=lambda y: function(y), central=True)
    assert_near(found, by_quadrature, 1e-5)


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.Linear(3, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.output(functional.hardtanh(self.hidden(x), -0.3, max_val=0.5))


@pytest.mark.parametrize("module", [*MODULES, None], ids=str)
def test_stochastic_makes_a_head_of_it_on_request_and_a_file_names_it(module, tmp_path):
    plain = Traced() if module is None else nn.Sequential(nn.Linear(3, 8), module, nn.Linear(8, 2))
    assert wg.stochastic(plain, seen=None, wide_head=True).head.hidden is None
    net, x = wg.stochastic(plain, seen=None, wide_head="all", prior_std=1e-6), torch.randn(9, 3)
    assert net.head.hidden is not None and net.head.activation.function is None
    torch.testing.assert_close(net(x)[0], plain(x), rtol=0, atol=1e-5)
    if module is not None:
        wg.save(net, tmp_path / "net")
        assert wg.load(tmp_path / "net").weights_hash() == net.weights_hash()


def test_an_exported_program_keeps_both_limits_exactly():
    class Model(nn.Module):
        def forward(self, y):
            return wg.activation_moments(y, 0.0, activation=wg.Activation("hardtanh", (-0.1, 0.7)))

    y, file = torch.tensor([[-1.0, 0.2, 1.0]], dtype=torch.float64), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (y,)), file)
    assert torch.export.load(file).module()(y)[0].tolist() == [[-0.1, 0.2, 0.7]]


def test_compiled_code_follows_a_module_to_other_limits():
    def mean(y, module):
        return wg.activation_moments(y, 0.0, activation=module)[0]

    compiled, y = torch.compile(mean, fullgraph=True, backend="aot_eager"), torch.randn(2, 9)
    for module in nn.Hardtanh(-0.1, 0.3), nn.Hardtanh(-0.7, 0.2), nn.ELU(0.5), nn.ELU(2.0):
        torch.testing.assert_close(compiled(y, module), module(y))
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("kind", [-1, len(wg.ACTIVATIONS)])
def test_a_kind_that_is_no_activation_and_no_limit_is_refused(kind, backend, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", backend)
    with pytest.raises(ValueError, match="no activation number"):
        torch.ops.widegauss.activation_moments(torch.ones(1, 1), torch.ones(1, 1), kind, 1.0, True)
