"""An op under torch.func inside torch.compile, where Dynamo cannot trace its autograd.Function.

It is imported only while compiling, since the decorator loads Dynamo, which takes seconds.
"""

from typing import Any

import torch

from widegauss._utils.transforms import FUNCTIONS


@torch.compiler.allow_in_graph
def apply_in_graph(name: str, *args: Any) -> Any:
    return FUNCTIONS[name].apply(*args)
