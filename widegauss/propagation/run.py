"""One run of the model, up and down, for as much of the batch as fits in memory."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import torch
from torch import Tensor, nn

from widegauss.propagation import backward
from widegauss.propagation.forward import Forward
from widegauss.propagation.graph import Graph, TooLarge
from widegauss.propagation.layout import ExamplesMixed, tolerance
from widegauss.propagation.operands import Noisy, Parameter
from widegauss.propagation.problem import Problem
from widegauss.propagation.rules.dropout import DropoutOn
from widegauss.propagation.trees import leaves, mapped
from widegauss.reference.arguments import no_autocast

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

    def _call(self, problem: Problem, forward: Forward, inputs: dict) -> Tensor:
        """Each call has its own buffers, to which the model may write."""
        buffers = dict(problem.model.named_buffers())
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
            raise ValueError(
                "dropout is True, but the model applies no dropout with a rate above 0"
            )
        return output

    def without_noise(self, problem: Problem) -> Tensor:
        forward = Forward(Graph(False, math.inf), [], None)
        return self._call(problem, forward, mapped(Tensor.clone, problem.inputs))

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

    def _go_up(self, problem: Problem, graph: Graph) -> tuple[Tensor, list[Parameter]]:
        forward = Forward(graph, self.parameters, problem.dropout)
        inputs = mapped(Tensor.clone, problem.inputs)
        for key, std in problem.input_stds.items():
            inputs[key] = forward.tensor_of(Noisy(inputs[key], std.square(), std.square()))
        weights = [(tensor for tensor in leaves(self.state) if tensor.layout == torch.strided)]
        storages = {tensor.untyped_storage() for tensor in weights[0]}

        def saved(tensor: Tensor) -> Tensor:
            """A copy, since a model that was never trained may overwrite what autograd needs."""
            is_weight = tensor.layout == torch.strided and tensor.untyped_storage() in storages
            return tensor.detach() if is_weight else tensor.detach().clone()

        with torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor):
            return forward.finish(self._call(problem, forward, inputs)), forward.parameters

    def _moments(self, problem: Problem, budget: float, by_row: bool) -> tuple[Tensor, Tensor, int]:
        """M, Q, and about how many bytes they took."""
        graph = Graph(self.differentiable, budget)
        try:
            with no_autocast(self.like):
                M, parameters = self._go_up(problem, graph)
                rows, q = M.shape
                at_once = min(q, backward.DIAGONAL_OUTPUTS) if self.diagonal else q
                if (peak := graph.peak_bytes(rows, at_once + 1)) > budget:
                    raise TooLarge
                groups = M.split(1) if by_row else [M]
                Q = [backward.covariance(graph, some, parameters, self.diagonal) for some in groups]
        finally:
            graph.taps.clear()  # they refer to the graph, and it to them
        return M if self.differentiable else M.detach(), torch.cat(Q), peak

    def parts(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields some rows of the batch, with their M and Q, until all are done.

        The batch is split if it is too large, or if some noise cannot be told apart by example. A
        batch that cannot be split goes down once for each example in the second case.
        """
        problem, budget = self.problem, _budget(self.like.device)
        try:
            whole = self._moments(problem, budget if problem.rows > 1 else math.inf, False)
        except (TooLarge, ExamplesMixed) as error:
            whole, mixed = None, isinstance(error, ExamplesMixed)
        if whole is None and not self._can_split():
            with nullcontext() if mixed else suppress(ExamplesMixed):
                whole = self._moments(problem, math.inf, mixed)
            whole = whole or self._moments(problem, math.inf, True)
        if whole is not None:
            yield slice(None), *whole[:2]
            return
        first, step = 0, 1
        while first < problem.rows:
            rows = slice(first, first + step)
            try:
                M, Q, peak = self._moments(problem.part(rows), math.inf, False)
            except ExamplesMixed:
                if step == 1:
                    raise
                step, mixed = 1, True
                continue
            yield rows, M, Q
            first, step = rows.stop, 1 if mixed else max(1, int(step * budget / max(peak, 1)))
