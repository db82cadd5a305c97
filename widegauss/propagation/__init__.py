"""The mean and covariance of any torch model's output, under noise on its weights or its input.

Going up (`forward`), the model's own code runs on means, and one of the `rules` gives each result
a variance. Going down (`backward`), each source of `noise` turns the gradient that reaches it into
`terms` J diag(r) J^T, which `gram`, `joint` or `tangents` sums. Pairs of real `draws` then `check`
that closed form, and correct or replace it. `entries` finds each entry of Q in this way, and
`estimate` a Q of many outputs. docs/propagate.md has the formulas.
"""

from widegauss.propagation.propagate import propagate
from widegauss.propagation.report import Report
from widegauss.propagation.trace.operands import Noisy, Operand
from widegauss.propagation.trace.rules import register

__all__ = ["Noisy", "Operand", "Report", "propagate", "register"]
