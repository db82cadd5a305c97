"""A torch function mode that applies a rule to each operation on a noisy tensor."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from widegauss._utils.transforms import inside_torch_func
from widegauss.propagation.model import dropout, functions
from widegauss.propagation.model.functions import Function, storage_of, tensors_in
from widegauss.propagation.model.modes import saving_copies
from widegauss.propagation.noise.forms import Independent
from widegauss.propagation.trace.graph import Graph, NoClosedForm
from widegauss.propagation.trace.linearity import Linearity, floats_in
from widegauss.propagation.trace.operands import Noisy, Operand, Weight, means
from widegauss.propagation.trace.parameters import Parameter
from widegauss.propagation.trace.records import Record, Records
from widegauss.propagation.trace.rules import layers, registry
from widegauss.propagation.trace.rules.registry import DECOMPOSITIONS, LINEARISED, RULES, bind


class Forward(TorchFunctionMode):
    """Inside it, each tensor holds its mean, and has its variance in `records`.

    `weights` are tensors that the model does not overwrite. A value that leaves autograd is held
    as it is, as in any linearisation, and `may_jump` records that one did. In a linear graph all
    variances are zero, so only an operation on a noisy weight needs its rule. A `linearity` tries
    each operation that is linearised, on these `rows` of the batch.
    """

    def __init__(
        self,
        graph: Graph,
        parameters: Iterable[Parameter],
        weights: Iterable[Tensor] = (),
        linearity: Linearity | None = None,
        rows: int = 1,
    ) -> None:
        super().__init__()
        self.graph, self.records = graph, Records(graph)
        self.unchanging = set(map(storage_of, weights))
        self.parameters: list[Parameter] = []
        self.may_jump, self.linearity, self.rows = False, linearity, rows
        for parameter in parameters:
            self._add(parameter)

    def _add(self, parameter: Parameter) -> Tensor:
        self.parameters.append(parameter)
        self.records.put(parameter.stand_in, Record(parameter=parameter))
        return parameter.stand_in

    def noisy_input(self, name: str, mean: Tensor, variance: Tensor) -> Tensor:
        """The tensor that stands for an input in the model."""
        mean = self.graph.add_source(mean, variance, (), name)
        self.records.put_variance(mean, variance)
        return mean

    def _tensor_of(self, result: Noisy | Operand) -> Tensor:
        """The tensor that stands for a rule's result in the model."""
        if isinstance(result, Operand):  # a rearranged one; a view has its record already
            if self.records.get(result.tensor) is None:
                if isinstance(result, Weight):
                    self.records.put_weight(result)
                elif result.is_noisy:
                    self.records.put_variance(result.tensor, result.variance)
            return result.tensor
        mean = result.mean
        if not mean.is_floating_point():  # a sum that was asked for as integers, say
            self.may_jump = True
            return mean
        if self.records.get(mean) is not None:  # a view of an operand, which keeps its variance
            mean = mean.clone()
        new_variance = None if self.graph.is_linear else result.new_variance
        if new_variance is not None or result.uses:
            mean = self.graph.add_source(mean, new_variance, result.uses)
        self.records.put_variance(mean, result.variance)
        return mean

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if inside_torch_func():
            raise NoClosedForm("the model uses a transform of torch.func")
        # Set for each operation, so that the hooks of torch.utils.checkpoint never take over.
        with saving_copies(self.unchanging):
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        name = functions.name_of(func)
        if func in dropout.FUNCTIONS:
            return self._dropout(func, *args, **kwargs)
        if func in DECOMPOSITIONS and (call := bind(DECOMPOSITIONS[func], args, kwargs)):
            with self:
                return DECOMPOSITIONS[func](func, *call[0], **call[1])
        tensors = tensors_in(functions.values_read(name, args, kwargs))
        reached = [tensor for tensor in tensors if self.records.get(tensor) is not None]
        if not reached:
            return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise NoClosedForm("the model takes a gradient in its forward pass")
        self.may_jump |= name in functions.JUMPS or kwargs.get("rounding_mode") is not None
        in_place = bool(args) and functions.is_in_place(name, kwargs)
        if in_place:
            self._check_writing(name, args[0])
        if kwargs.get("sparse") is True:  # an embedding's gradient, which must be dense here
            kwargs = {**kwargs, "sparse": False}
        if not torch.is_grad_enabled() or all(tensor.grad_fn is None for tensor in reached):
            return self._outside_autograd(func, args, kwargs, reached)
        if in_place:
            return self._in_place(func, name, args, kwargs)
        return self._apply(func, args, kwargs)

    def _operands(self, tree: Any) -> Any:
        def operand(tensor: Tensor) -> Any:
            return self.records.operand(tensor) if tensor.is_floating_point() else tensor

        return tree_map_only(Tensor, operand, tree)

    def _has_weight(self, tensors: list[Tensor]) -> bool:
        return any(record and record.parameter for record in map(self.records.get, tensors))

    def _by_rule(self, func: Function | None, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result, or None if no rule takes these arguments."""
        if func is None or func not in RULES:
            return None
        saves_time = self.graph.has_tangents and func in layers.CONVOLUTIONS
        if self.graph.is_linear and not (
            saves_time or self._has_weight(tensors_in((args, kwargs)))
        ):
            return None
        if (call := bind(RULES[func], args, kwargs)) is None:
            return None
        if func is torch.nn.functional.linear:  # whose input may be sparse
            call = tree_map_only(Tensor, Tensor.to_dense, call)
        if not all(map(registry.is_ordinary, tree_leaves(call))):
            return None
        args, kwargs = self._operands(call)
        result = RULES[func](func, *args, **kwargs)
        if result is NotImplemented:
            return None
        if not isinstance(result, Noisy | Operand):
            raise TypeError(
                f"the rule for {functions.name_of(func)} returned a {type(result).__name__}, but "
                "must return a Noisy, or NotImplemented"
            )
        if RULES[func] in LINEARISED:
            self._linearised(func, *call)
        return self._tensor_of(result)

    def _linearised(self, func: Function, args: Any, kwargs: Any, result: Any = ()) -> None:
        """`result` is given if no rule has found its variances."""
        if (linearity := self.linearity) is None or linearity.is_far:
            return
        tensors = floats_in(result)
        linearity.is_blind |= bool(tensors)
        if linearity.fills_variances or not linearity.is_blind:
            variances = linearity.try_out(func, self._operands((args, kwargs)), self.rows)
            for tensor, variance in zip(tensors, variances, strict=False):
                self.records.put_variance(tensor, variance)

    def _apply(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if (by_rule := self._by_rule(func, args, kwargs)) is not None:
            return by_rule
        result = _under_autograd(func, args, kwargs)
        given = tensors_in((args, kwargs))
        if self._has_weight(given) and _new_tensors(result, given):
            args, kwargs = means(self._operands((args, kwargs)))  # this makes the weights sources
            result = func(*args, **kwargs)
        self.may_jump |= any(tensor.grad_fn is None for tensor in tensors_in(result))
        self._mark(result, given)
        if _new_tensors(result, given):
            self._linearised(func, args, kwargs, result)
        return result

    def _mark(self, result: Any, given: list[Tensor]) -> None:
        """Records that noise has reached `result`, with no variance to go by."""
        for tensor in _new_tensors(result, given):
            if tensor.is_floating_point() or tensor.is_complex():
                self.records.put(tensor, Record())
                if self.graph.is_linear and tensor.layout == torch.strided:  # it has few sources
                    self.graph.count(tensor.nbytes, copies=1)

    def _outside_autograd(
        self, func: Function, args: Any, kwargs: Any, reached: list[Tensor]
    ) -> Any:
        """This may be the forward of an autograd.Function, which puts it back in the graph."""
        result = _under_autograd(func, args, kwargs)
        if tensors_in(result) or func is Tensor.__setitem__:
            self.may_jump = True
            for record in map(self.records.get, reached):
                if record is not None and record.parameter is not None:
                    self.graph.expect_unseen_use(record.parameter)
            self._mark(result, tensors_in((args, kwargs)))
        return result

    def _check_writing(self, name: str, target: Any) -> None:
        for record in map(self.records.get, tensors_in(target)):
            if record is not None and record.parameter is not None and record.selection is None:
                raise NoClosedForm(f"{name} writes to the noisy {record.parameter.name}")

    def _in_place(self, func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Computes the result beside the target, and copies it there."""
        target = args[0]
        if not isinstance(target, Tensor) or not target.is_floating_point():
            self.may_jump = True
            return _under_autograd(func, args, kwargs)
        record = self.records.get(target)
        options = {key: value for key, value in kwargs.items() if key != "inplace"}
        result = self._by_rule(registry.out_of_place(func, name), args, options)
        if result is None:
            (first, *rest), kwargs = means(self._operands((args, kwargs)))
            result = first.clone()
            _under_autograd(func, (result, *rest), kwargs)
            self._linearised(func, (first, *rest), kwargs, result)
        operand = self.records.operand(result)
        mean, variance = operand.mean, operand.variance
        try:
            target.detach_()  # or a backward pass would carry zeros through its old history
        except RuntimeError:  # a view keeps its history, which may be an unseen use of a parameter
            if record is not None and record.parameter is not None:
                self.graph.expect_unseen_use(record.parameter)
        self.records.put_variance(_under_autograd(Tensor.copy_, (target, mean), {}), variance)
        return None if func is Tensor.__setitem__ else target

    def _dropout(self, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A product with a mask, which is a noisy parameter of mean 1."""
        rate, shape, in_place = dropout.mask_of(func, input, *args, **kwargs)
        if rate == 0:
            return input
        mask = input.new_zeros(shape)
        if rate < 1:
            noise = Independent(input.new_full((), math.sqrt(rate / (1 - rate))))
            mask = self._add(Parameter("dropout mask", mask + 1, noise, is_mask=True))
        with self:
            return input.mul_(mask) if in_place else input * mask


def _under_autograd(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The model's own call. It has run without gradients, so an error now is autograd's."""
    try:
        return func(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        name = functions.name_of(func)
        raise NoClosedForm(f"{name} does not run under autograd ({error})") from error


def _new_tensors(result: Any, given: list[Tensor]) -> list[Tensor]:
    """The tensors in `result` that are no view of one of `given`."""
    storages = set(map(storage_of, given))
    return [tensor for tensor in tensors_in(result) if storage_of(tensor) not in storages]
