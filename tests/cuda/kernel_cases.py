"""Awkward inputs for every kernel, shared by the emulator's tests and the GPU's.

Each case takes a `Comparison` and an `Inputs`, and returns its relative error.
"""

import math

import pytest
import torch

from widegauss import reference
from widegauss.activations import ACTIVATIONS, Activation, resolve
from widegauss.formulas import correlated, independent, maximum, tilts
from widegauss.formulas.adam import adam as reference_adam
from widegauss.formulas.covariance import Covariance
from widegauss.formulas.divergence import invkl_objective
from widegauss.formulas.divergence import kl_inverse as upper_bound
from widegauss.formulas.lattice import steps_on
from widegauss.formulas.orthant import margins
from widegauss.ops.even_normals import table_for_kernels
from widegauss.ops.selftest import relative_error

RELU = resolve("relu")
PARAMETERS = {"leaky_relu": 0.2, "elu": 1.3, "celu": 0.6, "hardtanh": (-0.3, 0.9)}
PHIS = [Activation(name, PARAMETERS.get(name)) for name in ACTIVATIONS]
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}
CASES = {}


def case(*settings, **named):
    """Registers the function once for each tuple of arguments."""

    def register(function):
        for label, args in [*(("-".join(map(str, s)), s) for s in settings), *named.items()]:
            CASES[f"{function.__name__}-{label}"] = lambda compare, draw, args=args: function(
                compare, draw, *args
            )
        return function

    return register


def laid_out(tensor, layout):
    rows, columns = tensor.shape
    if layout == "transposed":
        return tensor.T.contiguous().T
    if layout == "shifted":  # dense, but one element past an aligned address
        return tensor.new_empty(rows * columns + 1)[1:].view(rows, columns).copy_(tensor)
    if layout == "gaps":
        return tensor.new_empty(rows, 2 * columns + 3)[:, 1 : 2 * columns : 2].copy_(tensor)
    if layout == "column":
        return tensor[:, :1].contiguous().expand(rows, columns)
    if layout == "number":
        return tensor[:1, :1].clone().expand(rows, columns)
    return tensor


def layer(draw, rows, units, outputs):
    return [*draw.gaussians(rows, units), *draw.gaussians(outputs, units)]


LAYOUTS = {
    "transposed": (["transposed"] * 4,),
    "shifted": (["shifted"] * 4,),
    "gaps": (["gaps"] * 4,),
    "broadcast": (["dense", "column", "dense", "number"],),
}


@case(*[(kind, kind % 2 == 0) for kind in range(len(PHIS))])
def activation_moments(compare, draw, kind, central):
    return compare.activation_moments(draw.gaussians(7, 151), PHIS[kind], central)


@case(**LAYOUTS)
def activation_layouts(compare, draw, layouts):
    hidden = list(map(laid_out, draw.gaussians(3, 36), layouts))
    return max(compare.activation_moments(hidden, RELU, needs=needs) for needs in (1, 2))


@case(*[(kind,) for kind in range(len(PHIS))])
def layer_moments(compare, draw, kind):
    return compare.layer_moments(draw.gaussians(3, 151), PHIS[kind])


@case(**LAYOUTS)
def layer_layouts(compare, draw, layouts):
    hidden = list(map(laid_out, draw.gaussians(3, 36), layouts))
    return max(compare.layer_moments(hidden, RELU, needs) for needs in (1, 2))


# Relu in float32 has its own root and reciprocal.
@case((0.0,), (-0.0,), (1e-42,), (2.0**-100,), (2.0**100,), (1e36,))
def extreme_variance(compare, draw, variance):
    tensors = layer(draw, 3, 40, 2)
    tensors[1][:, ::7] = variance
    return max(compare.activation_moments(tensors[:2], RELU), compare.output_moments(tensors, RELU))


# Rows, units and outputs: each register size filled and one over, and each tile's edges.
@case(
    (1, 1, 1), (8, 256, 2), (9, 257, 2), (33, 515, 2), (17, 300, 3), (3, 129, 4), (5, 77, 5),
    (19, 523, 10), (2, 260, 11), (9, 259, 16), (35, 70, 17), (6, 131, 33), (2, 37, 128),
    (2, 9, 139),
)  # fmt: skip
def output_moments(compare, draw, rows, units, outputs):
    return compare.output_moments(layer(draw, rows, units, outputs), RELU)


