"""The moments of a dense layer."""

from torch import Tensor

from widegauss.ops.dense import dense
from widegauss.reference import linear
from widegauss.reference.arguments import Operand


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
