"""One run of the model, up and down, for as much of the batch as fits in memory."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss._utils.precision import no_autocast
from widegauss.propagation.backward import DIAGONAL_OUTPUTS, covariance
from widegauss.propagation.forward import Forward
from widegauss.propagation.graph import Graph, TooLarge
from widegauss.propagation.layout import ExamplesMixed, tolerance
from widegauss.propagation.operands import Noisy, Parameter
from widegauss.propagation.problem import Inputs, Problem
from widegauss.propagation.rules.dropout import DropoutOn
from widegauss.propagation.trees import mapped

CPU_BUDGET = 2**29  # bytes, for one part of the batch
_GPU_SHARE = 8  # a GPU gives one part in this many of its memory


def _budget(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / _GPU_SHARE
    return CPU_BUDGET


@contextmanager
def _no_random_numbers(device: torch.device) -> Iterator[None]:
    def state() -> list[Tensor]:
        on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    before = state()
    yield
    if not all(map(torch.equal, before, state())):
        raise ValueError(
            "the model draws random numbers other than those of dropout, so it has noise that "
            "propagate cannot follow: call model.eval(), or remove the random layer"
        )


@contextmanager
def _traceable(model: nn.Module) -> Iterator[None]:
    """Switches off what would hide operations from the rules, or from autograd."""
    with ExitStack() as undo:
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it takes seconds
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN's recurrent layers have no backward pass in evaluation mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


class Run:
    """Takes copies of the problem's tensors, which have gradients only if `differentiable`."""

    def __init__(self, problem: Problem, diagonal: bool, differentiable: bool) -> None:
        self.diagonal, self.differentiable = diagonal, differentiable
        self.problem = problem if differentiable else problem.mapped(Tensor.detach)
        self.like = problem.tensors[0]
        self.budget = _budget(self.like.device)
        self.state = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            if name in problem.weight_stds
            else tensor.clone()
            for name, tensor in self.problem.state.items()
        }
        self.parameters = [
            Parameter(name, self.state[name], std.square())
            for name, std in self.problem.weight_stds.items()
        ]

    def _call(self, forward: Forward, inputs: Inputs) -> Tensor:
        """Each call has its own buffers, to which the model may write."""
        problem, buffers = self.problem, dict(self.problem.model.named_buffers())
        state = {name: t.clone() if name in buffers else t for name, t in self.state.items()}
        state |= {parameter.name: parameter.stand_in for parameter in forward.parameters}
        with (
            _traceable(problem.model),
            _no_random_numbers(self.like.device),
            forward,
            DropoutOn() if problem.dropout else nullcontext(),
        ):
            output = problem.call(state, inputs)
        if problem.dropout and not forward.met_dropout:
            raise ValueError("dropout is True, but the model applies no dropout of a rate above 0")
        return output

    def without_noise(self, problem: Problem) -> Tensor:
        """The plain model's outputs."""
        forward = Forward(Graph(False, math.inf), [], dropout=None)
        with no_autocast(self.like):
            return self._call(forward, mapped(Tensor.clone, problem.inputs))

    @torch.no_grad()
    def _can_split(self) -> bool:
        """Whether the first and the last example give alone what they give in the batch."""
        whole = self.without_noise(self.problem).nan_to_num()
        if len(whole) != self.problem.rows:
            return False
        for rows in slice(0, 1), slice(-1, None):
            try:
                alone = self.without_noise(self.problem.part(rows)).nan_to_num()
            except Exception:  # some other argument, or `outputs`, is made for the whole batch
                return False
            allowed = tolerance(whole) * whole[rows].norm()
            if alone.shape != whole[rows].shape or not (alone - whole[rows]).norm() <= allowed:
                return False
        return True

    def _moments(self, problem: Problem, must_finish: bool) -> tuple[Tensor, Tensor, int]:
        """M, Q, and about how many bytes they took.

        It raises `TooLarge` or `ExamplesMixed` unless it `must_finish`. Then it ignores the budget,
        and goes down once for each example if they cannot be told apart.
        """
        graph = Graph(self.differentiable, math.inf if must_finish else self.budget)
        forward = Forward(graph, self.parameters, problem.dropout, self.state.values())
        inputs = mapped(Tensor.clone, problem.inputs)
        try:
            for key, std in problem.input_stds.items():
                inputs[key] = forward.tensor_of(Noisy(inputs[key], std.square(), std.square()))
            M = forward.finish(self._call(forward, inputs))
            rows, q = M.shape
            peak = graph.peak_bytes(rows, 1 + (min(q, DIAGONAL_OUTPUTS) if self.diagonal else q))
            if peak > graph.budget:
                raise TooLarge
            if M.is_cpu:
                advice = 'with fewer `outputs` or covariance="diagonal" it would take less'
                checks.fits_in_memory(f"the covariance of {q:,} outputs ({advice})", peak)
            go_down = partial(covariance, graph, forward.parameters, self.diagonal)
            try:
                Q = go_down(M)
            except ExamplesMixed:
                if not must_finish:
                    raise
                Q = torch.cat([go_down(row) for row in M.split(1)])
        finally:
            graph.taps.clear()  # they refer to the graph, and it to them
        return M if self.differentiable else M.detach(), Q, peak

    def parts(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields some rows of the batch, with their M and Q, until all are done.

        It tries the whole batch. If that is too large it measures one example, and then takes as
        many as fit. If the examples cannot be told apart it takes them one by one.
        """
        total = self.problem.rows
        first, step, mixed, unsplittable = 0, total, False, False
        while True:
            rows = slice(None) if step == total and first == 0 else slice(first, first + step)
            try:
                with no_autocast(self.like):
                    M, Q, peak = self._moments(self.problem.part(rows), step <= 1 or unsplittable)
            except (TooLarge, ExamplesMixed) as error:
                mixed |= isinstance(error, ExamplesMixed)
            else:
                yield rows, M, Q
                if (first := first + step) >= total:
                    return
                step = 1 if mixed else max(1, int(step * self.budget / max(peak, 1)))
                continue
            unsplittable = first == 0 and not self._can_split()
            step = total if unsplittable else 1
