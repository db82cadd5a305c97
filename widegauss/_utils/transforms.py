"""Which of torch's transforms, tracers or modes the code runs under.

Torch has no public names for these facts. If one goes, the route that is right everywhere is taken.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

inside_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
# As `jacobian(vectorize=True)` and `is_grads_batched` make them, by a vmap older than torch.func's.
is_batch_of_gradients = getattr(torch._C._functorch, "is_legacy_batchedtensor", lambda _: False)
FUNCTIONS: dict[str, Any] = {}  # the autograd.Function of each op, by its name
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None), bool, int, float}


def needs_dispatcher(args: Sequence[Any]) -> bool:
    """Whether a transform, a mode, a tracer or a tensor subclass must see this call of an op."""
    if _dispatch_modes() or inside_torch_func() or _is_tracing():
        return True
    types = set(map(type, args))
    if list in types:
        types = {type(each) for arg in args for each in (arg if type(arg) is list else [arg])}
    return not types <= _PLAIN_TYPES or args[0].is_meta


def values_can_be_read(like: Tensor) -> bool:
    """Whether a check may branch on the numbers in a tensor such as this."""
    if torch.compiler.is_compiling() or inside_torch_func():
        return False
    return type(like) in (Tensor, torch.nn.Parameter) and not like.is_meta


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def refuse_forward_mode(name: str, args: Iterable[Any]) -> None:
    """Raises if a tensor has a tangent, which the op `name` would drop in silence."""
    if not in_forward_mode():
        return
    for arg in args:
        if isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None:
            raise NotImplementedError(f"widegauss.{name} has no forward mode (jvp)")
