"""One rule for each kind of operation. An operation with no rule is linearised."""

# Importing a module registers its rules.
from . import activations, arithmetic, layers, normalization, pooling, shapes  # noqa: F401
