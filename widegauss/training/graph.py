"""A step of training as a CUDA graph. A small step costs Python far more than it costs a GPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from widegauss import native
from widegauss.nn.wide import WideNet
from widegauss.ops._registration.context import unobserved
from widegauss.training.objectives import Objective
from widegauss.training.step import MOST_CLASSES_IN_FULL, Step

# A capture costs as much as some tens of steps. A large step gains nothing from it, and the graph
# would hold a second set of its temporaries.
_LEAST_STEPS, _MOST_PARAMETERS = 100, 2**24


def _has_hooks(trained: nn.Module) -> bool:
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(nn.modules.module, f"_global_{kind}") for kind in kinds]
    tables += [getattr(module, f"_{kind}") for module in trained.modules() for kind in kinds]
    for parameter in trained.parameters():
        tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return any(tables)


def can_replay(step: Step, steps: int) -> bool:
    """Whether a graph would gain, and would skip no code of the user's: a replay runs no Python."""
    net, trained = step.network, _Loss(step)
    parameters = tuple(trained.parameters())
    worthwhile = steps >= _LEAST_STEPS and sum(p.numel() for p in parameters) <= _MOST_PARAMETERS
    if net.device.type != "cuda" or not worthwhile or not unobserved(parameters):
        return False
    return (
        type(net) is WideNet
        and type(step.objective) in (Objective, type(None))
        and net.head.activation.kind is not None
        and step.replicas.ranks.group is None
        and (step.covariance == "diagonal" or net.out_features <= MOST_CLASSES_IN_FULL)
        and not (_has_hooks(trained) or torch.is_anomaly_enabled())
        and not torch.is_autocast_enabled("cuda")
        and native.kernels(net.device) is not None
    )


class _Loss(nn.Module):
    """`step.loss`, as a module that holds every parameter."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.network, self.objective, self.forward = step.network, step.objective, step.loss


@functools.cache  # cuBLAS keeps a workspace for each stream that it has met
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class GraphedStep:
    """Called as `step` is. For each risk and batch size, the first step runs as usual, the second
    is captured, and the others are replayed. All three give the same bits.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.network, self.loss = step, step.network, _Loss(step)
        self.rate = torch.zeros((), dtype=torch.float32, device=self.network.device)
        self.pool = torch.cuda.graph_pool_handle()
        self.replays: dict[tuple[str, torch.Size], Callable[..., Tensor] | None] = {}

    def __call__(
        self, x: Tensor, y: Tensor, risk: str, rate: float, weights: Tensor | None = None
    ) -> Tensor:
        self.rate.fill_(rate)
        key, batch = (risk, x.shape), [t for t in (x, y, weights) if t is not None]
        if key not in self.replays:
            self.replays[key] = None
            return self._descend(risk, *batch)
        self.replays[key] = replay = self.replays[key] or self._capture(risk, batch)
        return replay(batch)

    def _descend(self, risk: str, x: Tensor, y: Tensor, weights: Tensor | None = None) -> Tensor:
        # A parameter that is in a graph of the user's is tied to their stream, which cannot be
        # captured. So the gradients are those of new leaves on the same memory.
        trained = {name: p for name, p in self.loss.named_parameters() if p.requires_grad}
        leaves = {name: p.detach().requires_grad_() for name, p in trained.items()}
        loss, error = torch.func.functional_call(self.loss, leaves, (x, y, risk, weights))
        loss.backward()
        for name, parameter in trained.items():
            parameter.grad = leaves[name].grad
        self.step.optimiser.update(self.rate)
        return error

    def _capture(self, risk: str, batch: list[Tensor]) -> Callable[..., Tensor]:
        device, groups = self.network.device, self.step.optimiser.adam.param_groups
        graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
        for group in groups:
            group["capturable"] = True
        with (
            torch.cuda.device(device),
            torch.cuda.graph(graph, self.pool, _capture_stream(device), "thread_local"),
        ):
            error = self._descend(risk, *inputs)
        for group in groups:
            group["capturable"] = False  # or Adam warns at each size's first step

        def replay(batch: list[Tensor]) -> Tensor:
            for tensor, values in zip(inputs, batch, strict=True):
                tensor.copy_(values)
            graph.replay()
            return error.clone()

        return replay
