"""What is watching a call: a tracer, a mode, a subclass, or nothing.

Torch has no public names for these facts. If one goes, the route that is right everywhere is taken.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}

# For each op, the autograd.Function that torch.func can use.
TRANSFORMABLE: dict[str, Any] = {}


def unobserved(tensors: tuple[Any, ...]) -> bool:
    """Whether an op may skip the dispatcher, which costs more than a small kernel does."""
    if _dispatch_modes() or torch.jit.is_tracing():
        return False
    return _ORDINARY.issuperset(map(type, tensors)) and not tensors[0].is_meta


def refuse_forward_mode(name: str, tensors: Iterable[Tensor | None]) -> None:
    """An op would drop a tangent in silence."""
    if getattr(forward_ad, "_current_level", 0) < 0:
        return
    for tensor in tensors:
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"widegauss.{name} has no forward mode (jvp)")
