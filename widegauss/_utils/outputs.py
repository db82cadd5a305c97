"""What a user's module returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_OUTPUT_KEYS = ("logits", "pooler_output")


def main_output(output: Any) -> Any:
    """The logits (or a backbone's pooled features) in a tuple, a dictionary or an output object."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, tuple | list):
        return output[0]
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    for key in _OUTPUT_KEYS:
        if fields.get(key) is not None:
            return fields[key]
    return next(iter(output.values())) if isinstance(output, Mapping) else output
