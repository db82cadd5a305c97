"""Hashes of tensors that do not depend on their device or their strides."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


def raw_bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().cpu().reshape(-1)
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


def hash_tensors(tensors: Mapping[str, Tensor], preamble: object = None) -> str:
    """SHA-256 of `preamble` as JSON, and of each tensor's name, dtype, shape and bytes."""
    digest = hashlib.sha256(json.dumps(preamble, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(raw_bytes(tensor).data)
    return digest.hexdigest()


def seal(tensors: Mapping[str, Tensor]) -> Tensor:
    """32 bytes that change if the values do, but not under `.double()` or `.float()`."""
    if any(tensor.is_meta for tensor in tensors.values()):
        return torch.empty(32, dtype=torch.uint8, device="meta")
    values = {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}
    return torch.tensor(list(bytes.fromhex(hash_tensors(values))), dtype=torch.uint8, device="cpu")
