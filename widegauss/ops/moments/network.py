"""The moments of the output of a network with one hidden layer, from its input."""

from typing import Any

import torch
from torch import Tensor

from widegauss._utils.transforms import inside_torch_func
from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.formulas import output as reference
from widegauss.formulas.linear import add_bias, preactivations
from widegauss.ops import arguments
from widegauss.ops._backward import define
from widegauss.ops._library import Function
from widegauss.ops.arguments import (
    ArgumentChecker,
    Operand,
    as_matrix,
    batched,
    expanded,
    has_kernel,
    rows_of,
)
from widegauss.ops.dense import dense
from widegauss.ops.moments import tiles
from widegauss.ops.moments.contraction import fake_moments, uses_products
from widegauss.ops.moments.output import output_moments_op
from widegauss.ops.moments.tiles import NetworkTensors

# Up to this many inputs, the CPU kernel makes the first layer itself, and keeps nothing.
FUSED_INPUTS = 64

_ARGUMENTS = (
    "Tensor x, Tensor mean0, Tensor std0, Tensor mean1, Tensor std1, Tensor? bias_mean0, "
    "Tensor? bias_std0, int kind, float parameter, bool diagonal"
)


def _reference(*args: Any) -> tuple[Tensor, ...]:
    *tensors, kind, parameter, diagonal = args
    phi = Activation.from_kind(kind, parameter)
    return reference.network_moments(*NetworkTensors(*tensors), phi, diagonal)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    *tensors, _kind, _parameter, diagonal = args
    net = NetworkTensors(*tensors)
    return fake_moments(net.x.shape[0], net.mean1, diagonal)


_fused = define(
    f"network_moments({_ARGUMENTS}) -> (Tensor, Tensor)",
    reference=_reference,
    fake=_fake,
    batched=["x"],
)


def _with_room_to_keep(moments: Function) -> Function:
    """Adds the tiled op's third result, which only its kernel fills."""

    def function(x: Tensor, mean0: Tensor, std0: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        *others, keep = rest
        kept = x.new_empty(tiles.kept_entries(x, mean0, std0, keep))
        return *moments(x, mean0, std0, *others), kept

    return function


_tiled = define(
    f"tiled_network_moments({_ARGUMENTS}, bool keep) -> (Tensor, Tensor, Tensor)",
    reference=_with_room_to_keep(_reference),
    fake=_with_room_to_keep(_fake),
    kernel=tiles.forward,
    backward=tiles.backward,
    kept=1,
    follows_autocast=True,
)


def _on_kernels(net: NetworkTensors, phi: Activation, diagonal: bool) -> tuple[Tensor, Tensor]:
    x, mean0, std0, mean1, std1, *biases = net
    std1, options = expanded(std1, mean1), (*phi.kernel_arguments, diagonal)
    full_biases = [None if bias is None else bias.expand(mean0.shape[0]) for bias in biases]
    if x.is_cpu and mean0.shape[1] <= FUSED_INPUTS and not uses_products(x, mean1, diagonal):
        return _fused(x, mean0, expanded(std0, mean0), mean1, std1, *full_biases, *options)
    if inside_torch_func():  # vmap can join the rows of these ops, but not what tiles keep
        mu, v = preactivations(x, mean0, std0, *biases, product=dense)
        return output_moments_op(mu, expanded(v, mu), mean1, std1, *options)
    tensors = (x, mean0, as_matrix(std0), mean1, std1, *full_biases)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    M, Q, _ = _tiled(*tensors, *options, trains)
    return M, Q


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
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The exact mean and covariance of W1 activation(W0 x + b0) + b1, for Gaussian weights.

    The width is taken in tiles. Some are kept for the backward pass, which computes the others
    again: at most 256 MiB, or on a GPU a sixteenth of its memory.

    Args:
        x: the inputs, [..., p].
        mean0: the means of W0, [n, p].
        mean1: the means of W1, [q, n].
        std0, std1: their standard deviations: numbers, or tensors that broadcast to the means.
        activation: a name in `ACTIVATIONS`, an `Activation`, or any elementwise callable.
        bias_mean0, bias_std0: those of b0, which broadcast to [n].
        bias_mean1, bias_std1: those of b1, which broadcast to [q].
        covariance: "full" or "diagonal".
        use_kernels: False runs the reference implementation.

    Returns:
        M [..., q], and Q [..., q, q] or its diagonal [..., q].
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    check = ArgumentChecker("x", x)
    mean0, std0 = check.layer(("mean0", "std0"), mean0, std0, "x", arguments.units("x", x))
    mean1, std1 = check.layer(("mean1", "std1"), mean1, std1, "mean0", mean0.shape[0])
    x, width, outputs = check.tensor("x", x), mean0.shape[0], mean1.shape[0]
    bias0 = check.bias("bias_mean0", bias_mean0, width), check.bias("bias_std0", bias_std0, width)
    bias_mean1 = check.bias("bias_mean1", bias_mean1, outputs)
    bias_std1 = check.bias("bias_std1", bias_std1, outputs)
    if not (use_kernels and has_kernel(phi)):
        M, Q = reference.network_moments(x, mean0, std0, mean1, std1, *bias0, phi, diagonal)
        return add_bias(M, Q, bias_mean1, bias_std1)
    M, Q = _on_kernels(NetworkTensors(rows_of(x), mean0, std0, mean1, std1, *bias0), phi, diagonal)
    return batched(x, *add_bias(M, Q, bias_mean1, bias_std1))
