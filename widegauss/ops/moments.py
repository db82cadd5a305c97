"""Moments of an activation, and of a network's output."""

from typing import Any

from torch import Tensor

from widegauss import reference
from widegauss.activations import ACTIVATIONS, Activation, resolve
from widegauss.ops._registration.registry import define_differentiable
from widegauss.ops.dense import dense
from widegauss.reference import arguments, linear
from widegauss.reference.arguments import Lead, Operand, rows_of

# Up to this many inputs, remaking the first layer tile by tile takes no longer, or little longer,
# than storing it.
FUSED_INPUTS = 64
_ACTIVATION = ["int kind", "float parameter"]


def _options(kind: int, parameter: float, diagonal: bool) -> dict[str, Any]:
    return {
        "activation": Activation(ACTIVATIONS[kind], parameter),
        "covariance": "diagonal" if diagonal else "full",
    }


def _fake_moments(rows: int, weight: Tensor, diagonal: bool) -> tuple[Tensor, Tensor]:
    q = weight.shape[0]
    return weight.new_empty(rows, q), weight.new_empty((rows, q) if diagonal else (rows, q, q))


_activation_moments = define_differentiable(
    "activation_moments",
    ["Tensor mean", "Tensor var"],
    [*_ACTIVATION, "bool central"],
    2,
    fake=lambda mean, *_: (mean.new_empty(mean.shape), mean.new_empty(mean.shape)),
    twin=lambda mean, var, kind, parameter, central: reference.activation_moments(
        mean, var, activation=Activation(ACTIVATIONS[kind], parameter), central=central
    ),
    row_arguments=2,
)
_output_moments = define_differentiable(
    "output_moments",
    ["Tensor mean", "Tensor var", "Tensor weight_mean", "Tensor weight_std"],
    [*_ACTIVATION, "bool diagonal"],
    2,
    fake=lambda *args: _fake_moments(args[0].shape[0], args[2], args[-1]),
    twin=lambda *args: reference.output_moments(*args[:4], **_options(*args[4:])),
    row_arguments=2,
)
_network_moments = define_differentiable(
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
    [*_ACTIVATION, "bool diagonal"],
    2,
    fake=lambda *args: _fake_moments(args[0].shape[0], args[3], args[-1]),
    twin=lambda *args: reference.network_moments(
        *args[:5], bias_mean0=args[5], bias_std0=args[6], **_options(*args[7:])
    ),
    row_arguments=1,
)


def _expanded(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.expand_as(like)


def _batched(like: Tensor, M: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    """M and Q with the leading dimensions of `like`."""
    if like.dim() == 2:
        return M, Q
    return M.reshape(*like.shape[:-1], M.shape[1]), Q.reshape(*like.shape[:-1], *Q.shape[1:])


def activation_moments(
    mean: Tensor, var: Operand, *, activation: str | Activation = "relu", central: bool = False
) -> tuple[Tensor, Tensor]:
    """E[phi] and E[phi^2] for phi = activation(N(mean, var)); with `central`, E[phi] and Var[phi].

    `var` broadcasts to `mean`. A NaN or a negative variance gives NaN.
    """
    phi, lead = resolve(activation), Lead("mean", mean)
    var = _expanded(lead.fitting("var", var, "mean", mean.shape), mean)
    matrices = [rows_of(t if t.dim() else t[None]) for t in (lead.take("mean", mean), var)]
    first, second = _activation_moments(*matrices, phi.kind, phi.parameter, bool(central))
    return first.reshape(mean.shape), second.reshape(mean.shape)


def output_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    activation: str | Activation = "relu",
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
    covariance: str = "full",
) -> tuple[Tensor, Tensor]:
    """The exact mean M [..., q] and covariance Q [..., q, q] of W activation(Y) + bias.

    Y ~ N(mean, var) is [..., n] and W ~ N(weight_mean, weight_std^2) is [q, n], all independent.
    `var` and each std broadcast to their mean. `covariance="diagonal"` gives Q as [..., q].
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std, widen=False
    )
    # Only a GPU reads 16 bits in place.
    if mean.dtype != var.dtype or (mean.dtype != weight_mean.dtype and not mean.is_cuda):
        mean, var = mean.to(weight_mean.dtype), var.to(weight_mean.dtype)
    M, Q = _output_moments(
        rows_of(mean),
        rows_of(_expanded(var, mean)),
        weight_mean,
        _expanded(weight_std, weight_mean),
        phi.kind,
        phi.parameter,
        diagonal,
    )
    return _batched(mean, *linear.add_bias(M, Q, bias_mean, bias_std))


def network_moments(
    x: Tensor,
    mean0: Tensor,
    std0: Operand,
    mean1: Tensor,
    std1: Operand,
    *,
    activation: str | Activation = "relu",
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
    (x, mean0, std0, mean1, std1), biases = arguments.network(
        x, mean0, std0, mean1, std1, (bias_mean0, bias_std0, bias_mean1, bias_std1)
    )
    rows, std1, options = rows_of(x), _expanded(std1, mean1), (phi.kind, phi.parameter, diagonal)
    if x.device.type == "cpu" and mean0.shape[1] <= FUSED_INPUTS:
        hidden = [None if b is None else b.expand(mean0.shape[0]) for b in biases[:2]]
        M, Q = _network_moments(rows, mean0, _expanded(std0, mean0), mean1, std1, *hidden, *options)
    else:
        mu, v = linear.preactivations(rows, mean0, std0, *biases[:2], product=dense)
        M, Q = _output_moments(mu, _expanded(v, mu), mean1, std1, *options)
    return _batched(x, *linear.add_bias(M, Q, *biases[2:]))


def linear_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """The mean and variance of each output of a dense layer whose inputs are independent.

    `mean` is [..., inputs] and `weight_mean` [outputs, inputs]. The outputs are correlated unless
    `var` is 0; `output_moments` gives their covariance.
    """
    return linear.propagate(dense, mean, var, weight_mean, weight_std, bias_mean, bias_std)
