"""The moments of a network's output, from those of its last preactivations."""

from typing import Any

from torch import Tensor

from widegauss.activations import Activation, ActivationLike, resolve
from widegauss.ops import arguments
from widegauss.ops._backward import BackwardOp
from widegauss.ops._library import Gradients, Op, OpFunction, differentiable
from widegauss.ops.arguments import Operand, batched, expanded, has_kernel, rows_of
from widegauss.ops.moments.contraction import contract, contract_backward, fake_moments
from widegauss.reference import output as reference
from widegauss.reference.linear import add_bias


def _reference(
    mean: Tensor,
    var: Tensor,
    weight_mean: Tensor,
    weight_std: Tensor,
    kind: int,
    parameter: float,
    diagonal: bool,
) -> tuple[Tensor, ...]:
    mean, var = mean.to(weight_mean.dtype), var.to(weight_mean.dtype)
    phi = Activation.from_kind(kind, parameter)
    return reference.output_moments(mean, var, weight_mean, weight_std, phi, diagonal)


def _fake(mean: Tensor, var: Tensor, weight_mean: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, diagonal = rest
    return fake_moments(mean.shape[0], weight_mean, diagonal)


_op = Op(
    "output_moments(Tensor mean, Tensor var, Tensor weight_mean, Tensor weight_std, int kind, "
    "float parameter, bool diagonal) -> (Tensor, Tensor)",
    reference=_reference,
    fake=_fake,
    kernel=contract,
    batched=["mean", "var"],
)
_backward_op = BackwardOp(_op, results=2, kernel=contract_backward)


class OutputMoments(OpFunction):
    @staticmethod
    def forward(
        mean: Tensor,
        var: Tensor,
        weight_mean: Tensor,
        weight_std: Tensor,
        kind: int,
        parameter: float,
        diagonal: bool,
    ) -> Any:
        return _op(mean, var, weight_mean, weight_std, kind, parameter, diagonal)

    @staticmethod
    def backward(ctx: Any, grad_M: Tensor, grad_Q: Tensor) -> Gradients:
        inputs = (*ctx.saved_tensors, *ctx.options)
        return _backward_op(grad_M, grad_Q, *inputs, needs=ctx.needs_input_grad)


output_moments_op = differentiable(_op, OutputMoments)


def output_moments(
    mean: Tensor,
    var: Operand,
    weight_mean: Tensor,
    weight_std: Operand,
    *,
    activation: ActivationLike = "relu",
    bias_mean: Operand | None = None,
    bias_std: Operand | None = None,
    covariance: str = "full",
    use_kernels: bool = True,
) -> tuple[Tensor, Tensor]:
    """The exact mean and covariance of W activation(Y) + bias, for independent Gaussian entries.

    Args:
        mean: the means of the preactivations Y, [..., n].
        var: their variances: a number, or a tensor that broadcasts to `mean`.
        weight_mean: the means of W, [q, n].
        weight_std: their standard deviations, which broadcast to `weight_mean`.
        activation: a name in `ACTIVATIONS`, an `Activation`, or any elementwise callable.
        bias_mean, bias_std: numbers, or tensors that broadcast to [q].
        covariance: "full" or "diagonal".
        use_kernels: False runs the reference implementation.

    Returns:
        M [..., q], and Q [..., q, q] or its diagonal [..., q].
    """
    phi, diagonal = resolve(activation), arguments.is_diagonal(covariance)
    fused = use_kernels and has_kernel(phi)
    mean, var, weight_mean, weight_std, bias_mean, bias_std = arguments.hidden_and_layer(
        mean, var, weight_mean, weight_std, bias_mean, bias_std, widen=not fused
    )
    if not fused:
        M, Q = reference.output_moments(mean, var, weight_mean, weight_std, phi, diagonal)
        return add_bias(M, Q, bias_mean, bias_std)
    # Only a GPU reads 16 bits in place.
    if mean.dtype != var.dtype or (mean.dtype != weight_mean.dtype and not mean.is_cuda):
        mean, var = mean.to(weight_mean.dtype), var.to(weight_mean.dtype)
    M, Q = output_moments_op(
        rows_of(mean),
        rows_of(expanded(var, mean)),
        weight_mean,
        expanded(weight_std, weight_mean),
        phi.kind,
        phi.parameter,
        diagonal,
    )
    return batched(mean, *add_bias(M, Q, bias_mean, bias_std))
