"""Seeded inputs for the op tests, and one small call of every op."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import widegauss as wg
from widegauss.activations import ACTIVATIONS
from widegauss.ops.kl import total_gaussian_kl

DTYPES = [torch.float32, torch.float64]
# Of a sum over the units, relative to the largest entry of the result.
ROUNDING = {torch.float32: 2e-5, torch.float64: 1e-12}


class Random:
    """The same numbers on every device and in both precisions."""

    def __init__(self, device, dtype=torch.float64, seed=0):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def positive(self, *shape):
        return (0.2 + torch.rand(shape, generator=self.generator)).to(self.device, self.dtype)

    def layer(self, outputs, inputs):
        scale = max(inputs, 1) ** -0.5
        return [self.normal(outputs, inputs) * scale, self.positive(outputs, inputs) * scale]

    def output(self, rows, units, outputs):
        return [self.normal(rows, units), self.positive(rows, units), *self.layer(outputs, units)]

    def network(self, rows, inputs, units, outputs):
        return [self.normal(rows, inputs), *self.layer(units, inputs), *self.layer(outputs, units)]

    def gaussians(self, rows, classes):
        root = self.normal(rows, classes, classes + 2) / (classes + 2) ** 0.5
        return [self.normal(rows, classes), root @ root.mT]

    def labels(self, rows, classes):
        return torch.randint(classes, (rows,), generator=self.generator).to(self.device)


def _labels(M):
    return torch.arange(M.shape[0], device=M.device) % M.shape[1]


def _total_kl(ops, fixed, learned, log_std_ratio):
    total = total_gaussian_kl if ops is wg else ops.total_gaussian_kl
    prior_means = [torch.zeros_like(fixed), torch.ones_like(learned)]
    prior_stds = [fixed.new_full((), 0.5), fixed.new_full((), 2.0)]
    return total([fixed, learned], [None, log_std_ratio], prior_means, prior_stds)


def _deep(ops, x, *weights, **options):
    return ops.deep_moments(x, list(zip(weights[::2], weights[1::2], strict=True)), **options)


def _convolution_and_pools(ops, *tensors):
    mean, var = ops.conv_moments(*tensors, padding=1)
    windows = [(3, "max"), (2, "max"), (2, "avg")]
    return tuple(m for window in windows for m in ops.pool_moments(mean, var, *window))


def _losses(ops, noise_var, M, Q):
    D = Q.diagonal(dim1=1, dim2=2)
    return (
        ops.expected_cross_entropy(M[:, :2], Q[:, :2, :2], _labels(M) % 2),
        ops.expected_cross_entropy(M, noise_var, _labels(M), label_smoothing=0.1),
        ops.expected_gaussian_nll(M, D, M.flip(1), noise_var),
        ops.class_probabilities(M, D, "softmax"),
        ops.class_probabilities(M, noise_var),
    )


def _on_points(ops, M, Q, D):
    return (
        ops.expected_cross_entropy(M, Q, _labels(M), label_smoothing=0.1, points=16),
        ops.expected_cross_entropy(M, wg.LowRank(Q[..., :2], D), _labels(M), points=16),
        ops.class_probabilities(M, Q, "softmax", points=32),
    )


# name: (the inputs for a number of rows, the call on `wg` or `wg.reference`)
CASES = {
    "activation_moments": (
        lambda r, rows: [r.normal(rows, 7), r.positive(rows, 7)],
        lambda ops, *t: ops.activation_moments(*t),
    ),
    "output_moments": (
        lambda r, rows: r.output(rows, 9, 3),
        lambda ops, *t: ops.output_moments(*t),
    ),
    "network_moments": (
        lambda r, rows: r.network(rows, 4, 9, 3),
        lambda ops, *t: ops.network_moments(*t),
    ),
    "network_moments_many_inputs": (
        lambda r, rows: r.network(rows, 300, 2, 2),
        lambda ops, *t: ops.network_moments(*t),
    ),
    "linear_moments": (
        lambda r, rows: r.output(rows, 9, 3),
        lambda ops, *t: ops.linear_moments(*t),
    ),
    "deep_moments": (
        lambda r, rows: [*r.network(rows, 4, 9, 6), *r.layer(3, 6)],
        lambda ops, *t: _deep(ops, *t),
    ),
    "conv_and_pool_moments": (
        lambda r, rows: [
            r.normal(rows, 2, 6),
            r.positive(rows, 2, 6),
            r.normal(4, 2, 3),
            r.positive(4, 2, 3),
        ],
        _convolution_and_pools,
    ),
    "expected_losses": (lambda r, rows: [r.positive(rows, 3), *r.gaussians(rows, 3)], _losses),
    "correlated_softmax": (
        lambda r, rows: [*r.gaussians(rows, 3), r.positive(rows, 3)],
        _on_points,
    ),
    "error_probability": (
        lambda r, rows: r.gaussians(rows, 4),
        lambda ops, M, Q: (ops.error_probability(M, Q, _labels(M), points=16, seed=3),),
    ),
    "log_correct_probability": (
        lambda r, rows: r.gaussians(rows, 4),
        lambda ops, M, Q: (ops.log_correct_probability(M, Q, _labels(M), points=16, seed=3),),
    ),
    "diagonal_error_probability": (
        lambda r, rows: [r.normal(rows, 4), r.positive(rows, 4)],
        lambda ops, M, D: (
            ops.error_probability(M, D, _labels(M), points=64),
            ops.log_correct_probability(M, D, _labels(M), points=64),
        ),
    ),
    "total_gaussian_kl": (
        lambda r, rows: [r.normal(rows, 7), r.normal(3), r.normal(3) / 2],
        lambda ops, *t: (_total_kl(ops, *t),),
    ),
    "gaussian_kl": (
        lambda r, rows: [r.normal(rows, 7), r.positive(rows, 7), r.normal(rows, 7), r.positive(7)],
        lambda ops, *t: (ops.gaussian_kl(*t),),
    ),
    "kl_inverse": (
        lambda r, rows: [r.positive(rows, 2) / 2, r.positive(rows, 2) / 4],
        lambda ops, *t: (ops.kl_inverse(*t),),
    ),
}


def case(name, device, dtype=torch.float64, rows=5, seed=0, ops=wg):
    """A function that returns a tuple of tensors, and its inputs."""
    make, call = CASES[name]
    return (lambda *tensors: call(ops, *tensors)), make(Random(device, dtype, seed), rows)


def scalar(results):
    """A number that weighs every entry differently, so that Q's gradient is not symmetric."""
    total = 0
    for result in results:
        index = torch.arange(result.numel(), device=result.device, dtype=torch.float64)
        total = total + (result * torch.cos(index * 1.7).reshape(result.shape)).sum()
    return total


def leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def values_and_gradients(function, tensors):
    tensors = leaves(tensors)
    results = function(*tensors)
    return [*(r.detach() for r in results), *torch.autograd.grad(scalar(results), tensors)]


def doubled(tensors):
    return [tensor.double() for tensor in tensors]


def assert_near(actual, expected, tolerance=None):
    """Each tensor is within `tolerance` of its counterpart, relative to its largest entry."""
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape, f"tensor {i}"
        if ours.numel():
            error, size = (ours.double() - theirs).abs().max().item(), theirs.abs().max().item()
            assert error <= (tolerance or ROUNDING[ours.dtype]) * size, f"tensor {i}"


def assert_same(actual, expected):
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), f"tensor {i}"


both = pytest.mark.parametrize("ops", [wg, wg.reference], ids=["kernel", "reference"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["float32", "float64"])
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
every_case = pytest.mark.parametrize("name", CASES)


def native_calls(work, device):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        work()
    prefix = f"widegauss_{device.type}::"
    return {e.name.removeprefix(prefix) for e in trace.events() if e.name.startswith(prefix)}
