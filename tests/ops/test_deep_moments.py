import functools
import itertools
import math

import pytest
import torch
from op_cases import (
    Random,
    assert_near,
    both,
    doubled,
    every_activation,
    every_dtype,
    leaves,
    values_and_gradients,
)
from torch.utils._python_dispatch import TorchDispatchMode

import widegauss as wg
from widegauss.activations import resolve
from widegauss.formulas import activation as twins
from widegauss.ops.moments.layer import layer_moments

every_covariance = pytest.mark.parametrize("covariance", ["full", "diagonal"])


def network(random, *sizes):
    return [
        (*random.layer(outputs, inputs), random.normal(outputs) / 3, random.positive(outputs) / 3)
        for inputs, outputs in itertools.pairwise(sizes)
    ]


def by_full_covariances(x, layers, activation):
    """The same approximation going up only, with width x width numbers for each example."""
    mean, covariance = x, x.new_zeros(*x.shape, x.shape[1])
    for index, (a, b, bias_mean, bias_std) in enumerate(layers):
        second = mean.square() + covariance.diagonal(dim1=1, dim2=2)
        mean = mean @ a.T + bias_mean
        covariance = a @ covariance @ a.T + torch.diag_embed(second @ b.square().T + bias_std**2)
        if index + 1 < len(layers):
            mu, v = mean.detach().requires_grad_(), covariance.diagonal(dim1=1, dim2=2)
            mean, variance = wg.activation_moments(mu, v, activation=activation, central=True)
            (slope,) = torch.autograd.grad(mean.sum(), mu)
            mean, covariance = mean.detach(), covariance * slope[:, None] * slope[..., None]
            covariance.diagonal(dim1=1, dim2=2).copy_(variance.detach())
    return mean, covariance


def drawn(x, layers, activation, draws):
    """The outputs of real networks for one input. Given a layer's input, its units are Gaussian."""
    generator, values = torch.Generator().manual_seed(0), x.expand(draws, -1)
    for index, (a, b, bias_mean, bias_std) in enumerate(layers):
        values = resolve(activation)(values) if index else values
        spread = (values.square() @ b.square().T + bias_std**2).sqrt()
        values = torch.normal(values @ a.T + bias_mean, spread, generator=generator)
    return values


@every_dtype
@every_activation
def test_the_layer_kernel_matches_its_twin(activation, dtype, device):
    random, phi = Random(device, dtype), resolve(activation)
    inputs = [3 * random.normal(3, 531), (2 * random.normal(3, 531)).exp()]
    inputs[1][0, :9] = 0
    assert_near(
        values_and_gradients(lambda *t: layer_moments(*t, phi), inputs),
        values_and_gradients(lambda *t: twins.layer_moments(*t, phi), doubled(inputs)),
    )


@every_activation
def test_the_layer_kernel_gives_nan_for_bad_input_there_only(activation, device):
    mu = torch.tensor([math.nan, 1, 1, 1], device=device)
    v = torch.tensor([1, math.nan, -1e-6, 1], device=device)
    for tensor in values_and_gradients(lambda *t: layer_moments(*t, resolve(activation)), [mu, v]):
        assert tensor.isnan().tolist() == [True, True, True, False]


@both
@every_activation
@pytest.mark.parametrize("sizes", [(4, 3), (4, 9, 3), (4, 9, 1, 7, 3)], ids=len)
def test_it_equals_the_form_with_full_covariances(ops, activation, sizes, device):
    random = Random(device)
    x, layers = random.normal(5, 4), network(random, *sizes)
    M, Q = ops.deep_moments(x, layers, activation)
    assert_near([M, Q], by_full_covariances(x, layers, activation))
    assert torch.equal(Q, Q.mT) and torch.linalg.eigvalsh(Q).min() > 0
    diagonal = ops.deep_moments(x, layers, activation, covariance="diagonal")
    assert_near(diagonal, [M, Q.diagonal(dim1=1, dim2=2)])


@both
@every_covariance
def test_one_hidden_layer_is_network_moments(ops, covariance, device):
    x, *weights = Random(device).network(5, 4, 9, 3)
    expected = wg.network_moments(x, *weights, activation="gelu", covariance=covariance)
    assert_near(ops.deep_moments(x, [weights[:2], weights[2:]], "gelu", covariance), expected)


