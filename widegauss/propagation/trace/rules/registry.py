"""The tables of rules."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
Rule = TypeVar("Rule", bound=Function)

RULES: dict[Function, Function] = {}
DECOMPOSITIONS: dict[Function, Function] = {}


def register(*functions: Function) -> Callable[[Rule], Rule]:
    """A decorator that makes a function the rule for some of torch's `functions`.

    When one of them meets a noisy tensor, `propagate` calls `rule(function, *args, **kwargs)`, with
    an `Operand` in place of each floating-point tensor. The rule returns a `Noisy`, or
    `NotImplemented` to have the call linearised. It replaces any earlier rule, and also serves the
    in-place form. `torch.f`, `torch.Tensor.f` and `torch.nn.functional.f` are three functions.
    """
    for function in functions:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"register was given {function!r}, but takes functions, such as torch.tanh or a "
                "custom op of torch.ops"
            )

    def decorator(rule: Rule) -> Rule:
        for function in functions:
            RULES[function] = rule
            DECOMPOSITIONS.pop(function, None)
        return rule

    return decorator


def decompose(*functions: Function) -> Callable[[Rule], Rule]:
    """As `register`, for a function that rewrites `functions` in simpler ones, on plain tensors."""

    def decorator(decomposition: Rule) -> Rule:
        DECOMPOSITIONS.update(dict.fromkeys(functions, decomposition))
        return decomposition

    return decorator
