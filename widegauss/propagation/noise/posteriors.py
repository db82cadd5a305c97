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


def _covered(posterior: Any) -> tuple[nn.Module, list[str]]:
    """The posterior's own model, and the names of the parameters that the posterior is over."""
    if is_over_last_layer(posterior):
        model, layer = posterior.model.model, posterior.model.last_layer
        path = next(name for name, module in model.named_modules() if module is layer)
        return model, [name for name, _ in layer.named_parameters(path)]
    covered = set(map(id, posterior.params))
    return posterior.model, [n for n, p in posterior.model.named_parameters() if id(p) in covered]


def _prefix(given: dict[str, Any], own: dict[str, Any], names: list[str]) -> str:
    """Where the posterior's `own` state, or a copy of it, is in the `given` state of a model, which
    may be a wrapper."""
    first = names[0]
    found = [name for name in given if name == first or name.endswith(f".{first}")]
    found = [name for name in found if given[name] is own[first] or name == first] or found
    prefix = found[0].removesuffix(first) if found else ""
    for name in names:
        ours = given.get(prefix + name)
        if ours is None or ours.shape != own[name].shape or len({id(given[n]) for n in found}) > 1:
            raise ValueError(
                f"the posterior is over {name} of shape {tuple(own[name].shape)}, which the "
                "model does not have: pass the model that it was fitted to"
            )
    return prefix


def _is_same(ours: Any, theirs: Any) -> bool:
    if ours is theirs or not isinstance(ours, Tensor):
        return True
    theirs = theirs.to(ours)
    return ours.shape == theirs.shape and (
        torch.equal(ours, theirs) or torch.allclose(ours, theirs, atol=0, equal_nan=True)
    )


def _checked_names(posterior: Any, model: nn.Module) -> list[str]:
    """The names in `model` of what the posterior is over. Its state must be that of the fit."""
    own_model, names = _covered(posterior)
    given, own = model.state_dict(keep_vars=True), own_model.state_dict(keep_vars=True)
    prefix = _prefix(given, own, names)
    now = torch.cat([given[prefix + name].detach().flatten() for name in names])
    copies = ((given.get(prefix + name), theirs) for name, theirs in own.items())
    if not all(_is_same(*pair) for pair in [(now, posterior.mean), *copies]):
        raise ValueError(
            "the model's weights or buffers are not those at which the posterior was fitted: pass "
            "that model, or fit the posterior again"
        )
    return [prefix + name for name in names]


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


def is_over_last_layer(posterior: Any) -> bool:
    return isinstance(posterior, getattr(sys.modules.get("laplace"), "LLLaplace", ()))


def noise_of(posterior: Any, model: nn.Module) -> dict[str, Noise]:
    """The noise on each parameter, with the prior and the temperature that `posterior` has now."""
    laplace, kind = sys.modules.get("laplace"), type(posterior).__name__
    if not isinstance(posterior, getattr(laplace, "BaseLaplace", ())):
        raise TypeError(f"posterior is a {kind}, but must be laplace-torch's {_FORMS}")
    assert laplace is not None
    if not isinstance(posterior, laplace.DiagLaplace | laplace.KronLaplace | laplace.FullLaplace):
        raise TypeError(f"posterior is a {kind}, but propagate takes only a {_FORMS}")
    if not posterior.n_data:
        raise ValueError("the posterior has not been fitted: call its fit() first")
    names = _checked_names(posterior, model)
    every = dict(model.named_parameters(remove_duplicate=False))
    parameters: list[Tensor] = [every[name] for name in names]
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
