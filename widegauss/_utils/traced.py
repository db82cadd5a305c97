"""What Dynamo cannot trace: an op's autograd.Function under torch.func, and facts of a device.

It is imported only while compiling, since the decorators load Dynamo, which takes seconds.
"""

from typing import Any

import torch

from widegauss._utils import precision
from widegauss._utils.transforms import FUNCTIONS


@torch.compiler.allow_in_graph
def apply_in_graph(name: str, *args: Any) -> Any:
    return FUNCTIONS[name].apply(*args)


@torch.compiler.assume_constant_result
def has_bfloat16_in_graph(device: torch.device) -> bool:
    return precision.has_bfloat16(device)
