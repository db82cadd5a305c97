"""An activation as the ops and the networks hold it, and the ways to name one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils import checks
from widegauss.activations import quadrature
from widegauss.activations.closed_forms import Moments
from widegauss.activations.table import ACTIVATIONS, TABLE

Elementwise = Callable[[Tensor], Tensor]
ActivationLike = str | Elementwise
_CALLABLE = "callable"


@dataclass(frozen=True)
class Activation:
    """An activation and its parameter. Calling it applies it.

    Only `leaky_relu` has a parameter, its slope, which is 0.01 unless given. A slope that is a
    tensor broadcasts to the input and gets a gradient, in plain torch.
    """

    name: str
    parameter: Any = None

    def __post_init__(self) -> None:
        entry = TABLE[checks.choice("activation", self.name, ACTIVATIONS)]
        parameter = entry.default_parameter if self.parameter is None else self.parameter
        if not _stays_a_tensor(parameter):
            number = parameter.item() if isinstance(parameter, Tensor) else parameter
            parameter = checks.real(f"the parameter of {self.name}", number)
            if not -math.inf < parameter < math.inf:
                raise ValueError(f"the slope of {self.name} is {parameter}, but must be finite")
        if entry.parameter_name is None and (isinstance(parameter, Tensor) or parameter != 0):
            raise ValueError(
                f"{self.name} takes no parameter, but was given {parameter}: scale the weights "
                "below it, or pass a callable such as `lambda y: torch.sin(30 * y)`"
            )
        object.__setattr__(self, "parameter", parameter)

    @staticmethod
    def from_spec(spec: Mapping[str, Any]) -> "Activation":
        """The inverse of `spec`. A parameter that the activation does not take is kept, unused."""
        name, parameter = spec["name"], spec["parameter"]
        if name == _CALLABLE:
            raise ValueError(
                "the saved activation is a callable, which a file cannot hold: "
                "build the network again, and load the file `into=` it"
            )
        activation = Activation(name)
        Activation("leaky_relu", checks.real(f"the parameter of {name}", parameter))  # is finite
        object.__setattr__(activation, "parameter", parameter)
        return activation

    @staticmethod
    def from_kind(kind: int, parameter: float) -> "Activation":
        """The activation that the kernels run for these two numbers."""
        return Activation.from_spec({"name": ACTIVATIONS[kind], "parameter": parameter})

    def spec(self) -> dict[str, Any]:
        """What a saved file holds. It does not say which callable, nor its tensors."""
        if self.kind is None:
            return {"name": _CALLABLE, "parameter": 0.0}
        return {"name": self.name, "parameter": self.parameter}

    @property
    def kind(self) -> int | None:
        """Its number in the kernels, or None if it runs in plain torch."""
        return None if isinstance(self.parameter, Tensor) else ACTIVATIONS.index(self.name)

    @property
    def function(self) -> Elementwise | None:
        """If it has no kernel, a callable or a module that holds its tensors."""
        return _TensorSlope(self.parameter) if self.kind is None else None

    @property
    def slope_bound(self) -> float:
        """A bound on |phi'|; infinite if there is none, or none is known."""
        if self.kind is None:
            return math.inf
        return max(TABLE[self.name].slope_bound, abs(self.parameter))

    @property
    def size_bound(self) -> float:
        """A bound on |phi|; infinite if there is none, or none is known."""
        return math.inf if self.kind is None else TABLE[self.name].size_bound

    def _parameters(self) -> tuple[Any, ...]:
        return () if TABLE[self.name].parameter_name is None else (self.parameter,)

    def __call__(self, y: Tensor) -> Tensor:
        return TABLE[self.name].function(y, *self._parameters())

    def moments(self, mu: Tensor, v: Tensor) -> Moments:
        """E[phi], Var[phi] and E[phi'] for N(mu, v), in plain torch. `v` has `mu`'s shape."""
        parameters = [_fitted(p, mu) if isinstance(p, Tensor) else p for p in self._parameters()]
        return TABLE[self.name].moments(mu, v, *parameters)


