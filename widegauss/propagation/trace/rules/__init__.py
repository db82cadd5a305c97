"""One rule for each kind of operation. An operation with no rule is linearised."""

# Importing a module registers its rules.
from widegauss.propagation.trace.rules import (  # noqa: F401
    activations,
    arithmetic,
    layers,
    normalization,
    pooling,
    shapes,
)
from widegauss.propagation.trace.rules.registry import DECOMPOSITIONS, RULES, register

__all__ = ["DECOMPOSITIONS", "RULES", "register"]
