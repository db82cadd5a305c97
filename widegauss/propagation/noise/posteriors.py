"""A posterior that laplace-torch has fitted, as the noise on each parameter."""

import math
import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from widegauss._utils.precision import to_float64
from widegauss.propagation.noise.forms import Factor, Independent, Kronecker, Noise, SparseFactor

_FORMS = "diagonal, Kronecker or full Laplace posterior"
_IMPROPER = "the posterior's precision is not positive definite: raise its prior_precision"
# A full posterior's last precision and its factor, which takes cubic time.
_FACTORED: WeakKeyDictionary[Any, tuple[Tensor, Tensor]] = WeakKeyDictionary()


def _covered(posterior: Any, laplace: Any) -> tuple[nn.Module, list[Tensor]]:
    """The posterior's own model, and the parameters of it that the posterior is over."""
    if isinstance(posterior, laplace.LLLaplace):
        return posterior.model.model, list(posterior.model.last_layer.parameters())
    return posterior.model, list(posterior.params)


def _names(model: nn.Module, own_model: nn.Module, covered: list[Tensor]) -> list[str]:
    """The names in `model` of the `covered` parameters, or of their copies."""
    given = dict(model.named_parameters(remove_duplicate=False))
    name_of = {id(parameter): name for name, parameter in model.named_parameters()}
    own_names = {id(parameter): name for name, parameter in own_model.named_parameters()}
    names = []
    for parameter in covered:
        own_name = own_names.get(id(parameter), "a parameter")
        if id(parameter) in name_of:
            found = [parameter]
        else:  # a last-layer posterior holds a copy, and `model` may wrap the original
            found = [p for name, p in given.items() if name == own_name] or [
                p for name, p in given.items() if name.endswith(f".{own_name}")
            ]
        if len(found) != 1 or found[0].shape != parameter.shape:
            raise ValueError(
                f"the posterior is over {own_name} of shape {tuple(parameter.shape)}, which the "
                "model does not have: pass the model that it was fitted to"
            )
        names.append(name_of[id(found[0])])
    return names


def _check_weights(
    posterior: Any, covered: list[Tensor], pairs: list[tuple[Tensor, Tensor]]
) -> None:
    """That the `covered` parameters are at the posterior's mean, and that the `pairs` are equal."""
    now = torch.cat([parameter.detach().flatten() for parameter in covered])
    for ours, theirs in [(now, posterior.mean), *pairs]:
        is_same = ours is theirs or (
            ours.shape == theirs.shape and torch.allclose(ours, theirs.to(ours), atol=0)
        )
        if not is_same:
            raise ValueError(
                "the model's weights are not those at which the posterior was fitted: pass that "
                "model, or fit the posterior again"
            )


def _copies(
    model: nn.Module, own_model: nn.Module, name: str, covered: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The parameters of `model` beside the posterior's own, of which `covered` has that `name`."""
    given, own = dict(model.named_parameters()), dict(own_model.named_parameters())
    prefix = name.removesuffix(next(key for key, each in own.items() if each is covered))
    return [(given[prefix + key], each) for key, each in own.items() if prefix + key in given]


def _kronecker(precision: Any) -> Iterator[Kronecker]:
    blocks = zip(precision.eigenvectors, precision.eigenvalues, precision.deltas, strict=True)
    for vectors, values, prior in blocks:
        if len(values) == 1:
            yield Kronecker(vectors[0], None, (values[0] + prior).rsqrt()[:, None])
        elif precision.damping:
            left, right = (each + prior.sqrt() for each in values)
            yield Kronecker(vectors[0], vectors[1], left.outer(right).rsqrt())
        else:
            yield Kronecker(vectors[0], vectors[1], (values[0].outer(values[1]) + prior).rsqrt())


def _columns(posterior: Any, precision: Tensor) -> Tensor:
    """[k, n], with `columns.T @ columns` the inverse of `precision`."""
    if posterior in _FACTORED and not precision.requires_grad:
        before, columns = _FACTORED[posterior]
        if before.device == precision.device and torch.equal(before, precision):
            return columns
    root, failed = torch.linalg.cholesky_ex(to_float64(precision))
    if failed:
        raise ValueError(_IMPROPER)
    identity = torch.eye(len(root), dtype=root.dtype, device=root.device)
    columns = torch.linalg.solve_triangular(root, identity, upper=False).to(precision)
    _FACTORED[posterior] = precision.detach(), columns.detach()
    return columns


def _of_subnetwork(
    posterior: Any, spread: Tensor, is_diagonal: bool, parameters: list[Tensor]
) -> Iterator[Noise | None]:
    indices, first = posterior.backend.subnetwork_indices.to(parameters[0].device), 0
    for parameter in parameters:
        inside = (first <= indices) & (indices < first + parameter.numel())
        places, first = indices[inside] - first, first + parameter.numel()
        if len(places) == 0:
            yield None
        elif is_diagonal:
            std = spread.new_zeros(parameter.numel()).index_add(0, places, spread[inside])
            yield Independent(std.view(parameter.shape))
        else:
            yield SparseFactor(spread[:, inside], places)


def _noises(posterior: Any, laplace: Any, parameters: list[Tensor]) -> Iterator[Noise | None]:
    precision = posterior.posterior_precision
    if isinstance(posterior, laplace.KronLaplace):
        return _kronecker(precision)
    is_diagonal = isinstance(posterior, laplace.DiagLaplace)
    spread = precision.rsqrt() if is_diagonal else _columns(posterior, precision)
    if isinstance(posterior, laplace.SubnetLaplace):
        return _of_subnetwork(posterior, spread, is_diagonal, parameters)
    shapes = [parameter.shape for parameter in parameters]
    parts = zip(spread.split([math.prod(shape) for shape in shapes], -1), shapes, strict=True)
    form = Independent if is_diagonal else Factor
    return (form(part.reshape((*part.shape[:-1], *shape))) for part, shape in parts)


def noise_of(posterior: Any, model: nn.Module) -> dict[str, Noise]:
    """A `weight_std`, with the prior, the noise and the temperature that `posterior` has now."""
    laplace, kind = sys.modules.get("laplace"), type(posterior).__name__
    if not isinstance(posterior, getattr(laplace, "BaseLaplace", ())):
        raise TypeError(f"posterior is a {kind}, but must be laplace-torch's {_FORMS}")
    assert laplace is not None
    if not isinstance(posterior, laplace.DiagLaplace | laplace.KronLaplace | laplace.FullLaplace):
        raise TypeError(f"posterior is a {kind}, but propagate takes only a {_FORMS}")
    if not posterior.n_data:
        raise ValueError("the posterior has not been fitted: call its fit() first")
    own_model, covered = _covered(posterior, laplace)
    names = _names(model, own_model, covered)
    parameters: list[Tensor] = [model.get_parameter(name) for name in names]
    _check_weights(posterior, parameters, _copies(model, own_model, names[0], covered[0]))
    noises = zip(names, parameters, _noises(posterior, laplace, parameters), strict=True)
    found = {
        name: noise.with_tensors(
            t.to(like) if t.is_floating_point() else t for t in noise.tensors.values()
        )
        for name, like, noise in noises
        if noise is not None
    }
    stds = [noise.std.sum() for noise in found.values() if isinstance(noise.std, Tensor)]
    if stds and not torch.stack(stds).isfinite().all():
        raise ValueError(_IMPROPER)
    return found