@dataclass(frozen=True)
class _Callable(Activation):
    """The user's own function or module."""

    name: str = _CALLABLE
    parameter: float = 0.0
    given: Elementwise = field(kw_only=True)

    def __post_init__(self) -> None:
        pass

    @property
    def kind(self) -> None:
        return None

    @property
    def function(self) -> Elementwise:
        return self.given

    def _closed_form(self, y: Tensor) -> Activation | None:
        """`leaky_relu` with the module's present slopes, if that is what the module is."""
        module = self.given
        if isinstance(module, _TensorSlope):
            return Activation("leaky_relu", module.slope)
        if type(module) is nn.PReLU and _is_unaltered(module):
            return Activation("leaky_relu", _along_channels(module.weight, y))
        return None

    def __call__(self, y: Tensor) -> Tensor:
        exact = self._closed_form(y)
        return self.given(y.clone()) if exact is None else exact(y)  # it may work in place

    def moments(self, mu: Tensor, v: Tensor) -> Moments:
        exact = self._closed_form(mu)
        return quadrature.moments(self.given, mu, v) if exact is None else exact.moments(mu, v)


class _TensorSlope(nn.Module):
    def __init__(self, slope: Tensor) -> None:
        super().__init__()
        self.slope = slope if isinstance(slope, nn.Parameter) else nn.Parameter(slope.detach())

    def forward(self, y: Tensor) -> Tensor:
        return TABLE["leaky_relu"].function(y, self.slope)


def _stays_a_tensor(parameter: object) -> bool:
    """False for a number, and for a tensor that is only a way to write one."""
    if not isinstance(parameter, Tensor):
        return False
    learned = parameter.requires_grad or isinstance(parameter, nn.Parameter)
    return learned or parameter.numel() != 1 or torch.compiler.is_compiling()


def _along_channels(slopes: Tensor, y: Tensor) -> Tensor:
    """As in nn.PReLU, the channels are dimension 1."""
    if slopes.numel() == 1:
        return slopes.reshape(())
    return slopes.reshape(-1, *[1] * max(y.dim() - 2, 0))


def _fitted(slope: Tensor, mu: Tensor) -> Tensor:
    if slope.numel() == 1:
        return slope.reshape(()).to(mu)
    try:
        return slope.to(mu).expand_as(mu)
    except RuntimeError:
        raise ValueError(
            f"the activation's slope has shape {tuple(slope.shape)}, "
            f"which does not broadcast to its input's {tuple(mu.shape)}"
        ) from None


def _is_unaltered(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return not hooked and "forward" not in module.__dict__


def LeakyReLU(negative_slope: Tensor | float = 0.01) -> Activation:
    """`leaky_relu` with a slope of your choice.

    Args:
        negative_slope: a number, or a tensor that broadcasts to the input and may be trained.

    Returns:
        An `Activation`, for the `activation` of any op.
    """
    return Activation("leaky_relu", negative_slope)


def from_torch(given: object) -> Activation | None:
    """The activation with a kernel that one of torch's modules or functions computes, if any."""
    for name, entry in TABLE.items():
        if not isinstance(given, nn.Module):
            if any(given is function for function in entry.torch_functions):
                return Activation(name)
        elif type(given) is entry.torch_module and _is_unaltered(given):
            if any(getattr(given, key) != value for key, value in entry.module_settings.items()):
                return None
            if entry.parameter_name is None:
                return Activation(name)
            return Activation(name, getattr(given, entry.parameter_name))
    return None


def resolve(activation: ActivationLike) -> Activation:
    """A name, an `Activation`, one of torch's modules or functions, or any elementwise callable."""
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, str) or not callable(activation):
        return Activation(activation)
    if isinstance(activation, type):
        raise TypeError(
            f"activation is the class {activation.__name__}, "
            f"but must be an instance, such as {activation.__name__}()"
        )
    known = from_torch(activation)
    return _Callable(given=activation) if known is None else known
