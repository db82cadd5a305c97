"""What holds inside every call of the model, whether it runs on means or on a draw."""

import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from widegauss._utils.precision import HALVES, full_precision, no_autocast
from widegauss._utils.settings import ProcessSetting
from widegauss._utils.transforms import inside_torch_func
from widegauss.propagation.model import dropout, functions
from widegauss.propagation.model.attention import ATTENTION, is_causal_bias
from widegauss.propagation.model.functions import Function, storage_of, tensors_in


class WritesToParameter(BaseException):
    """The model is about to write to a parameter that was not copied. It cannot catch this."""


class CallMode(TorchFunctionMode):
    """Runs 16-bit operations in float32, or all `in_float64`, and makes dropout act if it is
    `with_dropout`. It raises `WritesToParameter` before any write to the storages `read_only`.

    `replaced` maps the ids of the user's tensors to those of this call, for code that reaches the
    original model by some way of its own. Any mode also keeps torch's transformer layers off their
    fast path, which computes another function at padded positions. Each operation runs under
    `generators`. It counts the `operations`, and the `elements` of their results.
    """

    def __init__(
        self,
        replaced: Mapping[int, Tensor],
        with_dropout: bool,
        like: Tensor,
        generators: AbstractContextManager[Any],
        read_only: set[object],
        in_float64: bool,
    ) -> None:
        super().__init__()
        self.replaced, self.with_dropout, self.like = replaced, with_dropout, like
        self.generators, self.read_only, self.met_dropout = generators, read_only, False
        self.operations = self.elements = 0
        self.dense_weights: list[int] = []  # the id of each dense layer's, once for each call
        self.last_dense: tuple[Any, ...] = ()  # its result and arguments, if nothing came after
        self.dtype = torch.float64 if in_float64 else torch.float32
        self.narrower = (*HALVES, torch.float32) if in_float64 else HALVES

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = self.replaced.get(id(value), value)
            is_narrow = value.dtype in self.narrower and not is_causal_bias(value)
            return value.to(self.dtype) if is_narrow else value
        if type(value) in (tuple, list) and any(isinstance(each, Tensor) for each in value):
            return tree_map(self._argument, value)
        return self.dtype if isinstance(value, torch.dtype) and value in self.narrower else value

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        func, kwargs = functions.eager_form(func), kwargs or {}
        if func is Tensor.view and isinstance(args[-1], torch.dtype):  # it reads the same bits
            return func(*args, **kwargs)
        if func is Tensor.half or func is Tensor.bfloat16 or func is Tensor.float:
            func = Tensor.float if self.dtype == torch.float32 else Tensor.double
        args = tuple(map(self._argument, args))
        kwargs = {key: self._argument(value) for key, value in kwargs.items()}
        if self.read_only and functions.may_write(func, kwargs):
            storages = map(storage_of, tensors_in((args, kwargs)))
            if not self.read_only.isdisjoint(storages):
                raise WritesToParameter
        if func in ATTENTION and dropout.in_attention(func, args, kwargs) > 0:
            if self.with_dropout and func is functional.multi_head_attention_forward:
                kwargs["training"] = True
            if kwargs.get("training", True):  # a fused kernel would hide its dropout
                with self:
                    return ATTENTION[func](func, *args, **kwargs)
        if func in ATTENTION and inside_torch_func():  # vmap would loop over a fused kernel
            with self:
                return ATTENTION[func](func, *args, **kwargs)
        if func in dropout.ALL_FUNCTIONS:
            args, kwargs, rate = dropout.switched(func, args, kwargs, self.with_dropout)
            self.met_dropout |= rate > 0
        with no_autocast(self.like), self.generators:
            result = func(*args, **kwargs)
        self.last_dense = (result, *args) if func is functional.linear and len(args) == 3 else ()
        self.dense_weights += map(id, self.last_dense[2:3])
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, Tensor):
                self.operations, self.elements = self.operations + 1, self.elements + each.numel()
        # A new tensor has torch's default dtype, and the model may go on to write to it.
        may_be_narrow = self.dtype == torch.float64 and isinstance(result, Tensor)
        return self._argument(result) if may_be_narrow else result

    def layer_inputs(self, outputs: Tensor, noisy: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As in `Model`, for the `outputs` of this call and its `noisy` tensors."""
        if not self.last_dense:
            return {}
        result, x, weight, bias = self.last_dense
        is_once = result is outputs and self.dense_weights.count(id(weight)) == 1
        if not is_once or result._version or x.dim() != 2 or x.layout != torch.strided:
            return {}
        inputs = {id(weight): x.detach(), id(bias): x.new_ones(len(x), 1)}
        if any(id(tensor) not in inputs for tensor in noisy.values()):
            return {}
        return {name: inputs[id(tensor)] for name, tensor in noisy.items()}


def saving_copies(unchanging: Container[object] = ()) -> saved_tensors_hooks:
    """Autograd keeps copies, since a model that is only run may overwrite what it needs. It keeps
    tensors in the `unchanging` storages as they are."""

    def saved(tensor: Tensor) -> Tensor:
        return tensor.detach() if storage_of(tensor) in unchanging else tensor.detach().clone()

    return saved_tensors_hooks(saved, lambda tensor: tensor)


def _with_its_strides(tensor: Tensor) -> Tensor:
    """A copy that fused attention can take. Its backward kernel needs a mask's padded rows."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.detach().as_strided((size,), (1,), 0).clone()
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class SavingCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        strided = saved_tensors_hooks(_with_its_strides, lambda tensor: tensor)
        with ExitStack() as hooks:
            with suppress(RuntimeError):  # torch.func.grad allows none
                hooks.enter_context(strided if func in ATTENTION else saving_copies())
            return func(*args, **(kwargs or {}))


class GaussianDropout(SavingCopies):
    """Each dropout mask is its mean, plus `scale` times Gaussian noise of its variance."""

    def __init__(self, scale: Tensor | float) -> None:
        super().__init__()
        self.scale = scale

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in dropout.FUNCTIONS:
            rate, shape, in_place = dropout.mask_of(func, *args, **(kwargs or {}))
            if 0 < rate < 1:
                noise = args[0].new_empty(shape).normal_(0, (rate / (1 - rate)) ** 0.5)
                func = Tensor.mul_ if in_place else Tensor.mul
                args, kwargs = (args[0], 1 + self.scale * noise), None
        return super().__torch_function__(func, types, args, kwargs)


_EAGER = ProcessSetting(lambda: torch.compiler.set_stance("force_eager"))


@contextmanager
def traceable(recurrent_on_gpu: bool) -> Iterator[None]:
    """Switches off what would hide operations from the modes, or from autograd."""
    with ExitStack() as switches:
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it takes seconds
            switches.enter_context(_EAGER)
        if recurrent_on_gpu:  # this is without cuDNN, which has no backward pass in evaluation mode
            switches.enter_context(full_precision())
        yield
