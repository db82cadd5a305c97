"""The activations that have kernels. Row k is case k of `with_activation` in csrc/math."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from widegauss.activations import closed_forms, elu, gelu_tanh, hardtanh, logistic
from widegauss.activations.closed_forms import Moments


@dataclass(frozen=True)
class Entry:
    """`function(y)` and `moments(mu, v)` take the parameters last, if there are any."""

    function: Callable[..., Tensor]
    moments: Callable[..., Moments]
    slope_bound: float  # on |phi'|, unless the parameter is a larger slope
    size_bound: float = math.inf  # on |phi|, unless the parameters are its limits
    torch_functions: tuple[Any, ...] = ()
    torch_module: type[nn.Module] | None = None
    module_settings: Mapping[str, object] = field(default_factory=dict)  # that it must have
    parameter_names: tuple[str, ...] = ()  # in torch's module and functions
    default_parameter: float | tuple[float, float] = 0.0
    parameter_is_slope: bool = True
    accepts: Callable[..., bool] = lambda parameter: -math.inf < parameter < math.inf
    requirement: str = "finite"  # what `accepts` checks, in words
    # A network that is given torch's form of it keeps that as a callable, in its file and its hash.
    # Stored certificates name such hashes.
    stored_as_callable: bool = False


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
        parameter_names=("negative_slope",),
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
    # After "gelu", which takes a call of torch's function that does not say which it means.
    "gelu_tanh": Entry(
        lambda y: functional.gelu(y, approximate="tanh"),
        gelu_tanh.moments,
        slope_bound=1.129,
        torch_functions=(functional.gelu,),
        torch_module=nn.GELU,
        module_settings={"approximate": "tanh"},
        stored_as_callable=True,
    ),
    "elu": Entry(
        functional.elu,
        lambda mu, v, alpha: elu.moments(mu, v, 1.0, alpha, 1.0),
        slope_bound=1.0,
        torch_functions=(functional.elu,),
        torch_module=nn.ELU,
        parameter_names=("alpha",),
        default_parameter=1.0,
        stored_as_callable=True,
    ),
    # With a negative alpha it would grow exponentially.
    "celu": Entry(
        functional.celu,
        lambda mu, v, alpha: elu.moments(mu, v, 1.0, alpha, 1 / alpha),
        slope_bound=1.0,
        torch_functions=(functional.celu, torch.celu),
        torch_module=nn.CELU,
        parameter_names=("alpha",),
        default_parameter=1.0,
        parameter_is_slope=False,
        accepts=lambda alpha: 0 < alpha < math.inf,
        requirement="positive and finite",
        stored_as_callable=True,
    ),
    "selu": Entry(
        functional.selu,
        lambda mu, v: elu.moments(mu, v, elu.SELU_SCALE, elu.SELU_SCALE * elu.SELU_ALPHA, 1.0),
        slope_bound=1.7581,
        torch_functions=(functional.selu, torch.selu),
        torch_module=nn.SELU,
        stored_as_callable=True,
    ),
    "relu6": Entry(
        functional.relu6,
        lambda mu, v: hardtanh.moments(mu, v, 0.0, 6.0),
        slope_bound=1.0,
        size_bound=6.0,
        torch_functions=(functional.relu6,),
        torch_module=nn.ReLU6,
        module_settings={"min_val": 0, "max_val": 6},
        stored_as_callable=True,
    ),
    "hardtanh": Entry(
        functional.hardtanh,
        hardtanh.moments,
        slope_bound=1.0,
        torch_functions=(functional.hardtanh,),
        torch_module=nn.Hardtanh,
        parameter_names=("min_val", "max_val"),
        default_parameter=(-1.0, 1.0),
        parameter_is_slope=False,
        accepts=lambda low, high: low < high,
        requirement="a lower limit and a higher one",
        stored_as_callable=True,
    ),
}
ACTIVATIONS = tuple(TABLE)
