"""The mean and covariance of any torch model's output, under noise on its weights or its input.

docs/architecture.md follows one call through these folders, and docs/propagate.md has the formulas.
"""

from widegauss.propagation.answer import Report
from widegauss.propagation.propagate import propagate
from widegauss.propagation.trace.operands import Noisy, Operand
from widegauss.propagation.trace.rules.registry import register

__all__ = ["Noisy", "Operand", "Report", "propagate", "register"]