# Relu in float32 on whole, aligned packs has kernels of its own.
@case((9, 260, 2), (33, 132, 3), (19, 524, 10), (17, 260, 16), (64, 4, 5))
def output_dense(compare, draw, rows, units, outputs):
    return compare.output_moments(layer(draw, rows, units, outputs), RELU)


@case((5, 15), (19, 6), (19, 9))
def output_dense_broadcast(compare, draw, rows, needs):
    tensors = list(map(laid_out, layer(draw, rows, 36, 9), LAYOUTS["broadcast"][0]))
    return compare.output_moments(tensors, RELU, diagonal=needs == 6, needs=needs)


@case((9, 261, 1), (3, 40, 10), (34, 45, 19), (17, 35, 263))
def output_diagonal(compare, draw, rows, units, outputs):
    return compare.output_moments(layer(draw, rows, units, outputs), RELU, diagonal=True)


@case(*[(kind,) for kind in range(1, len(PHIS))])
def output_activations(compare, draw, kind):
    return max(compare.output_moments(layer(draw, 3, 21, q), PHIS[kind]) for q in (2, 17))


@case(**LAYOUTS)
def output_layouts(compare, draw, layouts):
    layers = [list(map(laid_out, layer(draw, 5, 36, q), layouts)) for q in (2, 17)]
    return max(compare.output_moments(tensors, RELU) for tensors in layers)


@case((1,), (2,), (5,), (8,))
def output_some_gradients(compare, draw, needs):
    return max(compare.output_moments(layer(draw, 9, 21, q), RELU, needs=needs) for q in (2, 17))


@case((2, 17001, 2), (531, 5, 2))
def output_many_slices(compare, draw, rows, units, outputs):
    return compare.output_moments(layer(draw, rows, units, outputs), RELU)


@case(half=(torch.float16,), bfloat=(torch.bfloat16,))
def output_16_bits(compare, draw, storage):
    errors = []
    for q, units, layouts in ((2, 261, ("dense", "column")), (16, 38, ()), (17, 36, ("gaps",))):
        tensors = layer(draw, 5, units, q)
        tensors[:2] = [t.to(storage) for t in tensors[:2]]
        tensors[: len(layouts)] = map(laid_out, tensors, layouts)
        errors.append(compare.output_moments(tensors, RELU))
    return max(errors)


@case(half=(torch.float16,), bfloat=(torch.bfloat16,))
def output_dense_16_bits(compare, draw, storage):
    errors = []
    for rows, q, layout in ((9, 2, "column"), (3, 4, ""), (19, 10, ""), (3, 16, "")):
        tensors = layer(draw, rows, 36, q)
        tensors[:2] = tensors[0].to(storage), laid_out(tensors[1].to(storage), layout)
        errors.append(compare.output_moments(tensors, RELU))
    return max(errors)


# Rows, outputs and units: one tile and several, one slice and several, and nothing at all.
@case((1, 1, 1), (9, 10, 37), (3, 23, 45), (2, 3, 600), (0, 3, 5), (3, 3, 0))
def weighted_gram(compare, draw, rows, outputs, units):
    slope, variance = draw.gaussians(rows, units)
    own, shared = draw.normal(rows, outputs, units), draw.normal(outputs, units)
    return max(
        compare.weighted_gram(variance, slope, own, False),
        compare.weighted_gram(variance, None, own, True),
        compare.weighted_gram(variance, slope, shared, True),
        compare.weighted_gram(variance, None, shared, False),
    )


@case(("transposed",), ("gaps",), ("column",))
def weighted_gram_layouts(compare, draw, layout):
    slope, variance = (laid_out(t, layout) for t in draw.gaussians(5, 36))
    return compare.weighted_gram(variance, slope, draw.normal(3, 5, 36).transpose(0, 1), False)


@case((0, 5, 2), (3, 0, 2), (0, 5, 17), (3, 0, 17))
def empty(compare, draw, rows, units, outputs):
    tensors = layer(draw, rows, units, outputs)
    return max(
        compare.activation_moments(tensors[:2], RELU),
        compare.layer_moments(tensors[:2], RELU),
        compare.output_moments(tensors, RELU),
        compare.gaussian_kl([*tensors[:2], *draw.gaussians()]),
        compare.conditional_moments(tensors, RELU, 3),
        compare.standard_normal(rows, 3, units, draw.dtype),
    )


# Rows, classes and points. The largest workspaces are in global memory.
@case((131, 2, 64), (3, 3, 1), (5, 4, 33), (3, 10, 70), (4, 21, 7), (2, 40, 16))
def error_probability(compare, draw, rows, classes, points):
    problem = draw.classification(rows, classes)
    return max(compare.error_probability(problem, points, log) for log in (False, True))


