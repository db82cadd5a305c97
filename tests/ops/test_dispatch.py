"""Registration with torch, and the choice of back end."""

import pytest
import torch
from op_cases import (
    Random,
    assert_near,
    case,
    every_case,
    every_dtype,
    leaves,
    native_calls,
    values_and_gradients,
)
from torch.profiler import ProfilerActivity, profile

import widegauss as wg
from widegauss.ops.sampling import Draws, conditional_moments

COMPILED = [
    "activation_moments",
    "output_moments",
    "network_moments",
    "error_probability",
    "log_correct_probability",
    "diagonal_error_probability",
    "gaussian_kl",
    "total_gaussian_kl",
    "kl_inverse",
]


def raw_arguments(name, device):
    random, seed = Random(device, torch.float32), torch.tensor(1, device=device)
    classification = [*leaves(random.gaussians(3, 4)), random.labels(3, 4), seed, 8]
    mean, var, *layer = leaves(random.output(3, 5, 2))
    response = random.normal(3, 5, 2).mT.requires_grad_()
    return {
        "activation_moments": [mean.T, var.T, 0, 0.0, True],
        "layer_moments": [mean.T, var.T, 7, 0.0],
        "weighted_gram": [var, response, False],
        "descend": [var, mean, response, layer[0].T, True],
        "descend_from_the_top": [var, mean, layer[1], layer[0].T, False],
        "output_moments": [mean, var, *layer, 3, 0.0, False],
        "network_moments": [*leaves(random.network(3, 2, 5, 2)), None, var[0], 1, 0.1, True],
        "kl_inverse": [var.T / 2, var.T, True],
        "invkl_objective_and_slopes": [var.T, var.T * 9, 5.0, 100],
        "diagonal_error_probability": [mean, var, random.labels(3, 5), 8],
        "total_gaussian_kl": [[mean, var], [var], [var.detach()] * 2, [random.positive()] * 2],
        "tiled_network_moments": [
            *leaves(random.network(3, 2, 5, 2)),
            None,
            var[0],
            0,
            0.0,
            True,
            True,
        ],
        "independent_cross_entropy": [mean, var, random.labels(3, 5), -100, False],
        "independent_probabilities": [mean, var, True, False],
        "correlated_cross_entropy": [mean, response.mT, var, random.labels(3, 5), -100, 4],
        "correlated_softmax": [mean, response.mT, var, True, 4],
        "max_pool_moments": [
            mean[:, None, None],
            var[:, None, None],
            [1, 1, 0, 1, 0] * 2 + [3, 1, 1, 1, 0],
        ],
        "linear_moments": [mean, var, *layer],
        "dense": [mean, layer[1], True],
        "error_probability": classification,
        "log_correct_probability": classification,
        "error_probability_and_slopes": classification,
        "gaussian_kl": [mean, var, *leaves([random.normal(), random.positive()])],
        "standard_normal": [seed, [1, 0, 0, 0], 2, 3, 4, torch.float32],
        "conditional_moments": [*random.output(3, 5, 2), seed, [2, 0, 0, 0], 3, 0, 0.0],
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        *COMPILED,
        "error_probability_and_slopes",
        "invkl_objective_and_slopes",
        "tiled_network_moments",
        "independent_cross_entropy",
        "independent_probabilities",
        "correlated_cross_entropy",
        "correlated_softmax",
        "max_pool_moments",
        "linear_moments",
        "dense",
        "layer_moments",
        "weighted_gram",
        "descend",
        "descend_from_the_top",
        "standard_normal",
        "conditional_moments",
    ],
)
def test_opcheck(name, device):
    if name == "network_moments" and device.type != "cpu":
        pytest.skip("on a GPU the first layer is the BLAS's")
    arguments = [
        a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a
        for a in raw_arguments(name, device)
    ]
    torch.library.opcheck(getattr(torch.ops.widegauss, name).default, tuple(arguments))


@pytest.mark.parametrize("name", COMPILED)
def test_the_compiled_kernels_run(name, device):
    assert wg.backend_info(device)["backend"] == "native"
    kernel = name.replace("log_correct", "error")
    if name == "network_moments" and device.type != "cpu":
        kernel = "output_moments"
    calls = native_calls(lambda: values_and_gradients(*case(name, device)), device)
    finds_slopes = kernel.endswith(("probability", "inverse"))
    assert calls == ({kernel} if finds_slopes else {kernel, f"{kernel}_backward"})


@pytest.mark.parametrize(
    ("name", "both_ways", "with_slopes"),
    [
        ("deep_moments", "layer_moments weighted_gram", ""),
        ("conv_and_pool_moments", "layer_moments max_pool_moments", ""),
        ("expected_losses", "layer_moments independent_probabilities", "independent_cross_entropy"),
        ("correlated_softmax", "correlated_softmax", "correlated_cross_entropy"),
    ],
)
def test_the_kernels_of_a_composite_op_run(name, both_ways, with_slopes, device):
    calls = native_calls(lambda: values_and_gradients(*case(name, device)), device)
    expected = {kernel + way for kernel in both_ways.split() for way in ("", "_backward")}
    assert calls - {"allocate"} == {*expected, *with_slopes.split()}


def test_a_training_step_walks_the_lattice_once(device):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        values_and_gradients(*case("error_probability", device))
    assert sum(e.name.startswith(f"widegauss_{device.type}::") for e in trace.events()) == 1


def test_the_compiled_samplers_run(device):
    def draw():
        draws = Draws(torch.tensor(0, device=device), 4)
        draws.normals(1, 2, 3, torch.float32)
        conditional_moments(*Random(device).output(2, 3, 2), draws.seed, draws.where(2), 4, 0, 0.0)

    assert native_calls(draw, device) == {"standard_normal", "conditional_moments"}


@every_case
@every_dtype
def test_the_reference_back_end_serves_the_same_ops(name, dtype, device, monkeypatch):
    function, inputs = case(name, device, dtype)
    expected, results = values_and_gradients(function, inputs), []
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    assert not native_calls(lambda: results.extend(values_and_gradients(function, inputs)), device)
    assert_near(results, expected)


def test_the_reference_back_end_draws_the_same(device, monkeypatch):
    tensors, draws = Random(device).output(2, 30, 2), Draws(torch.tensor(3, device=device), 5)

    def draw():
        moments = conditional_moments(*tensors, draws.seed, draws.where(2), 5, 1, 0.2)
        return [*moments, draws.normals(1, 2, 3, torch.float64)]

    expected = draw()
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    assert_near(draw(), expected)


def test_an_unknown_back_end(device, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"WIDEGAUSS_BACKEND is 'fast'.*auto"):
        wg.activation_moments(torch.ones(1, device=device), 1.0)


@every_case
def test_meta_tensors_give_the_shapes(name, device):
    function, inputs = case(name, device)
    shapes = [result.shape for result in function(*inputs)]
    assert [result.shape for result in function(*[t.to("meta") for t in inputs])] == shapes
