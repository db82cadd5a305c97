"""Checks that a network is the kind of function that the theorems are about."""

import dis
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils.precision import HALVES, full_precision
from widegauss.data.examples import Examples
from widegauss.nn.body import run_body
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network
from widegauss.nn.noise import OneDraw

PROBED_ROWS = 8
_STATELESS_LIBRARIES = ("torch", "math", "numpy")
_WRITES_OUTSIDE = ("STORE_GLOBAL", "STORE_DEREF")  # a number that it updates is no constant


@contextmanager
def exact_evaluation(net: nn.Module) -> Iterator[None]:
    """No gradients, autocast, TF32 or bfloat16 products; no dropout or batch statistics."""
    tensors = [*net.parameters(), *net.buffers()]
    for tensor in tensors:
        if tensor.dtype in HALVES:
            raise TypeError(
                f"net has dtype {tensor.dtype}, but a certificate needs float32 or float64"
            )
    modes = {module: module.training for module in net.modules()}
    try:
        net.eval()
        with torch.no_grad(), full_precision():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def check_rows_are_separate(function: Callable[[Tensor], Tensor], x: Tensor, name: str) -> None:
    """What runs on batches must treat each row alone, and always alike."""
    together = function(x)[[0, -1]].double()
    apart = torch.cat([function(x[[i, i]])[:1] for i in (0, -1)])
    if (together - apart).abs().max() > 1e-3 * together.abs().max():
        raise ValueError(
            f"{name}'s output for an example depends on the rest of its batch, or on chance, so "
            "losses are not independent"
        )


@contextmanager
def _spoiled(body: nn.Module) -> Iterator[None]:
    """For now, every trained tensor is NaN."""
    trained = [(t, name, p) for t in gaussians(body) for name, p in t.named_parameters()]
    try:
        for tensor, name, parameter in trained:
            setattr(tensor, name, nn.Parameter(torch.full_like(parameter, torch.nan)))
        yield
    finally:
        for tensor, name, parameter in trained:
            setattr(tensor, name, parameter)


def _check_weights_are_drawn(body: nn.Module, x: Tensor) -> None:
    """With its weights handed to it, the body must not notice if the posterior turns to NaN."""
    source = OneDraw()
    source.drawn = {tensor: tensor.moments()[0] for tensor in gaussians(body)}

    def outputs() -> Tensor:
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            return torch.cat([run_body(body, row[None], source) for row in x])

    expected = outputs()
    with _spoiled(body):
        found = outputs()
    if not torch.allclose(found, expected, equal_nan=True):
        raise ValueError(
            "the body uses a trained tensor without its noise, such as a layer's `weight.mean`, "
            "which the KL does not pay for: call the layer instead"
        )


def _is_stateless(value: Any) -> bool:
    """Whether it is a function that reads nothing but its input and constants."""
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0] in _STATELESS_LIBRARIES
    if isinstance(value, functools.partial):
        return _is_stateless(value.func) and _are_constants([*value.args, *value.keywords.values()])
    if inspect.isbuiltin(value) or inspect.ismethoddescriptor(value):
        return not isinstance(getattr(value, "__self__", None), Tensor)
    if not inspect.isfunction(value):
        return False
    if value.__module__.partition(".")[0] in _STATELESS_LIBRARIES:
        return True
    outer = inspect.getclosurevars(value)
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    read = [*outer.nonlocals.values(), *outer.globals.values()]
    nested = any(map(inspect.iscode, value.__code__.co_consts))
    writes = any(step.opname in _WRITES_OUTSIDE for step in dis.get_instructions(value))
    return (
        not (nested or writes)
        and _are_constants(defaults)
        and all(o is value or _are_constants([o]) or _is_stateless(o) for o in read)
    )


def _are_constants(values: Iterable[Any]) -> bool:
    """Values that nothing changes in place. A list, an array or a tensor may be trained."""
    return all(
        _are_constants(value)
        if isinstance(value, tuple)
        else isinstance(value, numbers.Number | str | None)
        for value in values
    )


def _check_activation(net: Network) -> None:
    function, hidden = net.head.activation.function, net.head.hidden
    if function is None or hidden is None:
        return
    if not isinstance(function, nn.Module) and not _is_stateless(function):
        raise ValueError(
            "the activation is a callable that reads values from outside itself, which cannot be "
            "sealed and may have been trained: make it an nn.Module that holds them"
        )
    units = hidden.out_features
    probe = torch.linspace(-3, 3, PROBED_ROWS * units, dtype=net.dtype, device=net.device)
    check_rows_are_separate(net.head.activation, probe.reshape(-1, units), "the activation")


def check_network(net: Network, examples: Examples) -> None:
    """On a few of the examples. It also sets off the check of a conversion."""
    x = net.place(examples.spread(2 * PROBED_ROWS)[0])
    prepared = net.prepare(x)
    if net.body is not None or net.features is not None:
        check_rows_are_separate(net.prepare, x, "the body")
    if net.sampled_body is not None:
        _check_weights_are_drawn(net.sampled_body, prepared[:PROBED_ROWS])
    _check_activation(net)
