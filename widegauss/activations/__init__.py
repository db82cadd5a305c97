"""All that Python knows of an activation. A new one is an entry in `table.py`."""

from widegauss.activations.activation import (
    Activation,
    ActivationLike,
    LeakyReLU,
    from_call,
    from_torch,
    resolve,
)
from widegauss.activations.table import ACTIVATIONS

__all__ = [
    "ACTIVATIONS",
    "Activation",
    "ActivationLike",
    "LeakyReLU",
    "from_call",
    "from_torch",
    "resolve",
]
