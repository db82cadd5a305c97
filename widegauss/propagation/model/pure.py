"""A module as a pure function of its parameters, its buffers and its inputs."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from widegauss._utils.outputs import main_output
from widegauss._utils.precision import widened
from widegauss.propagation.model.copies import copied
from widegauss.propagation.model.functions import storage_of
from widegauss.propagation.model.generators import OwnGenerators
from widegauss.propagation.model.inputs import Inputs
from widegauss.propagation.model.modes import CallMode, traceable

Outputs = Callable[[Any], Tensor] | None
Tensors = dict[str, Tensor]
_LARGE = 2**16  # elements of a parameter that is worth not copying
_DROPOUT = re.compile(r"aten::\w*dropout")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class PureFunction:
    """`tensors` has the parameters and buffers by their names, and the inputs as `Inputs` has them.

    Unless it `copies_parameters`, calls are given those `not_copied` as they are, and may raise
    `WritesToParameter`.
    """

    def __init__(
        self, module: nn.Module, x: Any, dropout: bool, outputs: Outputs, copies_parameters: bool
    ) -> None:
        _check_model(module, dropout, outputs)
        self.inputs, self.dropout = Inputs(x), dropout
        # With the prefix, no parameter can have the name of an input.
        self.parameters = dict(module.named_parameters("model"))
        self.state = self.parameters | dict(module.named_buffers("model"))
        given = self.state | self.inputs.tensors
        self.tensors = {name: tensor.to(widened(tensor.dtype)) for name, tensor in given.items()}
        modules = list(module.modules())
        self.is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in modules)
        self.is_recurrent = any(isinstance(each, nn.RNNBase) for each in modules)
        # No mode sees what TorchScript writes.
        self.not_copied = [] if copies_parameters or self.is_scripted else self._like_copies()
        # Later changes to the user's module do not count.
        self.module, self.outputs = copied(module, outputs or main_output, lambda tensor: tensor)

    def _like_copies(self) -> list[str]:
        """The large parameters that are as a copy would be: dense, and alone in their storage."""
        large = {
            name: self.tensors[name]
            for name, tensor in self.parameters.items()
            if type(tensor) is nn.Parameter and tensor.numel() >= _LARGE
        }
        users = Counter(map(storage_of, large.values()))
        return [
            name
            for name, mean in large.items()
            if mean.layout == torch.strided
            and mean.is_contiguous()
            and not mean.is_inference()
            and mean.nbytes == mean.untyped_storage().nbytes()
            and users[storage_of(mean)] == 1
        ]

    def __call__(
        self,
        tensors: Tensors,
        generators: OwnGenerators | None,
        mode: TorchFunctionMode | None,
        in_float64: bool,
    ) -> tuple[Tensor, CallMode]:
        """The outputs [rows, ...] of a new copy of the module, and the mode that watched it.

        It runs under `generators` and `mode`, and `in_float64` widens every operation to that.
        """
        replaced = {id(tensor): tensors[name] for name, tensor in self.state.items()}

        def own(tensor: Tensor) -> Tensor:
            if id(tensor) in replaced:
                return replaced[id(tensor)]
            if type(tensor) is not Tensor:
                return tensor
            is_wide = in_float64 and tensor.is_floating_point()
            return tensor.to(torch.float64 if is_wide else widened(tensor.dtype), copy=True)

        module, outputs = copied(self.module, self.outputs, own)
        args, kwargs = self.inputs.filled(tensors)
        # Torch cannot make a tensor subclass under `generators`, so they cover the code between
        # operations only if TorchScript may draw there.
        around_each: AbstractContextManager[Any] = generators or nullcontext()
        around_all: AbstractContextManager[Any] = nullcontext()
        if self.is_scripted:
            around_each, around_all = around_all, around_each
        like = next(iter(self.tensors.values()))
        read_only = {storage_of(self.tensors[name]) for name in self.not_copied}
        call_mode = CallMode(replaced, self.dropout, like, around_each, read_only, in_float64)
        recurrent_on_gpu = like.is_cuda and self.is_recurrent
        with traceable(recurrent_on_gpu), around_all, mode or nullcontext(), call_mode:
            result = outputs(module(*args, **kwargs))
        if not isinstance(result, Tensor):
            found = f"a {type(result).__name__}"
        elif result.dim() == 0 or not result.is_floating_point():
            found = f"a tensor of shape {tuple(result.shape)} and dtype {result.dtype}"
        else:
            return result.to(widened(result.dtype)), call_mode
        raise ValueError(
            f"the outputs are {found}, but must be a floating-point tensor [examples, q]: "
            "pass `outputs`, a function from the model's result to that"
        )


def _check_model(model: nn.Module, dropout: bool, outputs: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")
    if not isinstance(dropout, bool):
        raise TypeError(f"dropout is {dropout!r}, but must be a bool: the rates are the model's")
    if outputs is not None and not callable(outputs):
        raise TypeError(f"outputs is {outputs!r}, but must be a function of the model's result")
    for path, module in model.named_modules(prefix="model"):
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None):
            cure = "call model.eval()" if module.training else "give it running statistics"
            raise ValueError(
                f"{path} is a batch norm that uses the batch's statistics, as in training mode, "
                f"which ties the examples together: {cure}"
            )
        scripted = isinstance(module, torch.jit.ScriptModule) and (dropout or module.training)
        if scripted and _DROPOUT.search(str(getattr(module, "inlined_graph", ""))):
            raise ValueError(
                f"{path} applies dropout inside compiled code, where propagate cannot draw it: "
                "pass the eager module, or call model.eval() and pass dropout=False"
            )
