"""Softmax, and torch's fused attention as the operations that it stands for."""

import math
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.operands import Noisy, Operand
from widegauss.propagation.rules.functions import name_of, named
from widegauss.propagation.rules.registry import Function, decompose, register


@register(*named("softmax log_softmax"))
def softmax(func: Function, input: Operand, dim: int | None = None, *args: Any, **kw: Any) -> Any:
    """First order."""
    if dim is None:
        return NotImplemented
    mean, is_log = func(input.mean, dim, *args, **kw), "log" in name_of(func)
    p = input.graph.hold(mean).exp() if is_log else input.graph.hold(mean)
    p_squared = p.square()
    shared = (p_squared * input.variance).sum(dim, keepdim=True)
    of_log = torch.addcmul(shared, 1 - 2 * p, input.variance).clamp(min=0)
    return Noisy(mean, of_log if is_log else p_squared * of_log)


@decompose(functional.scaled_dot_product_attention)
def attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return functional.dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = scores.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
    blind = attn_mask.isneginf().all(-1, keepdim=True)  # such a query gets zeros, as in torch
    if blind.any():
        attn_mask = attn_mask.masked_fill(blind, 0.0)
    return (functional.dropout((scores + attn_mask).softmax(-1), dropout_p) @ value) * ~blind


@decompose(functional.multi_head_attention_forward)
def step_into(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own Python code, past the opening line that hands the whole call to a mode."""
    names = {**func.__globals__, "has_torch_function": lambda _: False}
    body = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    return body(*args, **kwargs)
