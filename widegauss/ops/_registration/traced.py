"""An op under torch.func inside torch.compile, where Dynamo cannot trace its autograd.Function.

It is imported only while compiling, since the decorator loads Dynamo, which takes seconds.
"""

from typing import Any

import torch

from widegauss.ops._registration.context import TRANSFORMABLE


@torch.compiler.allow_in_graph
def transformed(name: str, *args: Any) -> Any:
    return TRANSFORMABLE[name].apply(*args)
