"""Every op's gradients against finite differences, on the kernels and in the reference."""

import itertools

import pytest
import torch
from op_cases import Random, both, leaves

from widegauss.activations import ACTIVATIONS
from widegauss.ops.kl_inverse import invkl_objective

COVARIANCES = ("full", "diagonal")
PROBABILITIES = ("error_probability", "log_correct_probability")
CHECKS = []


def check(*choices, fast=False, twice=False):
    """The function gives a call and its inputs. It is listed for each mix of the `choices`."""

    def register(make):
        for settings in itertools.product(*choices):
            name = "-".join([make.__name__, *map(str, settings)])
            CHECKS.append(pytest.param(make, settings, fast, twice, id=name))

    return register


@check(ACTIVATIONS, (False, True))
def activation_moments(ops, random, activation, central):
    inputs = [2 * random.normal(12), random.positive(12) ** 4]
    inputs[0][0] = 0
    return lambda *t: ops.activation_moments(*t, activation=activation, central=central), inputs


@check(ACTIVATIONS, COVARIANCES)
def output_moments(ops, random, activation, covariance):
    options = {"activation": activation, "covariance": covariance}
    return lambda *t: ops.output_moments(*t, **options), random.output(2, 3, 3)


@check(ACTIVATIONS, COVARIANCES)
def network_moments(ops, random, activation, covariance):
    def function(*tensors):
        names = ("bias_mean0", "bias_std0", "bias_mean1", "bias_std1")
        biases = dict(zip(names, tensors[5:], strict=True))
        return ops.network_moments(
            *tensors[:5], activation=activation, covariance=covariance, **biases
        )

    biases = [draw(size) for size in (3, 2) for draw in (random.normal, random.positive)]
    return function, random.network(2, 2, 3, 2) + biases


@check(("relu", "silu"), COVARIANCES, fast=True)
def deep_moments(ops, random, activation, covariance):
    def function(x, *flat):
        layers = [flat[i : i + 4] for i in range(0, len(flat), 4)]
        return ops.deep_moments(x, layers, activation, covariance)

    inputs = [random.normal(2, 3)]
    for below, units in itertools.pairwise((3, 4, 3, 4, 2)):
        inputs += [*random.layer(units, below), random.normal(units), random.positive(units)]
    return function, inputs


@check(fast=True)
def convolution_and_pools(ops, random):
    def function(mean, var, a, b, bias_mean, bias_std):
        hidden = ops.conv_moments(mean, var, a, b, 1, 1, bias_mean=bias_mean, bias_std=bias_std)
        pools = [ops.pool_moments(*hidden, 3, mode, padding=1) for mode in ("avg", "max")]
        return *pools[0], *pools[1]

    images = [random.normal(2, 4, 7, 6), random.positive(2, 4, 7, 6)]
    filters = [random.normal(2, 4, 3, 3), random.positive(2, 1, 1, 1)]
    return function, [*images, *filters, random.normal(2), random.positive()]


@check(PROBABILITIES, (2, 4))
def full_probability(ops, random, name, classes):
    inputs, target = random.gaussians(2, classes), random.labels(2, classes)
    return lambda *t: getattr(ops, name)(*t, target, points=9, seed=2), inputs


@check(PROBABILITIES, (2, 6))
def diagonal_probability(ops, random, name, classes):
    M, D, target = random.normal(3, classes), random.positive(3, classes), random.labels(3, classes)
    M[0, target[0]] += 6
    return lambda *t: getattr(ops, name)(*t, target), [M, D]


@check((0.01, 1, 30))
def expected_cross_entropy(ops, random, variance):
    M, soft = random.normal(2, 5), random.normal(2, 5).softmax(1)
    M[0] = 0  # ties
    return ops.expected_cross_entropy, [M, variance * random.positive(2, 5), soft]


@check(("softmax", "argmax"), (0.01, 1, 30))
def class_probabilities(ops, random, link, variance):
    inputs = [random.normal(2, 5), variance * random.positive(2, 5)]
    return lambda *t: ops.class_probabilities(*t, link), inputs


@check()
def expected_gaussian_nll(ops, random):
    outputs = [random.normal(4, 3), random.positive(4, 3)]
    return ops.expected_gaussian_nll, [*outputs, random.normal(4, 3), random.positive(3)]


@check()
def gaussian_kl(ops, random):
    posterior = [random.normal(3, 4), random.positive(3, 1)]
    return ops.gaussian_kl, [*posterior, random.normal(4), random.positive()]


@check()
def kl_inverse(ops, random):
    new = random.normal().new_tensor
    return ops.kl_inverse, [new([[0.001], [0.2], [0.9]]), new([0.002, 0.05, 1.0])]


@check(twice=True)
def kl_inverse_away_from_the_edges(ops, random):
    new = random.normal().new_tensor
    return ops.kl_inverse, [new([[0.2], [0.9]]), new([0.002, 0.05])]


@check(twice=True)
def objective(_, random):
    inputs = random.normal().new_tensor([[0.2, 0.9, 1.5], [9, 500, 9]])
    return lambda risk, kl: invkl_objective(risk, kl, 5.0, 100), inputs


@both
@pytest.mark.parametrize(("make", "settings", "fast", "twice"), CHECKS)
def test_gradients(ops, make, settings, fast, twice, device):
    function, inputs = make(ops, Random(device), *settings)
    assert torch.autograd.gradcheck(function, leaves(inputs), fast_mode=fast)
    assert not twice or torch.autograd.gradgradcheck(function, leaves(inputs))
