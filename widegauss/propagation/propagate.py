"""The public function, and its gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from widegauss.ops.arguments import is_diagonal
from widegauss.propagation.problem import InputStd, Outputs, Problem, WeightStd
from widegauss.propagation.run import Run


def _moments(run: Run) -> tuple[Tensor, Tensor]:
    _, M, Q = zip(*run.parts(), strict=True)
    return torch.cat(M), torch.cat(Q)


class _Recomputed(torch.autograd.Function):
    """Keeps no graph, which would hold batch x q x parameters numbers. The backward pass builds
    it again, for one part of the batch at a time."""

    @staticmethod
    def forward(ctx: Any, run: Run, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.problem, ctx.diagonal = run.problem, run.diagonal
        ctx.save_for_backward(*tensors)
        with torch.enable_grad():
            return _moments(run)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_M: Tensor, grad_Q: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [
            tensor.detach().requires_grad_(needed)
            for tensor, needed in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        ]
        wanted, remaining = [t for t in tensors if t.requires_grad], iter(tensors)
        with torch.enable_grad():
            problem = ctx.problem.mapped(lambda _: next(remaining))
            for rows, M, Q in Run(problem, ctx.diagonal, differentiable=True).parts():
                loss = (M * grad_M[rows]).sum() + (Q * grad_Q[rows]).sum()
                if loss.requires_grad:
                    loss.backward(inputs=wanted, retain_graph=True)  # the parts share some nodes
                del M, Q, loss
        return None, *(tensor.grad for tensor in tensors)


def propagate(
    model: nn.Module,
    x: Any,
    weight_std: WeightStd = None,
    input_std: InputStd = None,
    dropout: bool = False,
    outputs: Outputs = None,
    covariance: str = "full",
) -> tuple[Tensor, Tensor]:
    """The mean and covariance of a model's outputs, under independent Gaussian noise.

    It runs the model's own `forward`. Each activation is averaged over its input's noise, and the
    correlations between units are kept to first order. So this is an approximation, which
    `diagnostics.moment_error` checks against real draws. No certificate rests on it.

    Args:
        model: a module in float32 or float64, usually in evaluation mode. It is left as it was.
        x: a tensor, a tuple of arguments, or a dictionary of keywords.
        weight_std: the deviation of the parameters about their values. One number for all, or a
            dictionary from names in `model.named_parameters()` to numbers, or to tensors that
            broadcast to them. A parameter that is not named has no noise.
        input_std: a number, or a tensor that broadcasts to `x`. If `x` has several floating-point
            tensors, a tuple or a dictionary of those, with None or no entry for an exact one.
        dropout: whether the model's dropout counts as noise, in evaluation mode too.
        outputs: a function from the model's result to a tensor [B, q]. By default that is the
            result itself, or its `logits`. The time is linear in q.
        covariance: "full" or "diagonal".

    Returns:
        M [B, q], and Q [B, q, q] or its diagonal [B, q]. Both are differentiable, once, in the
        input, the parameters and the deviations.
    """
    diagonal, grad_enabled = is_diagonal(covariance), torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        problem = Problem.checked(model, x, weight_std, input_std, dropout, outputs)
        run = Run(problem, diagonal, differentiable=False)
        if not grad_enabled:
            return _moments(run)
        if run.without_noise(run.problem).requires_grad:  # by a tensor that `outputs` holds, say
            return _moments(Run(problem, diagonal, differentiable=True))
        return _Recomputed.apply(run, *problem.tensors)
