"""The calls that the self-test makes. Between them they reach every variant of every kernel.

To add an op, write a function with its name that yields its calls. Odd widths put some rows at
aligned addresses and others not.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from widegauss.activations import ACTIVATIONS, Activation, resolve
from widegauss.formulas import deep, divergence, independent
from widegauss.formulas import sampling as plain_sampling
from widegauss.formulas.adam import adam as plain_adam
from widegauss.ops import descent, kl, losses, moments, probability, sampling, softmax
from widegauss.ops import kl_inverse as inverse
from widegauss.ops.adam import adam as fused_adam
from widegauss.ops.class_probabilities import class_probabilities as of_each_class
from widegauss.ops.factored import LIBRARY_CLASSES
from widegauss.ops.low_rank import LowRank
from widegauss.ops.moments.layer import layer_moments as fused_layer
from widegauss.ops.moments.layer import layer_moments_for
from widegauss.ops.selftest.measure import Call, Function, Inputs

Calls = Iterator[Call]
Cases = Callable[[Inputs], Calls]


@dataclass(frozen=True)
class Check:
    op: Function
    reference: Function
    cases: Cases


CHECKS: dict[str, Check] = {}


def checks(op: Function, reference: Function | None = None) -> Callable[[Cases], Cases]:
    """By default the reference is the op itself, with `use_kernels=False`."""

    def register(cases: Cases) -> Cases:
        CHECKS[cases.__name__] = Check(op, reference or partial(op, use_kernels=False), cases)
        return cases

    return register


@checks(moments.activation_moments)
def activation_moments(draw: Inputs) -> Calls:
    mean, var = draw.gaussians(9, 151)
    for name in ACTIVATIONS:
        yield Call(mean, var, activation=name)
    yield Call(mean, var[:, :1], central=True)
    yield Call(mean.T, var.T, constant=[0])
    yield Call(mean, torch.where(mean > 1, 0.0, var), constant=[1])


@checks(moments.output_moments)
def output_moments(draw: Inputs) -> Calls:
    # Each size of the kernels for few outputs, and of their blocks of rows; then many outputs.
    for rows, outputs in ((5, 2), (37, 2), (13, 4), (37, 10), (13, 16), (37, 19)):
        yield Call(*draw.layer(rows, 301, outputs))
        yield Call(*draw.layer(rows, 300, outputs))  # whole, aligned packs
    for outputs in (2, 4, 10, 16) if draw.dtype == torch.float32 else ():
        mean, var, *weights = draw.layer(5, 44, outputs)
        half = torch.float16 if outputs == 4 else torch.bfloat16
        yield Call(mean.to(half), var.to(half), *weights)
    mean, var, *weights = draw.layer(2, 21, 139)
    for covariance in ("full", "diagonal"):  # on the BLAS
        yield Call(mean, var, *weights, covariance=covariance)
    if draw.dtype == torch.float32:  # in the kernel, with more than one panel of Q
        yield Call(mean.half(), var.half(), *weights)
    for outputs in (3, 19):
        mean, var, weight_mean, weight_std = layer = draw.layer(9, 45, outputs)
        yield Call(*layer, covariance="diagonal")
        yield Call(*layer, activation="erf", constant=[0, 1])
        yield Call(*layer, constant=[2, 3])
        yield Call(mean, var[:, :1], weight_mean, weight_std[0, 0])
        if draw.dtype == torch.float32:
            yield Call(mean.half(), var.half(), weight_mean, weight_std)
            yield Call(mean.bfloat16(), var.bfloat16(), weight_mean, weight_std)
    for name in ACTIVATIONS:
        yield Call(*draw.layer(2, 21, 2), activation=name)
    # Only at these sizes does a block go round its outer loop, and a warp add the slices up.
    yield Call(*draw.layer(1, 2**19 + 301, 2), constant=range(4))
    yield Call(*draw.layer(1, 2**14 + 45, 17), constant=range(4))
    yield Call(*draw.layer(2**14 + 45, 3, 2))


@checks(moments.network_moments)
def network_moments(draw: Inputs) -> Calls:
    for rows, inputs in ((9, 5), (9, 70), (201, 70)):
        x, (mean0, std0) = draw.normal(rows, inputs), draw.gaussians(301, inputs)
        yield Call(x, mean0, std0, *draw.gaussians(3, 301))
        yield Call(x, mean0, std0[0, 0], *draw.gaussians(3, 301), constant=[0])


@checks(moments.linear_moments)
def linear_moments(draw: Inputs) -> Calls:
    yield Call(*draw.layer(9, 301, 3))
    yield Call(*draw.layer(23, 401, 147))  # large enough for the CPU's packed product


@checks(fused_layer, layer_moments_for(False))
def layer_moments(draw: Inputs) -> Calls:
    for name in ACTIVATIONS:
        yield Call(*draw.gaussians(3, 45), resolve(name))


def _of_layers(function: Function) -> Function:
    """After the input come each layer's means and deviations."""
    return lambda x, *weights, **options: function(
        x, list(zip(weights[::2], weights[1::2], strict=True)), **options
    )


