"""The moments of the output of a network with one hidden layer, from its input."""

from typing import Any

import torch
from torch import Tensor

from widegauss import reference
from widegauss._utils.transforms import inside_torch_func
from widegauss.activations import ActivationLike, resolve
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.dense import dense
from widegauss.ops.moments import tiles
from widegauss.ops.moments.contraction import is_for_the_blas
from widegauss.ops.moments.output import output_moments_op
from widegauss.ops.moments.shared import (
    ACTIVATION,
    as_matrix,
    batched,
    expanded,
    fake_moments,
    has_kernel,
    twin_options,
)
from widegauss.reference import arguments, linear
from widegauss.reference.arguments import Operand, rows_of

# Up to this many inputs, the CPU kernel makes the first layer itself, and keeps nothing.
FUSED_INPUTS = 64

_TENSORS = [
    "Tensor x",
    "Tensor mean0",
    "Tensor std0",
    "Tensor mean1",
    "Tensor std1",
    "Tensor? bias_mean0",
    "Tensor? bias_std0",
]


def _twin(*args: Any) -> tuple[Tensor, Tensor]:
    *layers, bias_mean0, bias_std0 = args[:7]
    options = twin_options(*args[7:10])
    return reference.network_moments(*layers, bias_mean0=bias_mean0, bias_std0=bias_std0, **options)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    net, diagonal = tiles.Network(*args[:7]), args[9]
    return fake_moments(net.x.shape[0], net.mean1, diagonal)


def _fake_tiled(*args: Any) -> tuple[Tensor, ...]:
    x, mean0, std0, *_, keep = args
    return *_fake(*args), x.new_empty(tiles.kept_entries(x, mean0, std0, keep))


_fused = define_differentiable(
    "network_moments",
    _TENSORS,
    [*ACTIVATION, "bool diagonal"],
    2,
    fake=_fake,
    twin=_twin,
    row_arguments=1,
)
_tiled = define_differentiable(
    "tiled_network_moments",
    _TENSORS,
    [*ACTIVATION, "bool diagonal", "bool keep"],
    2,
    fake=_fake_tiled,
    twin=_twin,
    kernel=tiles.forward,
    backward_kernel=tiles.backward,
    kept=1,
)


def network_moments(
    x: Tensor,
    mean0: Tensor,
    std0: Operand,
    mean1: Tensor,
    std1: Operand,
    *,
    activation: ActivationLike = "relu",
    bias_mean0: Operand | None = None,
    bias_std0: Operand | None = None,
    bias_mean1: Operand | None = None,
    bias_std1: Operand | None = None,
    covariance: str = "full",
) -> tuple[Tensor, Tensor]:
    """The exact mean and covariance of W1 activation(W0 x + b0) + b1, as in `output_moments`.

    `x` is [..., p], `mean0` is [n, p] and `mean1` is [q, n]. The width is taken in tiles. At most
    256 MiB of them are kept for the backward pass, which computes the others again.
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    if not has_kernel(phi):
        return reference.network_moments(
            x,
            mean0,
            std0,
            mean1,
            std1,
            activation=phi,
            bias_mean0=bias_mean0,
            bias_std0=bias_std0,
            bias_mean1=bias_mean1,
            bias_std1=bias_std1,
            covariance=covariance,
        )
    (x, mean0, std0, mean1, std1), biases = arguments.network(
        x, mean0, std0, mean1, std1, (bias_mean0, bias_std0, bias_mean1, bias_std1)
    )
    rows, std1, options = rows_of(x), expanded(std1, mean1), (phi.kind, phi.parameter, diagonal)
    hidden = [None if b is None else b.expand(mean0.shape[0]) for b in biases[:2]]
    many_outputs = is_for_the_blas(x, mean1, diagonal)
    if x.is_cpu and mean0.shape[1] <= FUSED_INPUTS and not many_outputs:
        M, Q = _fused(rows, mean0, expanded(std0, mean0), mean1, std1, *hidden, *options)
    elif inside_torch_func():  # vmap can join the rows of these ops, but not what tiles keep
        mu, v = linear.preactivations(rows, mean0, std0, *biases[:2], product=dense)
        M, Q = output_moments_op(mu, expanded(v, mu), mean1, std1, *options)
    else:
        net = (rows, mean0, as_matrix(std0), mean1, std1, *hidden)
        trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in net)
        M, Q = _tiled(*net, *options, trains)
    return batched(x, *linear.add_bias(M, Q, *biases[2:]))
