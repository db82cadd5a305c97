"""torch.compile and torch.export."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from op_cases import Random, assert_near, case, every_case, scalar, values_and_gradients

import widegauss as wg


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def objective(x, mean0, std0, mean1, std1):
    M, Q = wg.network_moments(x, mean0, std0, mean1, std1, activation=wg.LeakyReLU(0.2))
    risk = wg.error_probability(M, Q, (x[:, 0] > 0).long(), seed=1).mean()
    return (wg.kl_inverse(risk, wg.gaussian_kl(mean0, std0, 0.0, 1.0) / 1000),)


@every_case
def test_one_graph_serves_every_batch_size(name, device):
    function, _ = case(name, device)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(5, "default"), (11, "fail_on_recompile")]:
        inputs = case(name, device, rows=rows)[1]
        with torch.compiler.set_stance(stance):
            results = values_and_gradients(compiled, inputs)
        assert_near(results, values_and_gradients(function, inputs))


def test_inductor(device):
    def step(x, mean0, std0, mean1, std1):
        M, Q = wg.network_moments(x, mean0, std0, mean1, std1)
        return wg.log_correct_probability(M, Q, target, seed=seed), wg.gaussian_kl(x, one, x, one)

    random = Random(device, torch.float32)
    inputs, target = random.network(6, 4, 9, 3), random.labels(6, 3)
    seed, one = torch.tensor(1, device=device), random.positive()
    compiled = torch.compile(step, fullgraph=True)
    assert_near(values_and_gradients(compiled, inputs), values_and_gradients(step, inputs))


def test_a_compiled_call_draws_a_new_seed_each_time(device):
    random = Random(device)
    problem = *random.gaussians(3, 4), random.labels(3, 4)
    compiled = torch.compile(wg.error_probability, fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(*problem), compiled(*problem))


@every_case
def test_compiled_autocast_leaves_small_products_alone(name, device):
    function, inputs = case(name, device, torch.float32)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")

    def cast(*tensors):
        with torch.autocast(device.type, dtype=torch.bfloat16):
            return compiled(*tensors)

    assert_near(values_and_gradients(cast, inputs), values_and_gradients(function, inputs))


def test_compiled_forward_mode_is_never_silently_zero(device):
    function, (first, *rest) = case("output_moments", device)

    def derivative(t):
        return torch.func.jvp(lambda t: function(t, *rest), (t,), (torch.ones_like(t),))[1]

    with pytest.raises(Exception, match=r"jvp|forward mode"):
        torch.compile(derivative, fullgraph=True, backend="aot_eager")(first)


@every_case
def test_compiled_func_grad_and_vmap(name, device):
    function, (first, *rest) = case(name, device)
    gradient = torch.func.grad(lambda t: scalar(function(t, *rest)))
    for work, t in [(gradient, first), (torch.vmap(gradient), torch.stack([first, first / 2]))]:
        assert_near([torch.compile(work, fullgraph=True, backend="aot_eager")(t)], [work(t)])


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict, device):
    x, *weights = Random(device).network(11, 4, 9, 3)
    shapes = (({0: torch.export.Dim("batch")}, None, None, None, None),)
    program = torch.export.export(
        Call(objective), (x[:5], *weights), dynamic_shapes=shapes, strict=strict
    )
    assert "widegauss.error_probability" in str(program.graph)
    results = values_and_gradients(program.module(), [x, *weights])
    assert_near(results, values_and_gradients(objective, [x, *weights]))


FIRST_CALL_IS_COMPILED = """
import sys, torch, widegauss as wg
from widegauss.native import loader
mean = torch.zeros(3, device=sys.argv[1])
compiled = torch.compile(wg.activation_moments, fullgraph=True, backend="aot_eager")
assert not loader._backends
print(compiled(mean, 4.0)[1][0].item(), wg.backend_info(mean.device)["backend"])
"""


def first_call_is_compiled(device, **variables):
    done = subprocess.run(
        [sys.executable, "-c", FIRST_CALL_IS_COMPILED, str(device)],
        cwd=Path(wg.__file__).parents[1],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    second_moment, backend = done.stdout.split()
    assert float(second_moment) == pytest.approx(2) and backend == "native"
    return done.stderr


def test_the_first_call_of_a_process_may_be_compiled(device):
    first_call_is_compiled(device)
