"""What holds inside every call of the model, whether it runs on means or on a draw."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from widegauss._utils.precision import HALVES, no_autocast
from widegauss._utils.transforms import inside_torch_func
from widegauss.propagation.records import storage_of
from widegauss.propagation.rules import DECOMPOSITIONS, dropout, functions
from widegauss.propagation.rules.registry import Function

_ATTENTION = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
Generators = Callable[[torch.device], torch.Generator]


class CallMode(TorchFunctionMode):
    """Runs 16-bit operations in float32, and makes dropout act if it is `with_dropout`.

    `replaced` maps the ids of the user's tensors to those of this call, for code that reaches the
    original model by some way of its own. Any mode also keeps torch's transformer layers off their
    fast path, which computes another function at padded positions. Each operation runs under
    `generators`.
    """

    def __init__(
        self,
        replaced: Mapping[int, Tensor],
        with_dropout: bool,
        like: Tensor,
        generators: AbstractContextManager[Any],
    ) -> None:
        super().__init__()
        self.replaced, self.with_dropout, self.like = replaced, with_dropout, like
        self.generators, self.met_dropout = generators, False

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = self.replaced.get(id(value), value)
            return value.float() if value.dtype in HALVES else value
        if type(value) in (tuple, list) and any(isinstance(each, Tensor) for each in value):
            return tree_map(self._argument, value)
        return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        func, kwargs = functions.eager_form(func), kwargs or {}
        if func is Tensor.view and isinstance(args[-1], torch.dtype):  # it reads the same bits
            return func(*args, **kwargs)
        func = Tensor.float if func is Tensor.half or func is Tensor.bfloat16 else func
        args = tuple(map(self._argument, args))
        kwargs = {key: self._argument(value) for key, value in kwargs.items()}
        if func in _ATTENTION and dropout.in_attention(func, args, kwargs) > 0:
            if self.with_dropout and func is functional.multi_head_attention_forward:
                kwargs["training"] = True
            if kwargs.get("training", True):  # a fused kernel would hide its dropout
                with self:
                    return DECOMPOSITIONS[func](func, *args, **kwargs)
        if func in dropout.ALL_FUNCTIONS:
            args, kwargs, rate = dropout.switched(func, args, kwargs, self.with_dropout)
            self.met_dropout |= rate > 0
        with no_autocast(self.like), self.generators:
            return func(*args, **kwargs)


class SavingCopies(TorchFunctionMode):
    """Autograd keeps copies, since a model that is only run may overwrite what it needs."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if inside_torch_func():  # which allows no such hooks
            return func(*args, **(kwargs or {}))
        with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            return func(*args, **(kwargs or {}))


class WithoutDropout(TorchFunctionMode):
    """Each dropout mask is at its mean."""

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0] if func in dropout.FUNCTIONS else func(*args, **(kwargs or {}))


def _draws_numbers(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and recurrent layers have the tag of a random op even with their dropout off."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {each.name: each.default_value for each in op._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    switches = ("dropout_p", "dropout", "train", "training")
    return all(given.get(name) is None or given[name] for name in switches)


def _with_generator(op: Any) -> Any:
    """The overload of `op` that takes a generator as well, or None."""
    wanted = {each.name for each in op._schema.arguments} | {"generator"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    fitting = (o for o in (op, *overloads) if {a.name for a in o._schema.arguments} == wanted)
    return next(fitting, None)


class OwnGenerators(TorchDispatchMode):
    """The random numbers that this thread draws come from `generators`, and not from torch's."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self.generators, self.count = generators, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in here, and skipping would import it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _draws_numbers(op, args, kwargs):
            return op(*args, **kwargs)
        self.count += 1
        placed = args[0].device if args and isinstance(args[0], Tensor) else "cpu"
        generator = self.generators(torch.device(kwargs.get("device") or placed))
        if op is torch.ops.aten.native_dropout.default:
            input, rate = args[:2]
            kept = torch.empty_like(input).bernoulli_(1 - rate, generator=generator)
            return input * kept / (1 - rate if rate < 1 else 1), kept.bool()
        if (seeded := _with_generator(op)) is None:
            raise ValueError(
                f"the model draws random numbers inside {op}, which takes no generator, so "
                "propagate cannot repeat them: call model.eval(), or remove the random layer"
            )
        before = [each.name for each in seeded._schema.arguments].index("generator")
        return seeded(*args[:before], **{**kwargs, "generator": generator})


class ReadOnly(OwnGenerators):
    """It also raises an error, before the operation runs, if one would write to the `tensors`."""

    def __init__(self, generators: Generators, tensors: Iterable[Tensor]) -> None:
        super().__init__(generators)
        self.storages, self.stopped_a_write = set(map(storage_of, tensors)), False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.storages and op._schema.is_mutable:
            arguments = op._schema.arguments
            given = dict(zip((each.name for each in arguments), args, strict=False))
            given |= kwargs or {}
            written = tree_leaves([given.get(each.name) for each in arguments if each.is_write])
            if any(isinstance(t, Tensor) and storage_of(t) in self.storages for t in written):
                self.stopped_a_write = True
                raise RuntimeError(f"{op} writes to a parameter that propagate has not copied")
        return super().__torch_dispatch__(op, types, args, kwargs)


class _Switch:
    """A setting of the process: the first thread in makes it, and the last out undoes it."""

    def __init__(self, make: Callable[[ExitStack], Any]) -> None:
        self.make, self.lock, self.users, self.undo = make, threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.users == 0:
                self.make(self.undo)
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.undo.close()


def _switch_off_cudnn(undo: ExitStack) -> None:
    undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
    torch.backends.cudnn.enabled = False


_EAGER = _Switch(lambda undo: undo.enter_context(torch.compiler.set_stance("force_eager")))
_NO_CUDNN = _Switch(_switch_off_cudnn)


@contextmanager
def traceable(recurrent_on_gpu: bool) -> Iterator[None]:
    """Switches off what would hide operations from the modes, or from autograd."""
    with ExitStack() as switches:
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it takes seconds
            switches.enter_context(_EAGER)
        if recurrent_on_gpu:  # cuDNN's recurrent layers have no backward pass in evaluation mode
            switches.enter_context(_NO_CUDNN)
        yield