@pytest.mark.parametrize(("activation", "width"), [("relu", 200), ("tanh", 200), ("identity", 4)])
def test_it_is_close_to_real_draws(activation, width):
    random = Random("cpu", torch.float32)
    x, layers = random.normal(8), network(random, 8, width, width, width, 3)
    layers = [(1.5 * a, b / 3, *biases) for a, b, *biases in layers]
    M, Q = wg.deep_moments(x, layers, activation)
    outputs = drawn(x, layers, activation, 40_000)
    assert (outputs.mean(0) - M).abs().max() < 0.03 * Q.diagonal().max().sqrt()
    assert_near([Q], [outputs.T.cov()], 0.03)


@both
@every_covariance
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_batch_shapes_and_deviations_that_broadcast(ops, batch, covariance, device):
    random = Random(device)
    x, means = random.normal(*batch, 4), [random.normal(*s) for s in [(5, 4), (6, 5), (2, 6)]]
    stds = [random.positive(), random.positive(6, 1), random.positive(6)]
    found = ops.deep_moments(x, list(zip(means, stds, strict=True)), covariance=covariance)
    layers = [(a, b.expand_as(a), None, 0.0) for a, b in zip(means, stds, strict=True)]
    expected = ops.deep_moments(x.reshape(-1, 4), layers, covariance=covariance)
    assert_near(found, [t.reshape((*batch, *t.shape[1:])) for t in expected])


@both
def test_with_no_noise_it_is_the_plain_network(ops, device):
    random = Random(device)
    x, *means = random.normal(5, 4), random.normal(6, 4), random.normal(6, 6), random.normal(2, 6)
    results = values_and_gradients(
        lambda x, *means: ops.deep_moments(x, [(a, 0.0) for a in means]), [x, *means]
    )
    expected = values_and_gradients(
        lambda x, a, b, c: [((x @ a.T).relu() @ b.T).relu() @ c.T], [x, *means]
    )
    assert (results.pop(1) == 0).all()
    assert_near(results, expected)


@every_covariance
@pytest.mark.parametrize("rows", [0, 701])
def test_several_tiles_of_rows_or_none(rows, covariance, device):
    random = Random(device)
    tensors = [random.normal(rows, 3), *itertools.chain(*network(random, 3, 6, 5, 7, 4))]

    def function(ops, x, *flat):
        layers = [flat[i : i + 4] for i in range(0, len(flat), 4)]
        return ops.deep_moments(x, layers, covariance=covariance)

    both_ways = (functools.partial(function, ops) for ops in (wg, wg.reference))
    assert_near(*(values_and_gradients(f, tensors) for f in both_ways))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        for result in results if isinstance(results, tuple | list) else [results]:
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return results


@both
@pytest.mark.parametrize(("width", "q", "covariance"), [(300, 3, "full"), (4, 300, "diagonal")])
def test_no_tensor_is_larger_than_rows_by_q_by_width(ops, width, q, covariance):
    random, rows = Random("cpu"), 101
    layers = [leaves(layer) for layer in network(random, 2, width, width, q)]
    with Largest() as largest:
        M, Q = ops.deep_moments(random.normal(rows, 2), layers, covariance=covariance)
        (M.sum() + Q.sum()).backward()
    assert largest.elements == rows * q * width


@both
def test_errors_name_the_layer(ops):
    ones, deep = torch.ones, functools.partial(ops.deep_moments, torch.ones(2, 3))
    first, last = (ones(4, 3), 1.0), (ones(2, 5), 1.0)
    for layers, error, message in [
        ([last], ValueError, r"weight_mean of layers\[0\] has shape \(2, 5\).*follow x"),
        ([first, last], ValueError, r"layers\[1\] has.*\(outputs, 4\).*follow layers\[0\]"),
        ([first, (ones(5, 4), ones(3)), last], ValueError, r"weight_std of layers\[1\]"),
        ([first, (ones(5, 4), 1, ones(4), 1), last], ValueError, r"bias_mean of layers\[1\]"),
        ([first, (ones(5, 4).double(), 1), last], TypeError, r"layers\[1\] has dtype"),
        ([first, (ones(5, 4), 1, 0)], ValueError, r"layers\[1\] has 3 items"),
        ([ones(2, 3), 1.0], TypeError, r"layers\[0\] is a Tensor"),
        ([], ValueError, "layers is empty"),
    ]:
        with pytest.raises(error, match=message):
            deep(layers)
