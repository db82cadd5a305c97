"""Calling and hashing any deterministic module, ours or a user's."""

from typing import Any

import torch
from torch import Tensor, nn

from widegauss._utils.hashing import hash_tensors
from widegauss.data.tensors import as_tensor
from widegauss.nn import description
from widegauss.nn.body import run_body
from widegauss.nn.single import SingleNet


def hash_of(model: nn.Module) -> str:
    if isinstance(model, SingleNet):
        return model.weights_hash()
    return hash_tensors(description.tensors(model), type(model).__qualname__)


def place(model: nn.Module, x: Any) -> Tensor:
    """`x` on the model's device, in its dtype. Token numbers stay integers."""
    if isinstance(model, SingleNet):
        return model.place(x)
    rows, tensors = as_tensor("x", x), (*model.parameters(), *model.buffers())
    like = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    if like is None:
        return rows
    return rows.to(
        like.device, rows.dtype if rows.dtype in (torch.int32, torch.int64) else like.dtype
    )


def outputs_of(model: nn.Module, x: Tensor) -> Tensor:
    """[rows, outputs]"""
    outputs = model(x) if isinstance(model, SingleNet) else run_body(model, x)
    if not outputs.is_floating_point() or outputs.dim() > 2 or outputs.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"the model gives {outputs.dtype} of shape {tuple(outputs.shape)} for {len(x)} "
            "examples, but must give logits [B, classes], and not [B, T, classes] or labels"
        )
    return outputs[:, None] if outputs.dim() == 1 else outputs


def as_logits(outputs: Tensor) -> Tensor:
    """One logit stands for two classes."""
    return nn.functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
