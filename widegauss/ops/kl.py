"""The KL divergence between two diagonal Gaussians."""

from torch import Tensor

from widegauss import reference
from widegauss.ops._registration.registry import define_differentiable
from widegauss.reference import arguments
from widegauss.reference.arguments import Operand

_gaussian_kl = define_differentiable(
    "gaussian_kl",
    ["Tensor mean", "Tensor std", "Tensor prior_mean", "Tensor prior_std"],
    [],
    1,
    fake=lambda mean, *_: mean.new_empty(()),
    twin=lambda *args: reference.gaussian_kl(*args),
)


def gaussian_kl(mean: Tensor, std: Operand, prior_mean: Operand, prior_std: Operand) -> Tensor:
    """KL(N(mean, std^2) || N(prior_mean, prior_std^2)), summed over the elements of `mean`.

    The other three broadcast to `mean`. The sum is taken in float64.
    """
    operands = arguments.kl_operands(mean, std, prior_mean, prior_std)
    total: Tensor = _gaussian_kl(
        *[t if t.dim() == 0 or t.shape == mean.shape else t.expand_as(mean) for t in operands]
    )
    return total
