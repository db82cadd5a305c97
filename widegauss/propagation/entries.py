"""Each entry of Q, or of its diagonal: by the closed form, or by the draws where it is off."""

from functools import partial

from torch import Tensor

from widegauss._utils import checks
from widegauss.propagation.call import Call, View
from widegauss.propagation.check import by_draws as check
from widegauss.propagation.covariance.batching import ClosedForm, Goal
from widegauss.propagation.covariance.gram import covariance
from widegauss.propagation.covariance.joint import joint_covariance
from widegauss.propagation.model.model import Tensors
from widegauss.propagation.report import combined
from widegauss.propagation.trace.backward import DIAGONAL_OUTPUTS, MANY_OUTPUTS

_COPIES = 6  # of a full Q, that a call holds at once


def _goal(q: int, diagonal: bool, joint: bool, changes: Tensors) -> Goal:
    if joint:
        return Goal(partial(joint_covariance, changes=changes), q, q, needs_whole_batch=True)
    at_once = min(q, DIAGONAL_OUTPUTS) if diagonal else q
    return Goal(partial(covariance, diagonal=diagonal, changes=changes), q, at_once)


def _as_one_example(outputs: Tensor) -> Tensor:
    return outputs.flatten(-2).unsqueeze(-2)


def _check_room(plain: Tensor, joint: bool) -> None:
    rows, q = plain.shape
    if joint:
        what = f"the joint Q of {rows:,} x {q:,} outputs (pass fewer of either)"
    elif 4 * q > rows:
        what = f"a full Q of {q:,} outputs ({MANY_OUTPUTS})"
    else:
        what = f"a full Q for {rows:,} examples (pass fewer at a time)"
    checks.fits_in_memory(what, _COPIES * plain.nbytes * (rows * q if joint else q), plain.device)


def entries(call: Call, diagonal: bool, joint: bool) -> tuple[Tensor, Tensor, check.Verdict]:
    """M and Q. For a `joint` one, the batch counts as one example."""
    if not diagonal:
        _check_room(call.plain, joint)
    goal = partial(_goal, call.plain.shape[1], diagonal, joint)
    view: View = _as_one_example if joint else lambda outputs: outputs
    found = call.closed_form(goal)
    share_weights = len(call.plain) > 1 and call.problem.noises.keys() & call.problem.originals
    is_guessed = joint and bool(share_weights)
    verdict = call.verdict(
        ClosedForm(*found) if found else None, view, remainder_is_guessed=is_guessed
    )
    closed = pairs = None
    if found and verdict.best != check.DRAWN:
        M, linear, remainder = call.attached_run(goal(call.problem.no_changes()), found[:3])
        closed = ClosedForm(M, linear, remainder, found[3])
    if verdict.worst != check.CLOSED:
        pairs = view(call.attached_pairs(len(call.drawn)))
    return *combined(closed, pairs, verdict.ways, diagonal), verdict
