"""The public function: its arguments, and which way of finding Q they call for."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast
from widegauss.ops.low_rank import LowRank
from widegauss.propagation.call import Call
from widegauss.propagation.check.by_draws import Verdict
from widegauss.propagation.entries import entries
from widegauss.propagation.estimate import Estimate
from widegauss.propagation.model.arguments import WeightStd
from widegauss.propagation.model.draws import checked_seed
from widegauss.propagation.model.model import InputStd, Outputs, Problem
from widegauss.propagation.model.modes import WritesToParameter
from widegauss.propagation.noise.posteriors import noise_of
from widegauss.propagation.nystrom import factored
from widegauss.propagation.report import report_of

# The relative error that draws may leave in the variances of an estimate.
_LOW_RANK_ERROR, _DIAGONAL_ERROR = 0.045, 0.025
# With more outputs than this, that error takes fewer passes than the closed form of each variance.
MOST_EXACT_VARIANCES = 1024


def _checked_draws(draws: int | str) -> int | None:
    """None for "auto"."""
    if isinstance(draws, str):
        checks.choice("draws", draws, ["auto"])
        return None
    if checks.size("draws", draws, "draws", least=0) == 1:
        raise ValueError('draws is 1, but must be "auto", 0, or at least 2 pairs')
    return int(draws)


def _check_form(covariance: str, joint: bool) -> None:
    checks.choice("covariance", covariance, ("full", "diagonal", "low_rank"))
    if not isinstance(joint, bool):
        raise TypeError(f"joint is {joint!r}, but must be a bool")
    if joint and covariance != "full":
        raise ValueError(f'joint is True, so covariance must be "full", but it is {covariance!r}')


def _answer(
    call: Call, covariance: str, joint: bool, rank: int
) -> tuple[Tensor, Tensor | LowRank, Verdict, int]:
    """M and Q in their final shapes, the check's verdict, and the count of an estimate's draws."""
    shape, q = call.shape, call.plain.shape[1] if call.plain.numel() else 0
    is_low_rank, is_diagonal = covariance == "low_rank", covariance == "diagonal"
    if covariance == "full" and not joint and len(shape) != 2:
        raise ValueError(
            f"the outputs are a tensor of shape {tuple(shape)}, but a full Q needs [examples, q]: "
            "pass `outputs`, a function from the model's result to that, or "
            'covariance="diagonal" or "low_rank"'
        )
    is_too_long = is_diagonal and q > MOST_EXACT_VARIANCES and call.pairs is None
    if q > 2 * rank and (is_low_rank or is_too_long):
        error = _LOW_RANK_ERROR if is_low_rank else _DIAGONAL_ERROR
        estimate = Estimate(call, rank, error, needs_factor=is_low_rank)
        M, low_rank, verdict = estimate.answer()
        Q, samples = low_rank.variance, estimate.samples
    else:
        (M, Q, verdict), samples = entries(call, is_diagonal, joint), 0
        if is_low_rank:
            low_rank = factored(Q, rank)
    M = M.reshape(shape).clone()  # it may be a view of a parameter
    if is_low_rank:
        factor, diagonal = low_rank
        return M, LowRank(factor.reshape(*shape, rank), diagonal.reshape(shape)), verdict, samples
    if is_diagonal:
        return M, Q.reshape(shape), verdict, samples
    return M, Q[0] if joint else Q, verdict, samples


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
        draws: "auto" takes 4 to 256 pairs, as the check needs. A number takes that many, and 0
            gives the closed form, unchecked.
        seed: fixes the draws. None takes fresh ones, by a seed from torch's global generator.
        report: whether to return a `propagation.Report` as well.
        progress: whether a step that takes over five seconds shows its progress, on standard error.

    Returns:
        M [B, q] and Q, in float32 for a 16-bit model. Q is [B, q, q], variances of the shape of M,
        a `LowRank`, or with `joint` [B q, B q], example by example. Both are differentiable, once,
        in the input, the parameters and the noise.
    """
    _check_form(covariance, joint)
    pairs, rank = _checked_draws(draws), checks.size("rank", rank, "classes")
    if method is None:
        method = "moments" if posterior is None else "linear"
    is_linear = checks.choice("method", method, ("moments", "linear")) == "linear"
    if posterior is not None and weight_std is not None:
        raise ValueError("weight_std and posterior both give the noise on the weights: pass one")
    with_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        if posterior is not None and isinstance(model, nn.Module):
            weight_std = noise_of(posterior, model)
        problem = Problem.checked(model, x, weight_std, input_std, dropout, outputs)
        problem = replace(problem, is_linear=is_linear, shows_progress=progress)
        seed = checked_seed(seed)

        def answer(problem: Problem) -> tuple[Any, ...]:
            call = Call(problem, pairs, seed, with_graph)
            M, Q, verdict, samples = _answer(call, covariance, joint, rank)
            return (M, Q, report_of(verdict, call.obstacle, len(M), samples)) if report else (M, Q)

        with no_autocast(problem.tensors[0]):
            if pairs == 0:  # with so few passes, a copy of the weights would be much of the time
                with suppress(WritesToParameter):
                    return answer(problem.sparing_copies())
            return answer(problem)