@case((2,), (5,))
def log_correct_far_in_the_tail(compare, draw, classes):
    M, Q, target = draw.classification(3, classes)
    M[torch.arange(3), target] -= 30  # the probability itself is too small for float32
    return compare.error_probability((M, Q, target), 70, True)


def with_slopes(plain, first, second, *rest, **options):
    """The twin's result in float64, and its derivatives by the first two arguments."""
    pair = [t.detach().double().requires_grad_() for t in (first, second)]
    result = plain(*pair, *rest, **options)
    return [result, *torch.autograd.grad(result.sum(), pair)]


REFERENCES = {False: reference.error_probability, True: reference.log_correct_probability}


@case((3, 4, 33, False), (4, 37, 7, True))
def factored_error_probability(compare, draw, rows, classes, points, log_correct):
    """The kernel is given all but the first row."""
    M, Q, target = draw.classification(rows, classes)
    seed, steps = torch.tensor(5), steps_on(M.device, points, classes - 2)
    exact = with_slopes(REFERENCES[log_correct], M, Q, target, points=points, seed=seed)
    pair = [t[1:].double().requires_grad_() for t in (M, Q)]
    means, covariance = margins(*pair, target[1:])
    factored = [means, torch.linalg.cholesky(covariance)]
    given = [t.detach().to(M.dtype) for t in factored]
    options = (seed, steps, points, log_correct, True, 1)
    result, *slopes = compare._call("factored_error_probability", *given, *options)
    by_pair = torch.autograd.grad(factored, pair, [t.cpu().double() for t in slopes])
    return relative_error([result, *by_pair], [t[1:] for t in exact])


# Rows, classes, points, and the label's lead. Above 128 classes a block has eight warps.
@case((5, 3, 32, 0), (3, 37, 9, 3), (3, 5, 32, 12), (2, 5, 32, -8), (3, 300, 8, 5))
def diagonal_error_probability(compare, draw, rows, classes, points, lead, own_variance=1):
    M, D = draw.gaussians(rows, classes)
    target = torch.arange(rows) * 97 % classes
    M[torch.arange(rows), target] += lead
    D[torch.arange(rows), target] += own_variance - 1
    errors = []
    for log_correct in (False, True) if lead >= 0 else (True,):
        exact = with_slopes(REFERENCES[log_correct], M, D + 1, target, points=points)
        args = ("diagonal_error_probability", M, D + 1, target, points, log_correct)
        found = compare._call(*args, False) + compare._call(*args, True)
        errors.append(relative_error(found, [exact[0], *exact]))
    return max(errors)


@case((3, 5, 0), (2, 37, 40), (2, 5, -30), (1, 130, 5))
def diagonal_error_probability_with_quiet_rivals(compare, draw, rows, classes, lead):
    return diagonal_error_probability(compare, draw, rows, classes, 16, lead, own_variance=100)


@case((2, True), (5, True), (5, False))
def log_correct_with_tiny_noise(compare, draw, classes, full):
    """In float32 the slopes by Q are shortened, and so are the twin's."""
    M, _, target = draw.classification(3, classes)
    M[torch.arange(3), target] -= 8
    D = torch.full_like(M, 2.0**-80)
    pair = [t.requires_grad_() for t in (M, torch.diag_embed(D) if full else D)]
    seed, steps = torch.tensor(5), steps_on(M.device, 32, classes - 2)
    exact = reference.log_correct_probability(*pair, target, seed=seed)
    name, lattice = (
        ("error_probability", (seed, steps)) if full else ("diagonal_error_probability", ())
    )
    found = compare._call(name, *(t.detach() for t in pair), target, *lattice, 32, True, True)
    return relative_error(found, [exact, *torch.autograd.grad(exact.sum(), pair)])


def with_a_masked_class(draw, rows, classes, variance):
    """Row 0 is led by its label, row 1 is ignored, and row 2 has a class at -inf."""
    M, D = draw.gaussians(rows, classes)
    target = torch.arange(rows) * 97 % classes
    M[0, 0], target[1], M[2, target[2] - 1] = 8, -100, -torch.inf
    return M, variance * D, target


