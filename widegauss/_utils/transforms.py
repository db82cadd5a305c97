"""Whether the code runs under one of torch's transforms."""

import torch
from torch import Tensor

# Torch has no public name for this. If it goes, the route that is right everywhere is taken.
inside_torch_func = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def values_can_be_read(like: Tensor) -> bool:
    """Whether a check may branch on the numbers in a tensor such as this."""
    if torch.compiler.is_compiling() or inside_torch_func():
        return False
    return type(like) in (Tensor, torch.nn.Parameter) and not like.is_meta
