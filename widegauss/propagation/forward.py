"""Going up: a torch function mode that applies a rule to each operation on a noisy tensor."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from widegauss.propagation.graph import Graph
from widegauss.propagation.operands import Noisy, Operand, Parameter, Weight, means
from widegauss.propagation.records import Record, Records, storage_of
from widegauss.propagation.rules import DECOMPOSITIONS, RULES, dropout, functions
from widegauss.propagation.rules.registry import Function
from widegauss.propagation.trees import leaves, mapped


class Forward(TorchFunctionMode):
    """Inside it, each tensor holds its mean, and has its variance in `records`.

    With `dropout=False`, active dropout is refused. With None, it is skipped. `weights` are the
    model's tensors, noisy or not.
    """

    def __init__(
        self,
        graph: Graph,
        parameters: Iterable[Parameter],
        dropout: bool | None,
        weights: Iterable[Tensor] = (),
    ) -> None:
        super().__init__()
        self.graph, self.records, self.dropout = graph, Records(graph), dropout
        self.save = partial(_saved, set(map(storage_of, weights)))
        self.parameters: list[Parameter] = []
        self.met_dropout = False
        for parameter in parameters:
            self._add(parameter)

    def _add(self, parameter: Parameter) -> Tensor:
        self.parameters.append(parameter)
        self.records.put(parameter.stand_in, Record(parameter=parameter))
        return parameter.stand_in

    def tensor_of(self, result: Noisy | Operand) -> Tensor:
        """The tensor that stands for a rule's result in the model."""
        if isinstance(result, Operand):  # a rearranged one; a view has its record already
            if self.records.get(result.tensor) is None:
                if isinstance(result, Weight):
                    self.records.put_weight(result)
                elif result.is_noisy:
                    self.records.put_variance(result.tensor, result.variance)
            return result.tensor
        mean = result.mean
        if self.records.get(mean) is not None:  # a view of an operand, which keeps its variance
            mean = mean.clone()
        if result.new_variance is not None or result.uses:
            mean = self.graph.tap(mean, result.new_variance, result.uses)
        self.records.put_variance(mean, result.variance)
        return mean

    def finish(self, output: Tensor) -> Tensor:
        """M, from the tensor that the model returned."""
        if self._left_autograd(output):
            self._refuse(output)
        return self.records.operand(output).mean

    def _left_autograd(self, tensor: Tensor) -> bool:
        return tensor.grad_fn is None and self.records.get(tensor) is not None

    def _refuse(self, tensor: Tensor, name: str | None = None) -> NoReturn:
        record = self.records.get(tensor)
        assert record is not None
        what = "a noisy value" if record.parameter is None else record.parameter.name
        raise ValueError(
            f"{what} leaves autograd through {name or record.left_by}, so its noise would be lost: "
            "use differentiable operations there, or put no noise before that point"
        )

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Set for each operation, so that the hooks of torch.utils.checkpoint never take over.
        with torch.autograd.graph.saved_tensors_hooks(self.save, lambda tensor: tensor):
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in DECOMPOSITIONS:
            with self:
                return DECOMPOSITIONS[func](func, *args, **kwargs)
        if func in dropout.FUNCTIONS:
            return self._dropout(func, *args, **kwargs)
        name = functions.name_of(func)
        tensors = leaves(functions.values_read(name, args, kwargs))
        reached = [tensor for tensor in tensors if self.records.get(tensor) is not None]
        if not reached:
            return func(*args, **kwargs)
        if name in functions.TO_PYTHON:
            self._refuse(reached[0], name)
        in_place = functions.is_in_place(name, kwargs)
        if in_place:
            self._refuse_writing_to_a_parameter(name, args[0])
        noisy = [tensor for tensor in reached if tensor.grad_fn is not None]
        # A mask or an index that noisy values chose is held as it is, as in any linearisation.
        lost = [t for t in reached if t.grad_fn is None and (t.is_floating_point() or not noisy)]
        if lost or not torch.is_grad_enabled():
            return self._outside_autograd(func, args, kwargs, reached, lost)
        if in_place:
            return self._in_place(func, name, args, kwargs)
        return self._apply(func, name, args, kwargs)

    def _operands(self, tree: Any) -> Any:
        return mapped(lambda t: self.records.operand(t) if t.is_floating_point() else t, tree)

    def _by_rule(self, func: Function | None, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result, or None if no rule takes these arguments."""
        if func is None or func not in RULES:
            return None
        if leaves(args, complex) or any(tensor.is_complex() for tensor in leaves((args, kwargs))):
            return None
        result = RULES[func](func, *self._operands(args), **self._operands(kwargs))
        if result is NotImplemented:
            return None
        if not isinstance(result, Noisy | Operand):
            raise TypeError(
                f"the rule for {functions.name_of(func)} returned a {type(result).__name__}, but "
                "must return a Noisy, or NotImplemented"
            )
        return self.tensor_of(result)

    def _apply(self, func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if (by_rule := self._by_rule(func, args, kwargs)) is not None:
            return by_rule
        result = func(*args, **kwargs)
        given = leaves((args, kwargs))
        records = [record for record in map(self.records.get, given) if record is not None]
        if any(record.parameter for record in records) and _new_tensors(result, given):
            args, kwargs = means(self._operands((args, kwargs)))  # this taps the weights
            result = func(*args, **kwargs)
        if name in functions.STEPS:
            result = result.detach()
        self._mark(result, given, name)
        return result

    def _mark(self, result: Any, given: list[Tensor], left_by: str) -> None:
        """Records that noise has reached `result`, with no variance to go by."""
        for tensor in _new_tensors(result, given):
            self.records.put(tensor, Record())
        for tensor in leaves(result):
            if self._left_autograd(tensor) and (record := self.records.get(tensor)):
                record.left_by = left_by

    def _outside_autograd(
        self, func: Function, args: Any, kwargs: Any, reached: list[Tensor], lost: list[Tensor]
    ) -> Any:
        """An error only once the result matters: it may be for a log, or this may be the forward
        of an autograd.Function, which puts it back in the graph."""
        result = func(*args, **kwargs)
        results = [args[0]] if func is Tensor.__setitem__ else leaves(result)
        if torch.is_grad_enabled() and any(tensor.grad_fn is not None for tensor in results):
            self._refuse(lost[0])
        if not results:
            return result
        records = [self.records.get(tensor) or Record() for tensor in (*lost, *reached)]
        for record in records:
            if record.parameter is not None:
                self.graph.expect_unseen_use(record.parameter)
        left_by = records[0].left_by if lost else Record.left_by
        for tensor in results:
            self.records.put(tensor, replace(self.records.get(tensor) or Record(), left_by=left_by))
        return result

    def _refuse_writing_to_a_parameter(self, name: str, target: Tensor) -> None:
        record = self.records.get(target)
        if record is not None and record.parameter is not None and record.selection is None:
            raise ValueError(
                f"the model writes to its noisy parameter {record.parameter.name}, with {name}: "
                "leave it out of weight_std"
            )

    def _in_place(self, func: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Computes the result beside the target, and copies it there."""
        target, record = args[0], self.records.get(args[0])
        if not target.is_floating_point():
            result = func(*args, **kwargs)
            self.records.put(target, record or Record(left_by=name))
            return result
        if name in functions.STEPS and record is not None:
            self._refuse(target, name)
        options = {key: value for key, value in kwargs.items() if key != "inplace"}
        result = self._by_rule(functions.out_of_place(func, name), args, options)
        if result is None:
            (first, *rest), kwargs = means(self._operands((args, kwargs)))
            result = first.clone()
            func(result, *rest, **kwargs)
        operand = self.records.operand(result)
        mean, variance = operand.mean, operand.variance
        try:
            target.detach_()  # or the way down would carry zeros through its old history
        except RuntimeError:  # a view keeps its history, which may be an unseen use of a parameter
            if record is not None and record.parameter is not None:
                self.graph.expect_unseen_use(record.parameter)
        self.records.put_variance(target.copy_(mean), variance)
        return None if func is Tensor.__setitem__ else target

    def _dropout(self, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """A product with a mask, which is a noisy parameter of mean 1."""
        rate, shape, in_place = dropout.mask_of(func, input, *args, **kwargs)
        self.met_dropout |= rate > 0
        if rate == 0 or self.dropout is None:
            return input
        if not self.dropout:
            raise ValueError(
                "the model applies dropout, since it is in training mode: call model.eval(), or "
                "pass dropout=True to count it as noise"
            )
        mask = input.new_zeros(shape)
        if rate < 1:
            variance = input.new_full((), rate / (1 - rate))
            mask = self._add(Parameter("a dropout mask", mask + 1, variance))
        with self:
            return input.mul_(mask) if in_place else input * mask


def _saved(weights: set[object], tensor: Tensor) -> Tensor:
    """What autograd keeps. It is a copy, since a model that is only run may overwrite it."""
    return tensor.detach() if storage_of(tensor) in weights else tensor.detach().clone()


def _new_tensors(result: Any, given: list[Tensor]) -> list[Tensor]:
    """The tensors in `result` that are no view of one of `given`."""
    storages = set(map(storage_of, given))
    return [tensor for tensor in leaves(result) if storage_of(tensor) not in storages]