# Rows, classes and the variances' scale. Above 32 near classes, their curves are found twice.
@case((5, 3, 1), (3, 37, 0), (3, 70, 1), (3, 41, 9))
def independent_cross_entropy(compare, draw, rows, classes, variance):
    M, D, target = with_a_masked_class(draw, rows, classes, variance)
    exact = with_slopes(independent.independent_cross_entropy, M, D, target, -100, False)
    args = ("independent_cross_entropy", M, D, target, -100, False)
    found = compare._call(*args, False) + compare._call(*args, True)
    return relative_error(found, [exact[0], *exact])


@case((5, 3, 1, True), (3, 70, 1, True), (3, 35, 9, True), (3, 4, 9, False), (3, 35, 9, False))
def independent_probabilities(compare, draw, rows, classes, variance, softmax):
    M, D, _ = with_a_masked_class(draw, rows, classes, variance)
    leaves = [t.detach().double().requires_grad_() for t in (M, D)]
    exact, incoming = (
        independent.independent_probabilities(*leaves, softmax, False),
        draw.normal(rows, classes),
    )
    (p,) = compare._call("independent_probabilities", M, D, softmax, False)
    found = compare._call("independent_probabilities_backward", incoming, M, D, p, softmax, False)
    return relative_error([p, *found], [exact, *torch.autograd.grad(exact, leaves, incoming)])


# Classes, the factor's rank or None for a full Q, and pairs of points.
@case((3, None, 5), (26, None, 33), (5, 0, 7), (35, 6, 40), (131, 1, 40))
def correlated_softmax(compare, draw, classes, rank, pairs):
    M, D, target = with_a_masked_class(draw, 3, classes, 1)
    M[0, 0], Q = 2, draw.normal(3, classes, rank or 0) / 3
    if rank is None:
        Q, D = draw.classification(3, classes)[1], D[:, :0]
    table = table_for_kernels(M, pairs, Q.shape[2], min(D.shape[1], 9))
    leaves = [t.detach().double().requires_grad_() for t in (M, Q, D)]
    wide, normals, incoming = Covariance(*leaves[1:]), table[:, :pairs], draw.normal(3, classes)
    loss = correlated.correlated_cross_entropy(leaves[0], wide, target, -100, normals)
    averages = correlated.correlated_softmax(leaves[0], wide, classes < 9, normals)
    exact = [loss, *torch.autograd.grad(loss.sum(), leaves, materialize_grads=True)]
    exact += averages[: 2 + (classes < 9)]
    exact += torch.autograd.grad(averages[0], leaves, incoming, materialize_grads=True)

    label = target.clamp(min=0)[:, None]
    direction, offset, moved = (t[:, 0] for t in tilts.toward_errors(M, Covariance(Q, D), label))
    loss_args = (moved, Q, D, target, direction, offset, table, -100, pairs, True)
    direction, offset, moved = tilts.toward_each_class(M, Covariance(Q, D))
    by_class = [compare.place(t) for t in (direction, offset, moved.softmax(2)) if classes < 9]
    found = compare._call("correlated_cross_entropy", *loss_args)
    found += compare._call("correlated_softmax", M, Q, D, table, by_class, pairs)
    found += compare._call("correlated_softmax_backward", incoming, M, Q, D, table, pairs)
    return relative_error(found, exact)


# Each axis has its size, and then the fields of an `Axis`.
@case(
    overlapping=((1, 1, 1, 0, 1, False), (7, 3, 2, 1, 1, False), (30, 3, 1, 1, 1, False)),
    spread=((4, 2, 1, 0, 2, False), (5, 2, 3, 1, 1, True), (3, 2, 2, 0, 1, True)),
)
def max_pool_moments(compare, draw, *sized):
    mean, var = draw.gaussians(2, *(size for size, *_ in sized))
    axes = [maximum.Axis(*fields) for _, *fields in sized]
    leaves = [t.detach().double().requires_grad_() for t in (mean, var)]
    exact = maximum.of_many(*maximum.stacked_windows(*leaves, axes))
    incoming = [draw.normal(*result.shape) for result in exact]
    sizes = [n for a, count in zip(axes, exact[0].shape[1:], strict=True) for n in (count, *a[:4])]
    args = (mean, var, maximum.rule(math.prod(axis.taps for axis in axes), mean), sizes)
    found = compare._call("max_pool_moments", *args)
    found += compare._call("max_pool_moments_backward", *incoming, *args)
    return relative_error(found, [*exact, *torch.autograd.grad(exact, leaves, incoming)])