@checks(_of_layers(moments.deep_moments))
def deep_moments(draw: Inputs) -> Calls:
    weights = (*draw.gaussians(21, 5), *draw.gaussians(13, 21), *draw.gaussians(3, 13))
    for covariance in ("full", "diagonal"):
        yield Call(draw.normal(9, 5), *weights, covariance=covariance)


@checks(descent.weighted_gram, deep.weighted_gram)
def weighted_gram(draw: Inputs) -> Calls:
    for diagonal in (False, True):  # several tiles of the outputs, and slices of the units
        yield Call(draw.gaussians(2, 301)[1], draw.normal(2, 13, 301), diagonal)


@checks(moments.conv_moments, moments.conv_moments)  # which has no kernel
def conv_moments(draw: Inputs) -> Calls:
    yield Call(*draw.gaussians(2, 3, 7, 5), *draw.gaussians(4, 3, 3, 3), padding=1)


@checks(moments.pool_moments)
def pool_moments(draw: Inputs) -> Calls:
    for mode in ("avg", "max"):
        yield Call(*draw.gaussians(2, 3, 7, 5), 3, mode, stride=2, padding=1)


@checks(losses.expected_gaussian_nll, losses.expected_gaussian_nll)  # which has no kernel
def expected_gaussian_nll(draw: Inputs) -> Calls:
    yield Call(*draw.gaussians(9, 3), *draw.gaussians(9, 3))


def _cross_entropy(M: Tensor, target: Tensor, *spread: Tensor, **options: Any) -> Tensor:
    """`spread` is Q, or the fields of a `LowRank`."""
    Q = spread[0] if len(spread) == 1 else LowRank(*spread)
    return losses.expected_cross_entropy(M, Q, target, **options)


@checks(_cross_entropy)
def expected_cross_entropy(draw: Inputs) -> Calls:
    M, Q, target = draw.classification(9, 2)
    yield Call(M, target, Q, label_smoothing=0.1)
    M, Q, target = _with_a_lead(*draw.classification(2, 14))  # more than one block of pivots
    yield Call(M, target, Q, points=40)
    yield Call(M, target, draw.normal(2, 14, 3) / 2, Q.diagonal(0, 1, 2), points=20)


@checks(of_each_class)
def class_probabilities(draw: Inputs) -> Calls:
    yield Call(*draw.classification(2, 5)[:2], link="softmax", points=64)


# The public ops choose the rule by the precision, so these name it.
@checks(softmax.independent_cross_entropy_op, independent.independent_cross_entropy)
def independent_cross_entropy(draw: Inputs) -> Calls:
    (M, D), target = draw.gaussians(3, 45), torch.tensor([7, 44, 0], device="cpu")
    yield Call(*_with_a_lead(M, D, target), 0, False)
    yield Call(M, D / 9, target, -100, False)


@checks(softmax.independent_probabilities_op, independent.independent_probabilities)
def independent_probabilities(draw: Inputs) -> Calls:
    for is_softmax in (True, False):
        yield Call(*draw.gaussians(2, 37), is_softmax, False)


