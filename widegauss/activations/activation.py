"""An activation as the ops and the networks hold it, and the ways to name one."""

import functools
import math
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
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
_HARDTANH = ACTIVATIONS.index("hardtanh")


@dataclass(frozen=True)
class Activation:
    """An activation and its parameter. Calling it applies it.

    The parameter is the slope of `leaky_relu`, the alpha of `elu` or `celu`, or the pair of limits
    of `hardtanh`. Its default is torch's. A slope that is a tensor broadcasts to the input and gets
    a gradient, in plain torch.
    """

    name: str
    parameter: Any = None

    def __post_init__(self) -> None:
        entry = TABLE[checks.choice("activation", self.name, ACTIVATIONS)]
        parameter = entry.default_parameter if self.parameter is None else self.parameter
        if not (self.name == "leaky_relu" and _stays_a_tensor(parameter)):
            parameter = _checked_parameter(self.name, parameter)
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
        if name == "hardtanh":
            return Activation(name, parameter)
        activation = Activation(name)
        checked_as = name if TABLE[name].parameter_names else "leaky_relu"
        Activation(checked_as, checks.real(f"the parameter of {name}", parameter))
        object.__setattr__(activation, "parameter", parameter)
        return activation

    @staticmethod
    def from_kind(kind: int, parameter: float) -> "Activation":
        """The inverse of `kernel_arguments`."""
        if 0 <= kind < len(ACTIVATIONS) and kind != _HARDTANH:
            return Activation.from_spec({"name": ACTIVATIONS[kind], "parameter": parameter})
        low = 0.0 if kind == _HARDTANH else struct.unpack("d", struct.pack("q", kind))[0]
        if kind != _HARDTANH and not abs(low) >= sys.float_info.min:
            raise ValueError(f"there is no activation number {kind}")
        return Activation("hardtanh", (low, parameter))

    def spec(self) -> dict[str, Any]:
        """What a saved file holds. It does not say which callable, nor its tensors."""
        if self.function is not None:
            return {"name": _CALLABLE, "parameter": 0.0}
        return {"name": self.name, "parameter": self.parameter}

    @property
    def _fused(self) -> "Activation | None":
        """The entry of the table, with its parameter, whose kernels compute this."""
        return None if isinstance(self.parameter, Tensor) else self

    @property
    def kind(self) -> int | None:
        """Its number in the kernels, or None if it runs in plain torch."""
        return None if (fused := self._fused) is None else ACTIVATIONS.index(fused.name)

    @property
    def kernel_arguments(self) -> tuple[int, float]:
        """The `kind` and `parameter` of an op's schema, for an activation that has a kernel.

        A schema has room for one float, so hardtanh's `kind` holds the bits of its lower limit,
        unless that is 0. As a float, the number of an activation is subnormal.
        """
        fused = self._fused
        assert fused is not None
        if fused.name != "hardtanh":
            return ACTIVATIONS.index(fused.name), fused.parameter
        low, high = fused.parameter
        if torch.compiler.is_compiling():  # a symbolic float has no bits
            from torch.fx.experimental.symbolic_shapes import guard_scalar

            low = guard_scalar(low)
        if abs(low) < sys.float_info.min:
            return _HARDTANH, high
        return struct.unpack("q", struct.pack("d", low))[0], high

    @property
    def function(self) -> Elementwise | None:
        """If a file cannot name it, a callable or a module that holds its tensors."""
        return _TensorSlope(self.parameter) if isinstance(self.parameter, Tensor) else None

    @property
    def slope_bound(self) -> float:
        """A bound on |phi'|; infinite if there is none, or none is known."""
        if (fused := self._fused) is None:
            return math.inf
        entry = TABLE[fused.name]
        return max(entry.slope_bound, abs(fused.parameter) if entry.parameter_is_slope else 0.0)

    @property
    def size_bound(self) -> float:
        """A bound on |phi|; infinite if there is none, or none is known."""
        if (fused := self._fused) is None:
            return math.inf
        if fused.name == "hardtanh":
            return float(max(map(abs, fused.parameter)))
        return TABLE[fused.name].size_bound

    def _parameters(self) -> tuple[Any, ...]:
        if isinstance(self.parameter, tuple):
            return self.parameter
        return (self.parameter,) if TABLE[self.name].parameter_names else ()

    def __call__(self, y: Tensor) -> Tensor:
        return TABLE[self.name].function(y, *self._parameters())

    def moments(self, mu: Tensor, v: Tensor) -> Moments:
        """E[phi], Var[phi] and E[phi'] for N(mu, v), in plain torch. `v` has `mu`'s shape."""
        parameters = [_fitted(p, mu) if isinstance(p, Tensor) else p for p in self._parameters()]
        return TABLE[self.name].moments(mu, v, *parameters)

    def integrand(self, like: Tensor) -> Elementwise | None:
        """The user's function, if its moments over inputs such as `like` come from quadrature."""
        return None


