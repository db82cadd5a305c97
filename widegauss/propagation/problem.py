"""A model with its input and its noise, checked, and calls of it that leave it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from widegauss._utils import checks
from widegauss.ops.arguments import ArgumentChecker
from widegauss.propagation.trees import leaves, mapped

Std = Tensor | float
WeightStd = Std | Mapping[str, Std] | None
InputStd = Std | tuple[Std | None, ...] | Mapping[str, Std] | None
Outputs = Callable[[Any], Tensor] | None
Inputs = dict[int | str, Any]  # the model's arguments, by position or by keyword
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _std(name: str, std: Std, owner: str, mean: Any) -> Tensor:
    if not isinstance(mean, Tensor) or not mean.is_floating_point():
        kind = f"has dtype {mean.dtype}" if isinstance(mean, Tensor) else "is no tensor"
        raise TypeError(f"{name} is given, but {owner} {kind}, so it cannot have Gaussian noise")
    if not isinstance(std, Tensor):
        std = checks.positive(name, std, or_zero=True)
    std = ArgumentChecker(owner, mean).broadcastable(name, std, owner, mean.shape)
    if std.numel() and not (std.amin() >= 0 and std.amax() < torch.inf):
        raise ValueError(f"{name} has an entry that is negative, infinite or NaN")
    return std


def _weight_stds(model: nn.Module, weight_std: WeightStd) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters())
    if weight_std is None:
        return {}
    if not isinstance(weight_std, Mapping):
        if isinstance(weight_std, Tensor) and weight_std.dim() > 0:
            raise ValueError(
                f"weight_std has shape {tuple(weight_std.shape)}, but must be one number, or a "
                "dictionary with the names of model.named_parameters()"
            )
        if not parameters:
            raise ValueError("weight_std is given, but the model has no parameters")
        return {name: _std("weight_std", weight_std, name, p) for name, p in parameters.items()}
    if unknown := [name for name in weight_std if name not in parameters]:
        name = unknown[0]
        tied = dict(model.named_parameters(remove_duplicate=False)).get(name)
        first = [f" It is tied to {own!r}." for own, p in parameters.items() if p is tied]
        raise ValueError(
            f"weight_std names {name!r}, which is not in model.named_parameters()."
            + (first[0] if first else checks.nearest(name, parameters))
        )
    return {
        name: _std(f"weight_std[{name!r}]", std, name, parameters[name])
        for name, std in weight_std.items()
    }


def _by_key(arguments: Any) -> Inputs:
    return dict(arguments if isinstance(arguments, Mapping) else enumerate(arguments))


def _input_stds(inputs: Inputs, input_std: InputStd) -> dict[int | str, Tensor]:
    if input_std is None:
        return {}
    if isinstance(input_std, tuple | Mapping):
        stds = {key: std for key, std in _by_key(input_std).items() if std is not None}
        if extra := [key for key in stds if key not in inputs]:
            raise ValueError(f"input_std has the entry {extra[0]!r}, but x has only {list(inputs)}")
        return {
            k: _std(f"input_std[{k!r}]", std, f"x[{k!r}]", inputs[k]) for k, std in stds.items()
        }
    keys = [k for k, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()]
    if len(keys) > 1:
        raise ValueError(
            f"x has floating-point tensors at {keys}, so input_std must say which it is for: "
            "give a tuple or a dictionary like x"
        )
    key = keys[0] if keys else next(iter(inputs))
    return {key: _std("input_std", input_std, "x", inputs[key])}


def _check_modules(model: nn.Module, dropout: bool) -> None:
    for path, module in model.named_modules(prefix="model"):
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None):
            cure = "call model.eval()" if module.training else "give it running statistics"
            raise ValueError(
                f"{path} is a batch norm that uses the batch's statistics, as in training mode, "
                f"which ties the examples together: {cure}"
            )
        recurrent = isinstance(module, nn.RNNBase) and module.num_layers > 1 and module.dropout
        if recurrent and (module.training or dropout):
            raise ValueError(
                f"{path} applies dropout inside one fused operation, where it cannot be followed: "
                "set its `dropout` to 0, or call model.eval() and pass dropout=False"
            )


def _logits(result: Any) -> Any:
    if isinstance(result, Mapping):
        return result.get("logits", result)
    return getattr(result, "logits", result)


def _first_names(model: nn.Module) -> dict[str, str]:
    """For each place that holds a parameter or a buffer, the first name of that tensor.

    A module that is registered twice is one place. `functional_call` would not restore it if it
    were given both names.
    """
    first = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
    return {
        name: first[tensor]
        for path, module in model.named_modules()
        for members in (module.named_parameters, module.named_buffers)
        for name, tensor in members(path, recurse=False, remove_duplicate=False)
    }


@contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """A `forward` may store tensors on its module, as weight norm and recurrent layers do."""
    before = {module: vars(module).copy() for module in model.modules()}
    try:
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    outputs: Callable[[Any], Tensor]
    dropout: bool
    state: dict[str, Tensor]  # the parameters and the buffers
    first_names: dict[str, str]  # from each place in the model to its key in `state`
    weight_stds: dict[str, Tensor]
    inputs: Inputs
    input_stds: dict[int | str, Tensor]

    @classmethod
    def checked(
        cls,
        model: nn.Module,
        x: Any,
        weight_std: WeightStd,
        input_std: InputStd,
        dropout: bool,
        outputs: Outputs,
    ) -> Self:
        """From the arguments of `propagate`."""
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise TypeError(f"model is a {type(model).__name__}, but must be an eager nn.Module")
        if not isinstance(x, Tensor | tuple | Mapping):
            raise TypeError(
                f"x is a {type(x).__name__}, but must be a tensor, a tuple of arguments or a "
                "dictionary of keywords"
            )
        if not isinstance(dropout, bool):
            raise TypeError(
                f"dropout is {dropout!r}, but must be a bool: the rates are the model's"
            )
        if outputs is not None and not callable(outputs):
            raise TypeError(f"outputs is {outputs!r}, but must be a function of the model's result")
        inputs = _by_key((x,) if isinstance(x, Tensor) else x)
        if not leaves(inputs):
            raise ValueError("x holds no tensor")
        _check_modules(model, dropout)
        state = dict(model.named_parameters()) | dict(model.named_buffers())
        for name, tensor in [*state.items(), *(("x", tensor) for tensor in leaves(inputs))]:
            if tensor.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
                raise TypeError(f"{name} has dtype {tensor.dtype}, but must be float32 or float64")
        weight_stds, input_stds = _weight_stds(model, weight_std), _input_stds(inputs, input_std)
        names = _first_names(model)
        return cls(
            model, outputs or _logits, dropout, state, names, weight_stds, inputs, input_stds
        )

    @property
    def tensors(self) -> list[Tensor]:
        return leaves([self.state, self.weight_stds, self.inputs, self.input_stds])

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function` applied to each of `tensors`, in that order."""
        fields = ("state", "weight_stds", "inputs", "input_stds")
        return replace(self, **{name: mapped(function, getattr(self, name)) for name in fields})

    @property
    def rows(self) -> int:
        """The first dimension of the first input that has one: the batch, in most models."""
        return next((len(tensor) for tensor in leaves(self.inputs) if tensor.dim() > 0), 1)

    def part(self, rows: slice) -> Self:
        """With these rows of each input that has as many as the first."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor[rows] if tensor.shape[:1] == (self.rows,) else tensor

        stds = {key: std.expand_as(self.inputs[key]) for key, std in self.input_stds.items()}
        return replace(self, inputs=mapped(cut, self.inputs), input_stds=mapped(cut, stds))

    def call(self, state: dict[str, Tensor], inputs: Inputs) -> Tensor:
        """The outputs [rows, q] of the model with these tensors, to which it may write."""
        args = tuple(value for key, value in inputs.items() if isinstance(key, int))
        kwargs = {key: value for key, value in inputs.items() if isinstance(key, str)}
        placed = {place: state[name] for place, name in self.first_names.items()}
        with _attributes_restored(self.model):
            result = functional_call(self.model, placed, args, kwargs, tie_weights=False)
            result = self.outputs(result)
        if not isinstance(result, Tensor):
            found = f"a {type(result).__name__}"
        elif result.dim() != 2 or not result.is_floating_point():
            found = f"a tensor of shape {tuple(result.shape)} and dtype {result.dtype}"
        else:
            return result
        raise ValueError(
            f"the outputs are {found}, but must be a floating-point tensor [examples, q]: "
            "pass `outputs`, a function from the model's result to that"
        )
