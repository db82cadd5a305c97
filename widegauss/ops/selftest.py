"""Runs each op on a device, and compares it with the float64 reference on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from widegauss import ops, reference
from widegauss.activations import ACTIVATIONS, resolve
from widegauss.native.cuda_check import TOLERANCE, Inputs, relative_error
from widegauss.ops import sampling

__all__ = ["TOLERANCE", "compare"]


def _with_gradients(
    module: ModuleType, name: str, tensors: Sequence[Tensor], options: dict[str, Any]
) -> list[Tensor]:
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    found = getattr(module, name)(*leaves, **options)
    results = [found] if isinstance(found, Tensor) else list(found)
    draw = Inputs(torch.float32, seed=1)
    incoming = [draw.normal(*result.shape).to(result) for result in results]
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    return [*results, *torch.autograd.grad(results, wanted, incoming)]


def _differentiable(device: torch.device, name: str, *tensors: Tensor, **options: Any) -> float:
    exact = [t.double() if t.is_floating_point() else t for t in tensors]
    return relative_error(
        _with_gradients(ops, name, [t.to(device) for t in tensors], options),
        _with_gradients(reference, name, exact, options),
    )


def _sampler(device: torch.device, layer: Sequence[Tensor]) -> dict[str, float]:
    seed, where, phi = torch.tensor(5), [2, 3, 1, 4], resolve("relu")
    mean, var, weight_mean, weight_std = (t.double() for t in layer)
    return {
        "standard_normal": relative_error(
            [sampling.standard_normal(seed.to(device), where, 3, 6, 77, torch.float32)],
            [reference.standard_normal(seed, where, 3, 6, 77, torch.float64)],
        ),
        "conditional_moments": relative_error(
            sampling.conditional_moments(
                *[t.to(device) for t in (*layer, seed)], where, 6, phi.kind, phi.parameter
            ),
            reference.conditional_moments(mean, var, weight_mean, weight_std, seed, where, 6, phi),
        ),
    }


@torch.inference_mode(False)
@torch.enable_grad()
def compare(device: torch.device | str) -> dict[str, float]:
    """The largest relative error of each op in float32, over its results and its gradients.

    A sound installation stays under `TOLERANCE`. A NaN counts as an infinite error.
    """
    where, draw = torch.device(device), Inputs(torch.float32)
    error: Callable[..., float] = partial(_differentiable, where)
    hidden = draw.gaussians(9, 301)
    network = (draw.normal(9, 5), *draw.gaussians(301, 5), *draw.gaussians(3, 301))
    problems = [draw.classification(5, classes) for classes in (2, 10)]
    return {
        "activation_moments": max(
            error("activation_moments", *hidden, activation=name) for name in ACTIVATIONS
        ),
        "output_moments": max(
            error("output_moments", *hidden, *draw.gaussians(q, 301)) for q in (2, 10, 19)
        ),
        "network_moments": error("network_moments", *network),
        "linear_moments": error("linear_moments", *hidden, *draw.gaussians(3, 301)),
        **{
            name: max(error(name, *problem, seed=3) for problem in problems)
            for name in ("error_probability", "log_correct_probability")
        },
        "gaussian_kl": error("gaussian_kl", *hidden, *draw.gaussians(9, 301)),
        **_sampler(where, (*hidden, *draw.gaussians(3, 301))),
    }