@dataclass(frozen=True)
class _Callable(Activation):
    """The user's own function or module."""

    name: str = _CALLABLE
    parameter: float = 0.0
    given: Elementwise = field(kw_only=True)

    def __post_init__(self) -> None:
        pass

    @property
    def _fused(self) -> Activation | None:
        """Looked up on each use, since a module's settings and hooks can change."""
        return from_torch(self.given)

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
        exact = self._fused or self._closed_form(mu)
        if exact is not None:
            return exact.moments(mu, v)
        return quadrature.flagged(*quadrature.Quadrature(self.given, mu).integrate(mu, v))

    def integrand(self, like: Tensor) -> Elementwise | None:
        return self.given if self._fused is None and self._closed_form(like) is None else None


class _TensorSlope(nn.Module):
    def __init__(self, slope: Tensor) -> None:
        super().__init__()
        self.slope = slope if isinstance(slope, nn.Parameter) else nn.Parameter(slope.detach())

    def forward(self, y: Tensor) -> Tensor:
        return TABLE["leaky_relu"].function(y, self.slope)


def _number(name: str, value: Any) -> float:
    if _stays_a_tensor(value):
        raise ValueError(
            f"the parameter of {name} is a tensor, but must be a number: to learn it, pass a "
            "callable that holds it"
        )
    number = value.item() if isinstance(value, Tensor) else value
    return checks.real(f"the parameter of {name}", number)


def _checked_parameter(name: str, given: Any) -> Any:
    """A float or, for an activation that has two parameters, a pair of them."""
    entry = TABLE[name]
    if not entry.parameter_names and (_stays_a_tensor(given) or _number(name, given) != 0):
        raise ValueError(
            f"{name} takes no parameter, but was given {given}: scale the weights "
            "below it, or pass a callable such as `lambda y: torch.sin(30 * y)`"
        )
    is_pair = len(entry.parameter_names) == 2
    parts = given if is_pair and isinstance(given, list | tuple) else [given]
    numbers = tuple(_number(name, part) for part in parts)
    if (is_pair and len(numbers) != 2) or not entry.accepts(*numbers):
        noun = "slope" if name == "leaky_relu" else "parameter"
        raise ValueError(f"the {noun} of {name} is {given}, but must be {entry.requirement}")
    return numbers if is_pair else numbers[0]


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


def _with_settings(name: str, settings: Mapping[str, Any]) -> Activation | None:
    """The entry `name`, if its kernels take these settings of torch's. Any may be missing."""
    entry = TABLE[name]
    if any(settings.get(key, usual) != usual for key, usual in entry.module_settings.items()):
        return None
    unset = Activation(name)
    defaults = zip(entry.parameter_names, unset._parameters(), strict=True)
    values = [settings.get(key, default) for key, default in defaults]
    try:
        return Activation(name, values if len(values) > 1 else values[0]) if values else unset
    except (TypeError, ValueError):
        return None


def from_call(
    function: object, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Activation | None:
    """The activation with a kernel that `function(y, *args, **kwargs)` computes, if any."""
    for name, entry in TABLE.items():
        if any(function is known for known in entry.torch_functions):
            names = (*entry.module_settings, *entry.parameter_names)
            settings = {**dict(zip(names, args, strict=False)), **kwargs}
            understood = len(args) <= len(names) and all(k in (*names, "inplace") for k in kwargs)
            if understood and (phi := _with_settings(name, settings)) is not None:
                return phi
    return None


def from_torch(given: object) -> Activation | None:
    """The activation with a kernel that one of torch's modules or functions computes, if any."""
    if type(given) is functools.partial:
        return None if given.args else from_call(given.func, (), given.keywords)
    if not isinstance(given, nn.Module):
        return from_call(given, (), {})
    for name, entry in TABLE.items():
        if type(given) is entry.torch_module and _is_unaltered(given):
            names = (*entry.module_settings, *entry.parameter_names)
            if (
                phi := _with_settings(name, {key: getattr(given, key) for key in names})
            ) is not None:
                return phi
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
    if (
        known is None
        or TABLE[known.name].stored_as_callable
        or type(activation) is functools.partial
    ):
        return _Callable(given=activation)
    return known
