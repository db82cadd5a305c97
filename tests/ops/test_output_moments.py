"""output_moments, network_moments and linear_moments."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
from op_cases import (
    ROUNDING,
    Random,
    assert_near,
    both,
    doubled,
    every_activation,
    every_dtype,
    leaves,
    native_calls,
    scalar,
    values_and_gradients,
)

import widegauss as wg
from widegauss.activations import resolve
from widegauss.ops.moments import contraction, tiles
from widegauss.ops.moments.network import FUSED_INPUTS

BIASES = ("bias_mean0", "bias_std0", "bias_mean1", "bias_std1")
every_covariance = pytest.mark.parametrize("covariance", ["full", "diagonal"])
both_first_layers = pytest.mark.parametrize("inputs", [5, FUSED_INPUTS + 1])


def with_biases(ops, **options):
    return lambda *t: ops.network_moments(
        *t[:5], **dict(zip(BIASES, t[5:], strict=True)), **options
    )


def biases(random, units, outputs):
    return [f(size) for size in (units, outputs) for f in (random.normal, random.positive)]


def assert_matches_reference(name, inputs, **options):
    ours, theirs = (functools.partial(getattr(ops, name), **options) for ops in (wg, wg.reference))
    assert_near(values_and_gradients(ours, inputs), values_and_gradients(theirs, doubled(inputs)))


def assert_within_sampling_error(samples, expected):
    error = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected).abs() < 4.5 * error).all()
    assert error.max() < 0.02 * expected.abs().max()


@every_activation
def test_moments_are_those_of_whole_sampled_networks(activation, device):
    random, draws = Random(device), 60_000
    tensors = random.network(2, 3, 4, 3) + biases(random, 4, 3)
    x, (w0, w1, b0, b1) = (
        tensors[0],
        (
            mean + std * random.normal(draws, *mean.shape)
            for mean, std in zip(tensors[1::2], tensors[2::2], strict=True)
        ),
    )
    outputs = resolve(activation)(x @ w0.mT + b0[:, None]) @ w1.mT + b1[:, None]
    centred = outputs - outputs.mean(0)
    M, Q = with_biases(wg, activation=activation)(*tensors)
    assert_within_sampling_error(outputs, M)
    assert_within_sampling_error(centred[..., None] * centred[..., None, :], Q)


@pytest.mark.parametrize("std_shape", [(3, 4), (3, 1), (4,), ()])
def test_linear_moments_are_those_of_a_sampled_layer(std_shape, device):
    random, draws = Random(device), 60_000
    mean, var, weight, _ = random.output(2, 4, 3)
    std, bias, bias_std = random.positive(*std_shape), random.normal(3), random.positive(3)
    y = mean + var.sqrt() * random.normal(draws, 2, 4)
    outputs = y @ (weight + std * random.normal(draws, 3, 4)).mT
    outputs += bias + bias_std * random.normal(draws, 1, 3)
    first, variance = wg.linear_moments(mean, var, weight, std, bias_mean=bias, bias_std=bias_std)
    assert_within_sampling_error(outputs, first)
    assert_within_sampling_error((outputs - outputs.mean(0)).square(), variance)


@every_dtype
@every_covariance
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 1031, 2), (151, 129, 2), (3, 15, 3), (13, 17, 4), (50, 1200, 10), (7, 513, 5),
     (25, 257, 7), (5, 64, 13), (14, 300, 33), (9, 70, 100), (2, 33, 128), (13, 151, 130)],
    ids=str,
)  # fmt: skip
def test_output_moments_at_awkward_sizes(sizes, covariance, dtype, device):
    inputs = Random(device, dtype).output(*sizes)
    assert_matches_reference("output_moments", inputs, covariance=covariance)


def test_every_number_of_outputs(device):
    for outputs in range(1, 131):
        mean, var, weight, std = Random(device, torch.float32, outputs).output(5, 19, outputs)
        first, variance = doubled(wg.activation_moments(mean, var, central=True))
        a, b = weight.double(), std.double()
        Q = torch.einsum("ij,bj,kj->bik", a, variance, a)
        Q += torch.diag_embed((variance + first**2) @ (b * b).T)
        assert_near(wg.output_moments(mean, var, weight, std), [first @ a.T, Q])


@every_dtype
@every_covariance
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (1, 16, 1031, 2), (151, 3, 129, 2), (50, 17, 600, 10), (13, 7, 40, 130),
     (9, FUSED_INPUTS, 33, 3), (9, FUSED_INPUTS + 1, 33, 3), (26, 784, 70, 10)],
    ids=str,
)  # fmt: skip
def test_network_moments_at_awkward_sizes(sizes, covariance, dtype, device):
    random = Random(device, dtype)
    inputs = random.network(*sizes) + biases(random, *sizes[2:])
    assert_near(
        values_and_gradients(with_biases(wg, covariance=covariance), inputs),
        values_and_gradients(with_biases(wg.reference, covariance=covariance), doubled(inputs)),
    )


@every_dtype
@every_activation
def test_every_activation(activation, dtype, device):
    random = Random(device, dtype)
    assert_matches_reference("output_moments", random.output(14, 77, 3), activation=activation)
    assert_matches_reference("network_moments", random.network(14, 5, 77, 3), activation=activation)


@both_first_layers
@pytest.mark.parametrize("outputs", [2, 10])
@pytest.mark.parametrize("shape", ["number", "row", "column"])
def test_a_std_may_broadcast(shape, inputs, outputs, device):
    random = Random(device)
    tensors = random.network(14, inputs, 37, outputs)
    for i in (2, 4):
        tensors[i] = {
            "number": tensors[i][0, 0],
            "row": tensors[i][0],
            "column": tensors[i][:, :1],
        }[shape]

    def spelled_out(x, mean0, std0, mean1, std1):
        full = [std.expand_as(mean).contiguous() for mean, std in ((mean0, std0), (mean1, std1))]
        return wg.reference.network_moments(x, mean0, full[0], mean1, full[1])

    expected = values_and_gradients(spelled_out, tensors)
    assert_near(values_and_gradients(wg.network_moments, tensors), expected)


@both_first_layers
@pytest.mark.parametrize("shared_std", [False, True])
@pytest.mark.parametrize("outputs", [2, 5, 13])
def test_each_gradient_can_be_asked_for_alone(inputs, shared_std, outputs, device):
    random = Random(device)
    tensors = random.network(27, inputs, 37, outputs) + biases(random, 37, outputs)
    if shared_std:
        tensors[2], tensors[4] = tensors[2][0, 0], tensors[4][0, 0]
    expected = values_and_gradients(with_biases(wg.reference), tensors)[2:]
    for i, gradient in enumerate(expected):
        some = [t.detach().requires_grad_(k == i) for k, t in enumerate(tensors)]
        assert_near(torch.autograd.grad(scalar(with_biases(wg)(*some)), some[i]), [gradient])


@both_first_layers
@pytest.mark.parametrize("bias", BIASES)
def test_a_bias_can_come_alone_and_as_a_number(bias, inputs, device):
    tensors = Random(device).network(3, inputs, 9, 2)
    assert_matches_reference("network_moments", tensors, **{bias: 0.7})


@both
@every_dtype
@every_activation
def test_covariance_is_symmetric_and_positive_semi_definite(ops, activation, dtype, device):
    for seed, (scale, noise) in enumerate([(1, 1), (1e3, 1e-6), (30, 1e-2), (1e-3, 1e4), (5, 0)]):
        mean, var, weight, _ = Random(device, dtype, seed).output(6, (4, 300)[seed % 2], 7)
        _, Q = ops.output_moments(scale * mean, noise * var, weight, 0.0, activation=activation)
        assert torch.equal(Q, Q.mT)
        eigenvalues = torch.linalg.eigvalsh(Q.double().cpu())
        floor = ROUNDING[dtype] / 20 * eigenvalues[:, -1] + 1e-30
        assert (eigenvalues[:, 0] >= -floor).all()


def test_float32_sums_hold_at_great_width(device):
    inputs = [t.abs() for t in Random(device, torch.float32).output(2, 2**19, 2)]
    assert_near(wg.output_moments(*inputs), wg.reference.output_moments(*doubled(inputs)), 1e-5)


@both
@both_first_layers
@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (2, 3, 2)], ids=str)
def test_leading_dimensions(ops, batch, inputs, device):
    x, *weights = Random(device).network(math.prod(batch), inputs, 9, 3)
    M, Q, grad_x, *grad_weights = values_and_gradients(
        ops.network_moments, [x.reshape(*batch, inputs), *weights]
    )
    assert M.shape == (*batch, 3) and Q.shape == (*batch, 3, 3)
    flat = values_and_gradients(wg.reference.network_moments, [x, *weights])
    assert_near(
        [M.reshape(-1, 3), Q.reshape(-1, 3, 3), grad_x.reshape(x.shape), *grad_weights], flat
    )


@both
def test_no_units_or_no_inputs(ops, device):
    M, Q, *_ = values_and_gradients(ops.output_moments, Random(device).output(3, 0, 2))
    assert M.shape == (3, 2) and not M.any() and not Q.any()
    M, Q, *_ = values_and_gradients(ops.network_moments, Random(device).network(3, 0, 5, 2))
    assert M.shape == (3, 2) and not M.any() and not Q.any()


@both_first_layers
@every_activation
def test_a_blank_image(activation, inputs, device):
    tensors = Random(device, torch.float32).network(3, inputs, 20, 3)
    tensors[0][1] = 0
    M, Q = wg.network_moments(*tensors, activation=activation)
    mean1, std1 = tensors[3:]
    at_zero = resolve(activation)(mean1.new_zeros(()))
    expected = [at_zero * mean1.sum(1), at_zero**2 * std1.square().sum(1).diag()]
    assert_near([M[1], Q[1]], expected)  # exactly 0 for most activations
    assert_matches_reference("network_moments", tensors, activation=activation)


@both
@pytest.mark.parametrize(("which", "value"), [(0, math.nan), (1, math.nan), (1, -1.0)])
def test_bad_values_spoil_their_own_row_only(ops, which, value, device):
    inputs = Random(device, torch.float32).output(9, 40, 3)
    inputs[which][5, 38] = value
    for result in ops.output_moments(*inputs):
        assert result[5].isnan().all() and result.isnan().sum() == result[5].numel()
    assert ops.linear_moments(*inputs)[1].isnan().any(1).nonzero().tolist() == [[5]]


@every_dtype
@pytest.mark.parametrize("outputs", [3, 300], ids=["kernel", "blas"])
@pytest.mark.parametrize("std_shape", ["number", "row", "column", "full"])
def test_linear_moments_match_the_reference(std_shape, outputs, dtype, device):
    *inputs, std = Random(device, dtype).output(5, 37, outputs)
    std = {"number": std[0, 0], "row": std[0], "column": std[:, :1], "full": std}[std_shape]
    assert_matches_reference("linear_moments", [*inputs, std])
    inputs[1][2, 7] = -1
    assert wg.linear_moments(*inputs, std)[1].isnan().all(1).tolist() == [0, 0, 1, 0, 0]


def small_tiles(monkeypatch, kept_bytes):
    monkeypatch.setattr(tiles, "budget", lambda _: tiles.Budget(kept_bytes, 1))
    monkeypatch.setattr(tiles, "_SMALL", 0)


@pytest.mark.parametrize("kept_bytes", [0, 15_000, 2**20], ids=["none", "some", "all"])
@pytest.mark.parametrize("std_shape", [(), (70,), (300, 1), (300, 70)], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_tiles_that_are_kept_or_made_again(biased, std_shape, kept_bytes, device, monkeypatch):
    small_tiles(monkeypatch, kept_bytes)
    random = Random(device)
    inputs = random.network(7, 70, 300, 3) + (biases(random, 300, 3) if biased else [])
    inputs[2] = random.positive(*std_shape) / 8
    ours, theirs = (
        with_biases(ops) if biased else ops.network_moments for ops in (wg, wg.reference)
    )
    assert_near(values_and_gradients(ours, inputs), values_and_gradients(theirs, inputs))


ROUTES = {
    "tiles": lambda monkeypatch: small_tiles(monkeypatch, 15_000),
    "one tile": lambda monkeypatch: monkeypatch.setattr(tiles, "_SMALL", 0),
    "small": lambda monkeypatch: monkeypatch.setattr(tiles, "_SMALL", math.inf),
}


@every_dtype
@pytest.mark.parametrize("route", ["one tile", "small"])
@pytest.mark.parametrize("std_shape", [(), (80,), (531, 1), (531, 80)], ids=str)
@pytest.mark.parametrize(("rows", "inputs"), [(1, 80), (53, 77)])
def test_many_inputs_by_each_route(rows, inputs, std_shape, route, dtype, device, monkeypatch):
    ROUTES[route](monkeypatch)
    random, found = Random(device, dtype), []
    tensors = random.network(rows, inputs, 531, 3) + biases(random, 531, 3)
    tensors[2] = random.positive(*[inputs if size == 80 else size for size in std_shape]) / 8
    calls = native_calls(
        lambda: found.extend(values_and_gradients(with_biases(wg), tensors)), device
    )
    assert ("network_moments_backward" in calls) == (route == "small" and device.type == "cpu")
    assert_near(found, values_and_gradients(with_biases(wg.reference), doubled(tensors)))


def test_what_a_gpu_keeps_follows_its_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for gib, kept_mib in [(2, 256), (80, 5120)]:
        card = SimpleNamespace(total_memory=gib << 30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, card=card: card)
        assert tiles.budget.__wrapped__(torch.device("cuda", 0)).kept_bytes == kept_mib << 20


@pytest.mark.parametrize("trained", range(7))
@pytest.mark.parametrize("outputs", [3, 260])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_gives_one_gradient_alone(route, trained, outputs, device, monkeypatch):
    ROUTES[route](monkeypatch)
    random = Random(device)
    inputs = random.network(7, 70, 300, outputs) + biases(random, 300, outputs)

    def results(ops):
        network = with_biases(ops, covariance="diagonal")
        return values_and_gradients(
            lambda t: network(*inputs[:trained], t, *inputs[trained + 1 :]), [inputs[trained]]
        )

    assert_near(results(wg), results(wg.reference))


def test_what_is_kept_for_backward_stays_within_the_budget(device, monkeypatch):
    small_tiles(monkeypatch, 15_000)
    inputs = leaves(Random(device).network(200, 70, 1000, 3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        wg.network_moments(*inputs)
    assert sum(saved) - sum(t.nbytes for t in inputs) == 15_000


@every_covariance
@every_dtype
@pytest.mark.parametrize("std_shape", [(), (37,), (300, 1), (300, 37)], ids=str)
def test_many_outputs_go_to_the_blas(std_shape, covariance, dtype, device, monkeypatch):
    monkeypatch.setitem(contraction.FULL_OUTPUTS, "cpu", contraction.FULL_OUTPUTS["cuda"])
    random = Random(device, dtype)
    *inputs, _ = random.output(5, 37, 300)
    std = random.positive(*std_shape)
    assert contraction.uses_products(inputs[0], inputs[2], covariance == "diagonal")
    assert_matches_reference("output_moments", [*inputs, std], covariance=covariance)
    found, expected = (
        values_and_gradients(
            lambda *t, ops=ops: ops.output_moments(*t, std.to(t[0].dtype), covariance=covariance),
            given,
        )
        for ops, given in ((wg, inputs), (wg.reference, doubled(inputs)))
    )
    assert_near(found, expected)
