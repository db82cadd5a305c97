"""Cuts a plain module into a body and the closing layers that become its head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from widegauss._utils import checks
from widegauss._utils.outputs import main_output
from widegauss.activations import Activation, from_call, from_torch
from widegauss.activations.table import TABLE
from widegauss.conversion.layers import has_own_hooks, tied_groups
from widegauss.nn.body import has_hooks

Layer = nn.Module | None  # None stands for a step that is no known layer
_PASS_THROUGH = (nn.Identity, nn.Dropout)
_KEEPS_THE_CLASS = (nn.Softmax, nn.LogSoftmax, nn.Sigmoid, nn.Flatten, *_PASS_THROUGH)
_FUNCTIONS: dict[str, type[nn.Module]] = {
    "softmax": nn.Softmax,
    "log_softmax": nn.LogSoftmax,
    "dropout": nn.Dropout,
    **dict.fromkeys(("squeeze", "flatten", "view", "reshape"), nn.Flatten),
    "sigmoid": nn.Sigmoid,
    "relu": nn.ReLU,
}
# Saved models must find the same head again, so other activations make a wide one on request only.
_ALWAYS_WIDE = (nn.ReLU, nn.LeakyReLU, nn.GELU)
_LIBRARIES = ("timm", "torchvision", "transformers")


class NoTailError(ValueError):
    """The closing layers cannot be found."""


@dataclass(frozen=True)
class Split:
    """With no `output`, the body gives all `classes` logits, and a new layer passes them on."""

    body: nn.Module
    classes: int
    output: nn.Module | None = None
    hidden: nn.Module | None = None
    activation: Activation | None = None


def whole_as_body(module: nn.Module) -> nn.Module:
    return module if type(module) is nn.Sequential else nn.Sequential(module)


class Tap(nn.Module):
    """Stands where a named last layer stood, and makes the module return that layer's input."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.taken: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor) -> Tensor:
        self.taken = (*self.taken, x)
        return x.new_zeros(*x.shape[:-1], self.out_features)  # so that the rest of it can run

    def hand_over(self, *_: Any) -> Tensor:
        taken, self.taken = self.taken, ()
        if len(taken) != 1:
            raise ValueError(f"the layer named as head runs {len(taken)} times, but must run once")
        return taken[0]


