"""The KL divergence between diagonal Gaussians: of one tensor, and of a whole network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from widegauss import reference
from widegauss._utils.transforms import inside_torch_func
from widegauss.ops._registration.context import refuse_forward_mode
from widegauss.ops._registration.dispatch import LIBRARY
from widegauss.ops._registration.registry import define, define_differentiable
from widegauss.reference import arguments
from widegauss.reference.arguments import GaussianTensor, Operand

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


# In the ops, the tensors with a learned deviation come first, and the others have no ratio.
_LISTS = "Tensor[] means, Tensor[] log_std_ratios, Tensor[] prior_means, Tensor[] prior_stds"
Tensors = list[Tensor]


def _twin(means: Tensors, ratios: Tensors, prior_means: Tensors, prior_stds: Tensors) -> Tensor:
    fixed = [None] * (len(means) - len(ratios))
    return reference.total_gaussian_kl(means, [*ratios, *fixed], prior_means, prior_stds)


def _twin_backward(by_total: Tensor, *lists: Tensors) -> Tensors:
    means, ratios, *priors = lists
    pull_back = torch.func.vjp(lambda *trained: _twin(*trained, *priors), means, ratios)[1]
    by_means, by_ratios = pull_back(by_total)
    return [*by_means, *by_ratios]


_total = define(
    "total_gaussian_kl",
    f"({_LISTS}) -> Tensor",
    fake=lambda means, *_: means[0].new_empty(()),
    twin=_twin,
)
_total_backward = define(
    "total_gaussian_kl_backward",
    f"(Tensor by_total, {_LISTS}) -> Tensor[]",
    fake=lambda _, means, ratios, *priors: [t.new_empty(t.shape) for t in (*means, *ratios)],
    twin=_twin_backward,
)


def _setup_context(ctx: Any, inputs: Sequence[Tensors], output: Tensor) -> None:
    ctx.lengths = [len(tensors) for tensors in inputs]
    ctx.save_for_backward(*[tensor for tensors in inputs for tensor in tensors])


def _backward(ctx: Any, by_total: Tensor) -> tuple[list[Any], ...]:
    saved = iter(ctx.saved_tensors)
    lists = [[next(saved) for _ in range(length)] for length in ctx.lengths]
    second_derivative = torch.is_grad_enabled()
    found = (_twin_backward if second_derivative else _total_backward)(by_total, *lists)
    count = ctx.lengths[0]
    return found[:count], found[count:], [None] * count, [None] * count


torch.library.register_autograd(
    "widegauss::total_gaussian_kl", _backward, setup_context=_setup_context, lib=LIBRARY
)


def _kl_of_one(tensor: GaussianTensor) -> Tensor:
    mean, log_std_ratio, prior_mean, prior_std = tensor
    std = prior_std if log_std_ratio is None else prior_std * log_std_ratio.exp()
    return gaussian_kl(mean, std, prior_mean, prior_std)


def total_gaussian_kl(
    means: Sequence[Tensor],
    log_std_ratios: Sequence[Tensor | None],
    prior_means: Sequence[Tensor],
    prior_stds: Sequence[Tensor],
) -> Tensor:
    """The sum of `gaussian_kl` over a network's tensors, in one op each way.

    Tensor i has the deviation prior_stds[i] * exp(log_std_ratios[i]), or its prior's if that ratio
    is None. Each prior_std has no dimensions; the others have their mean's shape.
    """
    tensors = arguments.gaussian_tensors(means, log_std_ratios, prior_means, prior_stds)
    trains_a_prior = any(t.prior_mean.requires_grad or t.prior_std.requires_grad for t in tensors)
    if trains_a_prior or inside_torch_func():  # the op gives neither
        return torch.stack([_kl_of_one(tensor) for tensor in tensors]).sum()
    refuse_forward_mode("total_gaussian_kl", [*means, *log_std_ratios, *prior_means, *prior_stds])
    learned = [t for t in tensors if t.log_std_ratio is not None]
    ordered = learned + [t for t in tensors if t.log_std_ratio is None]
    total: Tensor = _total(
        [t.mean for t in ordered],
        [t.log_std_ratio for t in learned],
        [t.prior_mean for t in ordered],
        [t.prior_std for t in ordered],
    )
    return total