@case((1,), (300,))
def kl_inverse(compare, draw, size):
    risk, budget = draw.normal(size).sigmoid(), draw.normal(size).exp() / 10
    return max(
        relative_error(
            compare._call("kl_inverse", risk, budget, False),
            with_slopes(upper_bound, risk, budget, False),
        ),
        relative_error(
            compare._call("invkl_objective", 1.2 * risk, 900 * budget, 7.5, 100),
            with_slopes(invkl_objective, 1.2 * risk, 900 * budget, 7.5, 100),
        ),
    )


# The tensors' sizes, and how many have a learned deviation. One launch holds 60 tensors.
@case(few=((5003, 0, 1, 1030), 2), fixed=((77,), 0), many=((3,) * 62, 61))
def total_gaussian_kl(compare, draw, sizes, learned):
    means, ratios, prior_means = ([draw.normal(size) for size in sizes] for _ in range(3))
    lists = [means, ratios[:learned], prior_means, [draw.gaussians()[1] for _ in sizes]]
    doubles = [[t.detach().double().requires_grad_() for t in tensors] for tensors in lists]
    fixed = [None] * (len(sizes) - learned)
    exact = reference.total_gaussian_kl(doubles[0], doubles[1] + fixed, *doubles[2:])
    gradients = torch.autograd.grad(-2 * exact, doubles[0] + doubles[1])
    placed = [list(map(compare.place, tensors)) for tensors in lists]
    found = compare._call("total_gaussian_kl", *placed)
    found += compare._call("total_gaussian_kl_backward", means[0].new_tensor(-2), *placed)
    return relative_error(found, [exact, *gradients])


# The parameters' sizes; their roles take turns. One launch holds about 45.
@case(few=((1030, 5003, 77, 0, 1),), many=((3,) * 50,))
def adam(compare, draw, sizes):
    roles, steps = [(i + 1) % 3 for i in range(len(sizes))], list(range(1, len(sizes) + 1))
    values, grads, averages = ([draw.normal(size) / 2 for size in sizes] for _ in range(3))
    squares, means = [draw.gaussians(size)[1] for size in sizes], sizes[::3]
    priors = [draw.normal(size) for size in means], [draw.gaussians()[1] for _ in means]
    lists, weight = [values, grads, averages, squares, *priors], values[0].new_tensor(0.7)
    options = (roles, steps, [0.1 / step for step in steps])
    exact = [[t.double().clone() for t in tensors] for tensors in lists]
    change = reference_adam(weight.double(), *exact, *options)
    placed = [list(map(compare.place, tensors)) for tensors in lists]
    found = compare._call("adam", weight, *placed, *options)
    moved, expected = ([torch.cat(each[i]) for i in (0, 2, 3)] for each in (placed, exact))
    return relative_error([*found, *moved], [change, *expected])


@case((1e-35,), (1e-3,))
def gaussian_kl_of_a_narrow_posterior(compare, draw, ratio):
    mean, std = draw.gaussians(1, 50)
    return compare.gaussian_kl([mean, std * ratio, *draw.gaussians(1, 50)])


# The size, which operands are single numbers, and which gradients are wanted.
@case((1, 0, 15), (4099, 0, 15), (1027, 0b1010, 15), (3001, 0b1110, 1), (515, 0b0100, 14))
def gaussian_kl(compare, draw, size, numbers, needs):
    operands = [*draw.gaussians(1, size), *draw.gaussians(1, size)]
    operands[0] = laid_out(operands[0], "shifted")
    operands = [t[0, 0].clone() if numbers >> i & 1 else t for i, t in enumerate(operands)]
    return compare.gaussian_kl(operands, needs)


@case((1, 1, 1), (3, 7, 151))
def standard_normal(compare, draw, rows, count, units):
    return compare.standard_normal(rows, count, units, draw.dtype)


# Rows, units, outputs and draws.
@case(
    (1, 1, 1, 1), (5, 259, 2, 7), (2, 300, 10, 4), (1, 37, 23, 5), (9, 301, 11, 7), (1, 8197, 2, 3)
)
def conditional_moments(compare, draw, rows, units, outputs, count):
    return compare.conditional_moments(layer(draw, rows, units, outputs), RELU, count)


@case(*[(kind,) for kind in range(1, len(PHIS))])
def conditional_activations(compare, draw, kind):
    layouts = ["gaps", "column", "transposed", "number"]
    tensors = list(map(laid_out, layer(draw, 2, 45, 2), layouts))
    return compare.conditional_moments(tensors, PHIS[kind], 4)


every_case = pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
        for name in CASES
        for dtype in TOLERANCES
        if dtype == torch.float32 or "16_bits" not in name
    ],
)
