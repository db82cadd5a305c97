"""Cuts a plain module into a body and the closing layers that become its head."""

from collections.abc import Iterator, Sequence

import torch
from torch import fx, nn

from widegauss._utils import checks
from widegauss.activations import Activation, LeakyReLU

Split = tuple[nn.Module, nn.Linear | None, Activation, nn.Linear]
_PASS_THROUGH = (nn.Identity, nn.Dropout)
_KEEPS_ARGMAX = (nn.Softmax, nn.LogSoftmax, *_PASS_THROUGH)
_FUNCTIONS = {
    "relu": nn.ReLU,
    "softmax": nn.Softmax,
    "log_softmax": nn.LogSoftmax,
    "dropout": nn.Dropout,
}


def _activation(layer: nn.Module | None) -> Activation | None:
    if type(layer) is nn.LeakyReLU:
        return LeakyReLU(layer.negative_slope)
    if type(layer) is nn.GELU and layer.approximate == "none":
        return Activation("gelu")
    return Activation("relu") if type(layer) is nn.ReLU else None


def _find(
    layers: Sequence[nn.Module | None], everything: Sequence[nn.Module | None]
) -> tuple[int, nn.Linear | None, Activation, nn.Linear]:
    """How many of `layers` stay in the body, and the head's parts. None is an unknown step."""
    end = len(layers)
    while end and isinstance(layers[end - 1], _KEEPS_ARGMAX):
        end -= 1
    *_, second, middle, last = [-1] * 3 + [
        i for i in range(end) if not isinstance(layers[i], _PASS_THROUGH)
    ]

    def dense(i: int) -> nn.Linear | None:
        layer = layers[i] if i >= 0 else None
        return layer if type(layer) is nn.Linear and everything.count(layer) == 1 else None

    if (output := dense(last)) is None:
        raise ValueError(
            "the module does not end in an nn.Linear that is used once: pass "
            "head=GaussianHead(...) "
            "to put a head on top of it"
        )
    if (hidden := dense(second)) is not None and (activation := _activation(layers[middle])):
        return second, hidden, activation, output
    return last, None, Activation("relu"), output


def _flattened(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is not nn.Sequential:
        yield module
        return
    for layer in module:
        yield from _flattened(layer)


def _split_graph(module: nn.Module) -> Split:
    try:
        traced = fx.symbolic_trace(module)
    except Exception as error:  # tracing runs the user's code on stand-ins
        raise ValueError(
            f"torch.fx cannot trace the module to find its last layers ({error}): pass head= the "
            "name of its last nn.Linear, or a GaussianHead to put on top"
        ) from error

    def layer_of(node: fx.Node) -> nn.Module | None:
        if node.op == "call_module":
            return traced.get_submodule(str(node.target))
        kind = _FUNCTIONS.get(getattr(node.target, "__name__", str(node.target)))
        return kind() if kind and node.op in ("call_function", "call_method") else None

    chain = [traced.graph.output_node()]
    while chain[0].args and isinstance(chain[0].args[0], fx.Node):
        chain.insert(0, chain[0].args[0])
    kept, *parts = _find(
        [layer_of(node) for node in chain[:-1]], [layer_of(node) for node in traced.graph.nodes]
    )
    chain[-1].args = (chain[kept - 1],)
    for node in reversed(chain[kept:-1]):
        traced.graph.erase_node(node)
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced, *parts  # type: ignore[return-value]


def split_tail(module: nn.Module, last: str | None) -> Split:
    """The body, the head's hidden layer if it has one, its activation, and its output layer."""
    if last is not None:
        dense = {name: layer for name, layer in module.named_modules() if type(layer) is nn.Linear}
        output = dense[checks.choice("head", last, dense)]
        module.set_submodule(last, nn.Identity())
        return module, None, Activation("relu"), output
    layers = list(_flattened(module))
    if not type(layers[-1]).__module__.startswith(f"{torch.nn.__name__}."):
        return _split_graph(module)
    kept, hidden, activation, output = _find(layers, layers)
    return nn.Sequential(*layers[:kept]), hidden, activation, output
