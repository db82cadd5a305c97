"""Torch's fused attention as the operations that it stands for, whose dropout can be seen."""

import inspect
import math
import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from widegauss.propagation.model.functions import Function, total


def is_causal_bias(mask: object) -> bool:
    """Torch's `CausalBias` is a tensor with no elements, which stands for a mask."""
    module = sys.modules.get("torch.nn.attention.bias")  # importing it takes seconds
    return module is not None and isinstance(mask, module.CausalBias)


def _causal(query: Tensor, key: Tensor, diagonal: int = 0) -> Tensor:
    barred = query.new_ones(query.size(-2), key.size(-2), dtype=torch.bool).triu(diagonal + 1)
    return _additive(barred, query)


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """A mask to add to the scores. A boolean one is True where attention is barred."""
    if mask.dtype != torch.bool:
        return mask
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT
    if mask is None:
        return scores.softmax(-1)
    blind = mask.isneginf().all(-1, keepdim=True)  # such a query gets zeros, as in torch
    if blind.is_cpu and not blind.any():  # on a GPU, the product costs less than the read
        return (scores + mask).softmax(-1)
    return (scores + mask.masked_fill(blind, 0.0)).softmax(-1) * ~blind


def attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    if is_causal_bias(attn_mask):
        from_the_end = attn_mask.variant.name == "LOWER_RIGHT"
        attn_mask = _causal(query, key, key.size(-2) - query.size(-2) if from_the_end else 0)
    elif attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = _additive(~attn_mask, query)
    if is_causal:
        attn_mask = total(attn_mask, _causal(query, key))
    scale = query.size(-1) ** -0.5 if scale is None else scale
    return functional.dropout(_attention_weights(query, key, attn_mask, scale), dropout_p) @ value


def multi_head_attention(
    func: Function, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """The inputs are [tokens, batch, features], or have no batch."""
    call = inspect.signature(func).bind(query, key, value, *args, **kwargs)
    call.apply_defaults()
    given = SimpleNamespace(**call.arguments)
    batched, heads = query.dim() == 3, given.num_heads
    inputs = [t.transpose(0, 1) if batched else t[None] for t in (query, key, value)]
    rows, bias = len(inputs[0]), given.in_proj_bias
    if query is key is value and not given.use_separate_proj_weight:
        q, k, v = functional.linear(inputs[0], given.in_proj_weight, bias).chunk(3, -1)
    else:
        separate = given.q_proj_weight, given.k_proj_weight, given.v_proj_weight
        matrices = separate if given.use_separate_proj_weight else given.in_proj_weight.chunk(3)
        q, k, v = map(
            functional.linear, inputs, matrices, 3 * [None] if bias is None else bias.chunk(3)
        )
    if given.bias_k is not None:
        k = torch.cat([k, given.bias_k.expand(rows, 1, -1)], 1)
        v = torch.cat([v, given.bias_v.expand(rows, 1, -1)], 1)
    q, k, v = (t.unflatten(2, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    k = k if given.static_k is None else given.static_k.unflatten(0, (rows, heads))
    v = v if given.static_v is None else given.static_v.unflatten(0, (rows, heads))
    if given.add_zero_attn:
        k, v = (functional.pad(t, (0, 0, 0, 1)) for t in (k, v))

    masks = []
    if given.is_causal and given.key_padding_mask is None and not given.need_weights:
        masks.append(_causal(q, k))  # torch then trusts the hint, and ignores `attn_mask`
    elif (mask := given.attn_mask) is not None:
        masks.append(mask if mask.dim() == 2 else mask.unflatten(0, (rows, heads)))
    if given.key_padding_mask is not None:
        masks.append(given.key_padding_mask.reshape(rows, 1, 1, -1))
    masks = [functional.pad(_additive(m, q), (0, k.size(2) - m.size(-1))) for m in masks]
    weights = _attention_weights(q, k, total(*masks), q.size(-1) ** -0.5)
    weights = functional.dropout(weights, given.dropout_p, given.training)
    output = (weights @ v).transpose(1, 2).flatten(2)
    output = functional.linear(output, given.out_proj_weight, given.out_proj_bias)
    output = output.transpose(0, 1).contiguous() if batched else output[0]  # a model may view it
    if not given.need_weights:
        return output, None
    weights = weights.mean(1) if given.average_attn_weights else weights
    return output, weights if batched else weights[0]


ATTENTION: dict[Function, Function] = {
    functional.scaled_dot_product_attention: attention,
    functional.multi_head_attention_forward: multi_head_attention,
}
