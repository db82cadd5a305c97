"""The mean and covariance of any torch model's output, under noise on its weights or its input.

Going up (`forward`), the model's own code runs on means, and one of the `rules` gives each result
a variance. Going down (`backward`), one backward pass adds J diag(r) J^T to Q for each source of
noise that the rules recorded. Pairs of real `draws` then `check` that closed form, and correct or
replace it. docs/propagate.md has the formulas.
"""

from widegauss.propagation.operands import Noisy, Operand
from widegauss.propagation.propagate import propagate
from widegauss.propagation.report import Report
from widegauss.propagation.rules import register

__all__ = ["Noisy", "Operand", "Report", "propagate", "register"]
