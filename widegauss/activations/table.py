"""The activations that have kernels. Row k is case k of `with_activation` in csrc/math."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from widegauss.activations import closed_forms, logistic
from widegauss.activations.closed_forms import Moments


@dataclass(frozen=True)
class Entry:
    """`function(y)` and `moments(mu, v)` take the parameter last, if there is one."""

    function: Callable[..., Tensor]
    moments: Callable[..., Moments]
    slope_bound: float  # on |phi'|, unless the parameter is larger
    size_bound: float = math.inf  # on |phi|
    torch_functions: tuple[Any, ...] = ()
    torch_module: type[nn.Module] | None = None
    module_settings: Mapping[str, object] = field(default_factory=dict)  # that it must have
    parameter_name: str | None = None  # in `torch_module`
    default_parameter: float = 0.0


def _leaky_relu(y: Tensor, slope: Tensor | float) -> Tensor:
    return torch.where(y > 0, y, slope * y)


TABLE = {
    "relu": Entry(
        torch.relu,
        lambda mu, v: closed_forms.piecewise_linear(mu, v, 0.0),
        slope_bound=1.0,
        torch_functions=(torch.relu, torch.relu_, functional.relu, Tensor.relu),
        torch_module=nn.ReLU,
    ),
    "leaky_relu": Entry(
        _leaky_relu,
        closed_forms.piecewise_linear,
        slope_bound=1.0,
        torch_functions=(functional.leaky_relu, functional.leaky_relu_),
        torch_module=nn.LeakyReLU,
        parameter_name="negative_slope",
        default_parameter=0.01,
    ),
    "abs": Entry(
        torch.abs,
        lambda mu, v: closed_forms.piecewise_linear(mu, v, -1.0),
        slope_bound=1.0,
        torch_functions=(torch.abs, torch.absolute, Tensor.abs),
    ),
    "sin": Entry(
        torch.sin,
        closed_forms.sin,
        slope_bound=1.0,
        size_bound=1.0,
        torch_functions=(torch.sin, Tensor.sin),
    ),
    "sign": Entry(
        lambda y: torch.where(y.isnan(), y, y.sign()),
        closed_forms.sign,
        slope_bound=math.inf,
        size_bound=1.0,
        torch_functions=(torch.sign, torch.sgn, Tensor.sign),
    ),
    "erf": Entry(
        torch.erf,
        closed_forms.erf,
        slope_bound=1.129,
        size_bound=1.0,
        torch_functions=(torch.erf, torch.special.erf, Tensor.erf),
    ),
    "gelu": Entry(
        lambda y: y * torch.special.ndtr(y),
        closed_forms.gelu,
        slope_bound=1.129,
        torch_functions=(functional.gelu,),
        torch_module=nn.GELU,
        module_settings={"approximate": "none"},
    ),
    "tanh": Entry(
        torch.tanh,
        logistic.tanh,
        slope_bound=1.0,
        size_bound=1.0,
        torch_functions=(torch.tanh, functional.tanh, Tensor.tanh),
        torch_module=nn.Tanh,
    ),
    "sigmoid": Entry(
        torch.sigmoid,
        logistic.sigmoid,
        slope_bound=0.25,
        size_bound=1.0,
        torch_functions=(torch.sigmoid, torch.special.expit, functional.sigmoid, Tensor.sigmoid),
        torch_module=nn.Sigmoid,
    ),
    "silu": Entry(
        functional.silu,
        logistic.silu,
        slope_bound=1.1,
        torch_functions=(functional.silu,),
        torch_module=nn.SiLU,
    ),
    # Torch's own returns y from 20 on, which is off by 2e-9.
    "softplus": Entry(
        lambda y: functional.softplus(y, threshold=40),
        logistic.softplus,
        slope_bound=1.0,
        torch_functions=(functional.softplus,),
        torch_module=nn.Softplus,
        module_settings={"beta": 1, "threshold": 20},
    ),
    "identity": Entry(
        lambda y: y,
        lambda mu, v: Moments(mu, v, mu.pow(0)),  # ones that autograd can differentiate
        slope_bound=1.0,
        torch_module=nn.Identity,
    ),
}
ACTIVATIONS = tuple(TABLE)
