"""The moments of the output of a network with one hidden layer, from its input."""

from torch import Tensor

from widegauss import reference
from widegauss.activations import ActivationLike, resolve
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.dense import dense
from widegauss.ops.moments.output import output_moments_op
from widegauss.ops.moments.shared import (
    ACTIVATION,
    batched,
    expanded,
    fake_moments,
    has_kernel,
    twin_options,
)
from widegauss.reference import arguments, linear
from widegauss.reference.arguments import Operand, rows_of

# Up to this many inputs, remaking the first layer tile by tile takes no longer, or little longer,
# than storing it.
FUSED_INPUTS = 64


network_moments_op = define_differentiable(
    "network_moments",
    [
        "Tensor x",
        "Tensor mean0",
        "Tensor std0",
        "Tensor mean1",
        "Tensor std1",
        "Tensor? bias_mean0",
        "Tensor? bias_std0",
    ],
    [*ACTIVATION, "bool diagonal"],
    2,
    fake=lambda *args: fake_moments(args[0].shape[0], args[3], args[-1]),
    twin=lambda *args: reference.network_moments(
        *args[:5], bias_mean0=args[5], bias_std0=args[6], **twin_options(*args[7:])
    ),
    row_arguments=1,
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

    `x` is [..., p], `mean0` is [n, p] and `mean1` is [q, n]. On a CPU with p <= 64, nothing of
    size batch x n is stored; otherwise the first layer is the BLAS's.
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
    if x.device.type == "cpu" and mean0.shape[1] <= FUSED_INPUTS:
        hidden = [None if b is None else b.expand(mean0.shape[0]) for b in biases[:2]]
        M, Q = network_moments_op(
            rows, mean0, expanded(std0, mean0), mean1, std1, *hidden, *options
        )
    else:
        mu, v = linear.preactivations(rows, mean0, std0, *biases[:2], product=dense)
        M, Q = output_moments_op(mu, expanded(v, mu), mean1, std1, *options)
    return batched(x, *linear.add_bias(M, Q, *biases[2:]))
