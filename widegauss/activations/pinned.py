"""A user's activation as it is now, to be called again in the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from widegauss.activations.activation import Activation
from widegauss.activations.quadrature import trial_inputs


class _Replacing(TorchFunctionMode):
    """Passes each tensor that goes into one of torch's functions through `replace`."""

    def __init__(self, replace: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.replace, (args, kwargs or {}))
        return func(*args, **kwargs)


class Pinned(nn.Module):
    """`trained` are the tensors that it reads and that need gradients, wherever it keeps them.

    `is_complete` is false if it reads one where `run` cannot replace it, as TorchScript or a
    custom `autograd.Function` does.
    """

    def __init__(self, phi: Activation, row: Tensor) -> None:
        super().__init__()
        self.phi, self.function, self.trial = phi, phi.function, trial_inputs(row)
        # `functional_call` may have lent a module its tensors, and takes them back before backward.
        scripted = isinstance(self.function, torch.jit.ScriptModule)
        self.state = {} if scripted else dict([*self.named_parameters(), *self.named_buffers()])
        found: dict[int, Tensor] = {}

        def detached(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            return found.setdefault(id(tensor), tensor).detach()

        with _Replacing(detached):
            phi(self.trial)
        # What it made from a hidden tensor was found too, but is made anew by a second call.
        with _Replacing(lambda tensor: tensor.detach() if id(tensor) in found else tensor):
            self.values = phi(self.trial)
        self.trained, self.is_complete = list(found.values()), not self.values.requires_grad

    def forward(self, work: Callable[[], Any], stand_ins: Sequence[Tensor]) -> Any:
        if self.trial.is_cpu:  # a GPU is never waited for
            with torch.no_grad():
                now = self.phi(self.trial)
            if not torch.allclose(now.double(), self.values.double(), equal_nan=True):
                raise RuntimeError(
                    f"the activation {self.function!r} changed between the forward and the "
                    "backward pass, which calls it again: change it only after `backward`"
                )
        if not stand_ins:
            return work()
        table = dict(zip(map(id, self.trained), stand_ins, strict=True))
        with _Replacing(lambda tensor: table.get(id(tensor), tensor)):
            return work()

    def run(self, work: Callable[[], Any], stand_ins: Sequence[Tensor]) -> Any:
        """`work()`, in which the activation reads `stand_ins` in place of `trained`."""
        if self.state:
            return torch.func.functional_call(self, self.state, (work, stand_ins))
        return self(work, stand_ins)