def _with_a_lead(M: Tensor, Q: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the label a fair chance among many classes, and in the last rows a near certainty."""
    lead = torch.linspace(4, 9, len(M), dtype=M.dtype, device="cpu")
    return M.scatter(1, target[:, None], lead[:, None]), Q, target


@checks(probability.error_probability)
def error_probability(draw: Inputs) -> Calls:
    # A thread for each row, then a warp with its workspace in shared memory and in global memory.
    for rows, classes in ((131, 2), (9, 5), (2, 21)):
        yield Call(*draw.classification(rows, classes), points=40, seed=-(2**40) - 3)
    yield Call(*_with_a_lead(*draw.classification(2, LIBRARY_CLASSES["cuda"])), points=8, seed=1)
    for rows, classes in ((9, 5), (3, 301)):  # a diagonal, on one warp and on several
        target = torch.arange(rows, device="cpu") * 97 % classes
        yield Call(*_with_a_lead(*draw.gaussians(rows, classes), target), points=16)


@checks(probability.log_correct_probability)
def log_correct_probability(draw: Inputs) -> Calls:
    yield from error_probability(draw)


@checks(kl.gaussian_kl)
def gaussian_kl(draw: Inputs) -> Calls:
    (mean, std), (prior_mean, prior_std) = draw.gaussians(9, 301), draw.gaussians(9, 301)
    yield Call(mean, std, prior_mean, prior_std)
    yield Call(mean, std, prior_mean, prior_std[0, 0], constant=[2])
    yield Call(mean, std[0, 0], prior_mean[0, 0], prior_std[0, 0])
    yield Call(mean, 1e-35 * std, prior_mean, prior_std)  # a ratio that takes float64


def _of_two_tensors(total: Function) -> Function:
    """Each tensor is its mean, ratio, prior mean and prior deviation."""
    return lambda *tensors, **options: total(*zip(tensors[:4], tensors[4:], strict=True), **options)


@checks(_of_two_tensors(kl.total_gaussian_kl))
def total_gaussian_kl(draw: Inputs) -> Calls:
    fixed = (draw.normal(9, 301), None, draw.normal(9, 301), draw.gaussians()[1])
    learned = (draw.normal(1301), draw.normal(1301), draw.normal(1301), draw.gaussians()[1])
    yield Call(*fixed, *learned, constant=[2, 3, 6, 7])


def _on_copies(step: Function) -> Function:
    """One parameter in each role. It gives the KL's change, and the new values and averages."""

    def function(kl_weight: Tensor, prior_std: Tensor, state: Tensor, squares: Tensor) -> Any:
        *moved, grads, prior_means = [list(t.clone()) for t in (*state[:2], squares, *state[2:])]
        values, averages, new_squares = moved
        priors, options = ([prior_means[1]], [prior_std]), ([0, 1, 2], [1, 2, 9], [0.1, 0.2, 0.3])
        change = step(kl_weight, values, grads, averages, new_squares, *priors, *options)
        return change, *map(torch.stack, moved)

    return function


@checks(_on_copies(fused_adam), _on_copies(plain_adam))
def adam(draw: Inputs) -> Calls:
    state, squares = draw.normal(4, 3, 1301) / 2, draw.gaussians(3, 1301)[1]
    yield Call(*draw.gaussians(), state, squares, constant=range(4))


@checks(inverse.kl_inverse)
def kl_inverse(draw: Inputs) -> Calls:
    yield Call(draw.normal(151).sigmoid(), draw.normal(151).exp() / 10)


@checks(inverse.invkl_objective, divergence.invkl_objective)
def invkl_objective(draw: Inputs) -> Calls:
    yield Call(1.2 * draw.normal(151).sigmoid(), 90 * draw.normal(151).exp(), 7.5, 100)


@checks(sampling.standard_normal, plain_sampling.standard_normal)
def standard_normal(draw: Inputs) -> Calls:
    seed, rows, count, units = torch.tensor(2**40 + 5, device="cpu"), 9, 6, 77
    yield Call(seed, [1, 2**32 - rows, 7, 8], rows, count, units, draw.dtype)


def _sampler(*args: Any, activation: Activation) -> Any:
    return sampling.conditional_moments(*args, *activation.kernel_arguments)


@checks(_sampler, plain_sampling.conditional_moments)
def conditional_moments(draw: Inputs) -> Calls:
    draws = (torch.tensor(2**40 + 5, device="cpu"), [2, 11, 3, 4], 6)
    layers = [draw.layer(9, 301, 2), draw.layer(9, 45, 10), draw.layer(2, 45, 23)]
    layers.append(draw.layer(1, 2**13 + 45, 2))  # more than one slice
    for layer in layers:
        yield Call(*layer, *draws, activation=resolve("relu"), constant=range(4))
    for name in ACTIVATIONS:
        yield Call(*draw.layer(2, 45, 2), *draws, activation=resolve(name), constant=range(4))