def _flattened(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is not nn.Sequential or has_hooks(module):
        yield module
        return
    for layer in module:
        yield from _flattened(layer)


def _is_dense(step: Layer) -> bool:
    return step is not None and type_before_parametrizations(step) is nn.Linear


class _Cutter:
    def __init__(self, module: nn.Module, wide: bool | str) -> None:
        self.module, self.wide = module, wide
        self.tied: set[Layer] = set().union(*tied_groups(module))

    def _is_free(self, layer: Layer, uses: Sequence[Layer]) -> bool:
        """Whether nothing else depends on the layer, so that it can leave the module."""
        assert layer is not None
        unaltered = not has_own_hooks(layer) and "forward" not in vars(layer)
        return unaltered and layer not in self.tied and uses.count(layer) == 1

    def _uncut(self, last: Any) -> Split:
        return Split(whole_as_body(self.module), last.out_features)

    def _activation(self, step: Any) -> Activation | None:
        phi = step if isinstance(step, Activation) else from_torch(step)
        if phi is None or self.wide == "all":
            return phi
        if TABLE[phi.name].stored_as_callable:
            return None
        return phi if self.wide or type(step) in _ALWAYS_WIDE else None

    def _find(self, chain: Sequence[Any], uses: Sequence[Layer]) -> tuple[int | None, Split]:
        """Where in `chain` the head starts (None if nowhere), and its layers."""
        end = len(chain)
        while end and isinstance(chain[end - 1], _KEEPS_THE_CLASS):
            end -= 1
        if end == 0 or not _is_dense(chain[end - 1]):
            raise NoTailError(
                "the module does not end in an nn.Linear: pass head=GaussianHead(...) to put a "
                "head on top of it"
            )
        last, output = end - 1, chain[end - 1]
        if not self._is_free(output, uses) or any(map(has_hooks, chain[end:])):
            return None, self._uncut(output)
        below = [i for i in range(last) if not isinstance(chain[i], _PASS_THROUGH)]
        if len(below) >= 2:
            start, hidden, activation = (
                below[-2],
                chain[below[-2]],
                self._activation(chain[below[-1]]),
            )
            between = [step for step in chain[start + 1 : last] if isinstance(step, nn.Module)]
            dense = type(hidden) is nn.Linear and self._is_free(hidden, uses)
            if dense and activation is not None and not any(map(has_hooks, between)):
                return start, Split(self.module, output.out_features, output, hidden, activation)
        return last, Split(self.module, output.out_features, output)

    def by_layers(self, layers: list[nn.Module]) -> Split:
        start, split = self._find(layers, [part for layer in layers for part in layer.modules()])
        return split if start is None else _with_body(split, nn.Sequential(*layers[:start]))

    def by_tracing(self) -> Split:
        try:
            traced = fx.symbolic_trace(self.module)
        except Exception as error:  # tracing runs the user's code on stand-ins
            raise NoTailError(
                f"torch.fx cannot trace the module to find its last layers ({error}): pass head= "
                "the name of its last nn.Linear, or a GaussianHead to put on top"
            ) from error
        result = traced.graph.output_node()
        chain: list[fx.Node] = []
        step = main_output(result.args[0])
        while isinstance(step, fx.Node):
            chain.insert(0, step)
            step = step.args[0] if step.args else None
        uses = [_layer_used(traced, node) for node in traced.graph.nodes]
        steps = [_step_of(traced, node, self.wide == "all") for node in chain]
        start, split = self._find(steps, uses)
        if start is None:
            return split
        result.args = (chain[start - 1],)
        _erase_from(traced.graph, chain[start])
        traced.delete_all_unused_submodules()
        traced.recompile()
        return _with_body(split, traced)

    def by_name(self, name: str) -> Split:
        dense = {key: layer for key, layer in self.module.named_modules() if _is_dense(layer)}
        output = dense[checks.choice("head", name, dense)]
        if not self._is_free(output, [output]):
            return self._uncut(output)
        leaves = [step for step in _flattened(self.module) if not isinstance(step, _PASS_THROUGH)]
        if leaves[-1] is output and not has_hooks(self.module):
            self.module.set_submodule(name, nn.Identity())
        else:
            self.module.set_submodule(name, tap := Tap(output))
            self.module.register_forward_hook(tap.hand_over)
        return Split(self.module, output.out_features, output)

    def by_convention(self) -> Split:
        """A library's classifier says which its last layer is, or how many classes it has."""
        module: Any = self.module
        dense = {name: layer for name, layer in module.named_modules() if _is_dense(layer)}
        named = module.get_classifier() if hasattr(module, "get_classifier") else None
        for name, layer in reversed(dense.items()):
            if layer is named or name in ("classifier", "classifier.out_proj"):
                return self.by_name(name)
        classes = getattr(module, "num_classes", None) or getattr(module, "num_labels", None)
        if not classes:
            raise NoTailError(
                f"{type(module).__name__} has no classifier: pass head=GaussianHead(...) to put a "
                "head on top of it"
            )
        return Split(whole_as_body(module), classes)

    def unnamed(self) -> Split:
        dense = [layer for layer in self.module.modules() if _is_dense(layer)]
        if dense and has_own_hooks(self.module):
            return self._uncut(dense[-1])
        layers = list(_flattened(self.module))
        last = type(layers[-1]) if layers else nn.Identity
        if last is not nn.Sequential and last.__module__.startswith("torch.nn."):
            return self.by_layers(layers)
        return self.by_tracing()


def _with_body(split: Split, body: nn.Module) -> Split:
    return Split(body, split.classes, split.output, split.hidden, split.activation)


def _layer_used(traced: fx.GraphModule, node: fx.Node) -> Layer:
    """The layer that the node calls, or whose weight it reads."""
    if node.op == "call_module":
        return traced.get_submodule(str(node.target))
    if node.op == "get_attr":
        return traced.get_submodule(str(node.target).rpartition(".")[0])
    return None


def _step_of(traced: fx.GraphModule, node: fx.Node, reads_settings: bool) -> Layer | Activation:
    if node.op == "call_module":
        return traced.get_submodule(str(node.target))
    if node.op not in ("call_function", "call_method"):
        return None
    name = getattr(node.target, "__name__", str(node.target))
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]()
    has_settings = len(node.args) > 1 or any(key != "inplace" for key in node.kwargs)
    if has_settings and not reads_settings:
        return None
    return from_call(getattr(Tensor, name, node.target), node.args[1:], node.kwargs)


def _erase_from(graph: fx.Graph, first: fx.Node) -> None:
    """Erases `first` and all that follows from it."""
    doomed = [first]
    for node in graph.nodes:
        if any(source in doomed for source in node.all_input_nodes):
            doomed.append(node)
    for node in reversed(doomed):
        graph.erase_node(node)


def split_tail(module: nn.Module, last: str | None, *, wide: bool | str = False) -> Split:
    """`last` names the last layer. `wide` is the `wide_head` of `stochastic`."""
    cutter, library = _Cutter(module, wide), type(module).__module__.partition(".")[0]
    if last is not None:
        return cutter.by_name(last)
    if library == "transformers":  # which torch.fx cannot trace
        return cutter.by_convention()
    try:
        return cutter.unnamed()
    except NoTailError:
        if library not in _LIBRARIES:
            raise
        return cutter.by_convention()
