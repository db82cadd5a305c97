"""The public function."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from widegauss._utils.precision import no_autocast
from widegauss.propagation.answer import Report, answer
from widegauss.propagation.model.arguments import InputStd, WeightStd, checked_model, checked_seed
from widegauss.propagation.model.modes import WritesToParameter
from widegauss.propagation.model.pure import Outputs
from widegauss.propagation.noise.posteriors import is_over_last_layer
from widegauss.propagation.plan import Plan, check_options


def propagate(
    model: nn.Module,
    x: Any,
    weight_std: WeightStd = None,
    input_std: InputStd = None,
    dropout: bool = False,
    outputs: Outputs = None,
    covariance: str = "full",
    *,
    method: str | None = None,
    posterior: Any = None,
    joint: bool = False,
    rank: int = 32,
    draws: int | str = "auto",
    seed: int | None = 0,
    report: bool = False,
    progress: bool = True,
) -> tuple[Any, ...]:
    """The mean and covariance of a model's outputs, under Gaussian noise.

    It runs the model's own `forward` for a closed form, which averages each activation over its
    input's noise. Pairs of real draws then check that, and correct or replace it where it is off.
    So this is an approximation, and no certificate rests on it.

    Args:
        model: a module, usually in evaluation mode. Only copies of it run.
        x: a tensor, an object that holds tensors, a tuple of arguments or a dictionary of keywords.
        weight_std: the deviation of the parameters about their values. One number for all, or a
            dictionary from names in `model.named_parameters()` to numbers, to tensors that
            broadcast to them, or to a `Kronecker` or a `Factor`. A parameter that is not named has
            no noise.
        input_std: a number, or a tensor that broadcasts to `x`. If `x` has several floating-point
            tensors, tuples or dictionaries of those, nested like `x`, with None or no entry for an
            exact one. An object's attributes go by their names.
        dropout: whether the model's dropout counts as noise, in evaluation mode too.
        outputs: a function from the model's result to a tensor [B, q], or [B, ...] unless Q is a
            full one for each example. By default that is the result itself, its `logits`, or its
            first item.
        covariance: "full", "diagonal" or "low_rank". The time of the first two is linear in q, but
            above 1,024 outputs draws="auto" estimates a diagonal, to about 2.5%. "low_rank" takes
            the same time for any q, and estimates the variances to about 4.5%.
        method: "moments" gives those of the real noisy model. "linear" gives M = model(x) and
            Q = J Σ J^T, and refuses if finite differences contradict J. None is "linear" with a
            `posterior`, and otherwise "moments".
        posterior: in place of `weight_std`, a fitted diagonal, Kronecker or full posterior of
            laplace-torch, over all weights, the last layer or a subnetwork.
        joint: whether Q is that of all the examples together, under one draw of the weights.
        rank: the columns of a low-rank Q.
        draws: "auto" takes pairs until each example's errors are small, and refuses if a variance
            stays uncertain by a third. A number takes that many, whatever errors they leave, and
            0 gives the closed form, unchecked.
        seed: fixes the draws. None takes fresh ones, by a seed from torch's global generator.
        report: whether to return a `propagation.Report` as well.
        progress: whether a step that takes over five seconds shows its progress, on standard error.

    Returns:
        M [B, q] and Q, in float32 for a 16-bit model. Q is [B, q, q], variances of the shape of M,
        a `LowRank`, or with `joint` [B q, B q], example by example. Both are differentiable, once,
        in the input, the parameters and the noise.
    """
    if method is None:
        method = "moments" if posterior is None else "linear"
    check_options(covariance, method, joint, rank, draws)
    given = model, x, weight_std, input_std, dropout, outputs, posterior
    is_linear = method == "linear"
    options: dict[str, Any] = {"seed": checked_seed(seed), "is_linear": is_linear}
    options |= {"wants_gradients": torch.is_grad_enabled(), "shows_progress": progress}

    def run(copies_parameters: bool) -> tuple[Any, ...]:
        noisy = checked_model(*given, copies_parameters, **options)
        with no_autocast(noisy.tensors[0]):
            (M, Q, samples), verdict = answer(Plan.of(noisy, covariance, joint, rank, draws))
        M = M.reshape(noisy.shape).clone()  # it may be a view of a parameter
        return (M, Q, Report.of(verdict, len(M), samples)) if report else (M, Q)

    with torch.inference_mode(False), torch.enable_grad():
        # With so few passes, copying the weights takes up to a quarter of the time.
        if draws == 0 or (is_linear and is_over_last_layer(posterior)):
            with suppress(WritesToParameter):
                return run(copies_parameters=False)
        return run(copies_parameters=True)
