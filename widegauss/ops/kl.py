"""The KL divergence between diagonal Gaussians: of one tensor, and of a network's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from widegauss._utils.transforms import (
    inside_torch_func,
    is_batch_of_gradients,
    refuse_forward_mode,
)
from widegauss.formulas import divergence as reference
from widegauss.ops._backward import define
from widegauss.ops._library import LIBRARY, Op
from widegauss.ops.arguments import ArgumentChecker, Operand, expanded

_gaussian_kl = define(
    "gaussian_kl(Tensor mean, Tensor std, Tensor prior_mean, Tensor prior_std) -> Tensor",
    reference=reference.gaussian_kl,
    fake=lambda mean, std, prior_mean, prior_std: mean.new_empty(()),
)


def gaussian_kl(
    mean: Tensor, std: Operand, prior_mean: Operand, prior_std: Operand, *, use_kernels: bool = True
) -> Tensor:
    """KL(N(mean, std^2) || N(prior_mean, prior_std^2)), summed over the elements of `mean`.

    Args:
        mean: the posterior's means, of any shape.
        std, prior_mean, prior_std: numbers, or tensors that broadcast to `mean`.
        use_kernels: False runs the reference implementation.

    Returns:
        A tensor with no dimensions. The sum is taken in float64.
    """
    check = ArgumentChecker("mean", mean)
    operands = [
        check.tensor("mean", mean),
        check.broadcastable("std", std, "mean", mean.shape),
        check.broadcastable("prior_mean", prior_mean, "mean", mean.shape),
        check.broadcastable("prior_std", prior_std, "mean", mean.shape),
    ]
    if not use_kernels:
        return reference.gaussian_kl(*operands)
    total: Tensor = _gaussian_kl(*[t if t.dim() == 0 else expanded(t, mean) for t in operands])
    return total


# In these two ops the tensors with a learned deviation come first, and the others have no ratio.
_LISTS = "Tensor[] means, Tensor[] log_std_ratios, Tensor[] prior_means, Tensor[] prior_stds"
Tensors = list[Tensor]


def _reference_backward(grad_total: Tensor, means: Tensors, ratios: Tensors, *priors: Any) -> Any:
    pull_back = torch.func.vjp(lambda *t: reference.total_gaussian_kl(*t, *priors), means, ratios)[
        1
    ]
    grad_means, grad_ratios = pull_back(grad_total)
    return [*grad_means, *grad_ratios]


_total_op = Op(
    f"total_gaussian_kl({_LISTS}) -> Tensor",
    reference=reference.total_gaussian_kl,
    fake=lambda means, ratios, *priors: means[0].new_empty(()),
).overload
_total_backward_op = Op(
    f"total_gaussian_kl_backward(Tensor by_total, {_LISTS}) -> Tensor[]",
    reference=_reference_backward,
    fake=lambda grad, means, ratios, *priors: [t.new_empty(t.shape) for t in (*means, *ratios)],
).overload


def _setup_context(ctx: Any, inputs: Sequence[Tensors], output: Tensor) -> None:
    ctx.lengths = [len(tensors) for tensors in inputs]
    ctx.save_for_backward(*[tensor for tensors in inputs for tensor in tensors])


def _backward(ctx: Any, grad_total: Tensor) -> tuple[list[Any], ...]:
    saved = iter(ctx.saved_tensors)
    lists = [[next(saved) for _ in range(length)] for length in ctx.lengths]
    in_plain_torch = torch.is_grad_enabled() or is_batch_of_gradients(grad_total)
    found = (_reference_backward if in_plain_torch else _total_backward_op)(grad_total, *lists)
    count = ctx.lengths[0]
    return found[:count], found[count:], [None] * count, [None] * count


# An autograd.Function takes no lists of tensors.
torch.library.register_autograd(_total_op, _backward, setup_context=_setup_context, lib=LIBRARY)


class GaussianTensor(NamedTuple):
    mean: Tensor
    log_std_ratio: Tensor | None
    prior_mean: Tensor
    prior_std: Tensor


def gaussian_tensors(
    means: Sequence[Tensor],
    log_std_ratios: Sequence[Tensor | None],
    prior_means: Sequence[Tensor],
    prior_stds: Sequence[Tensor],
) -> list[GaussianTensor]:
    """The lists of `total_gaussian_kl`, checked."""
    lengths = [len(each) for each in (means, log_std_ratios, prior_means, prior_stds)]
    if min(lengths) == 0 or min(lengths) != max(lengths):
        raise ValueError(
            f"means, log_std_ratios, prior_means and prior_stds have the lengths {lengths}, "
            "but must have one length, of 1 or more"
        )
    check = ArgumentChecker("means[0]", means[0])

    def take(name: str, value: Tensor, shape: Sequence[int]) -> Tensor:
        tensor = check.tensor(name, value)
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but must have {tuple(shape)}"
            )
        return tensor

    tensors = []
    for i, ratio in enumerate(log_std_ratios):
        mean = check.tensor(f"means[{i}]", means[i])
        if ratio is not None:
            ratio = take(f"log_std_ratios[{i}]", ratio, mean.shape)
        prior_mean = take(f"prior_means[{i}]", prior_means[i], mean.shape)
        prior_std = take(f"prior_stds[{i}]", prior_stds[i], ())
        tensors.append(GaussianTensor(mean, ratio, prior_mean, prior_std))
    return tensors


def _kl_of_one(tensor: GaussianTensor) -> Tensor:
    mean, log_std_ratio, prior_mean, prior_std = tensor
    std = prior_std if log_std_ratio is None else prior_std * log_std_ratio.exp()
    return gaussian_kl(mean, std, prior_mean, prior_std)


def total_gaussian_kl(
    means: Sequence[Tensor],
    log_std_ratios: Sequence[Tensor | None],
    prior_means: Sequence[Tensor],
    prior_stds: Sequence[Tensor],
    *,
    use_kernels: bool = True,
) -> Tensor:
    """The sum of `gaussian_kl` over a network's tensors, in one op each way.

    Args:
        means: the posterior's means, a tensor for each layer's weights.
        log_std_ratios: tensor i has the deviation `prior_stds[i] * exp(log_std_ratios[i])`, or its
            prior's if that ratio is None. A ratio has its mean's shape.
        prior_means: each of its mean's shape.
        prior_stds: tensors with no dimensions.
        use_kernels: False runs the reference implementation.

    Returns:
        A tensor with no dimensions.
    """
    tensors = gaussian_tensors(means, log_std_ratios, prior_means, prior_stds)
    learned = [t for t in tensors if t.log_std_ratio is not None]
    ordered = learned + [t for t in tensors if t.log_std_ratio is None]
    lists: list[Any] = [
        [t.mean for t in ordered],
        [t.log_std_ratio for t in learned],
        [t.prior_mean for t in ordered],
        [t.prior_std for t in ordered],
    ]
    if not use_kernels:
        return reference.total_gaussian_kl(*lists)
    trains_a_prior = any(t.prior_mean.requires_grad or t.prior_std.requires_grad for t in tensors)
    if trains_a_prior or inside_torch_func():  # the op gives neither
        return torch.stack([_kl_of_one(tensor) for tensor in tensors]).sum()
    refuse_forward_mode("total_gaussian_kl", [*means, *log_std_ratios, *prior_means, *prior_stds])
    total: Tensor = _total_op(*lists)
    return total
