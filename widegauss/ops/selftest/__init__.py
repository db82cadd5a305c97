"""Runs each op on a device, and compares it with the float64 reference on the CPU.

`widegauss doctor` prints the errors, and the loader refuses a CUDA library that has `faults`.
"""

import torch

from widegauss._utils.precision import full_precision
from widegauss.ops.selftest.cases import CHECKS
from widegauss.ops.selftest.measure import Inputs, relative_error

__all__ = ["TOLERANCE", "TOLERANCES", "Inputs", "compare", "faults", "relative_error"]

TOLERANCES = {torch.float32: 5e-5, torch.float64: 1e-11}
TOLERANCE = TOLERANCES[torch.float32]


@torch.inference_mode(False)
@torch.enable_grad()
def compare(device: torch.device | str, dtype: torch.dtype = torch.float32) -> dict[str, float]:
    """The largest `relative_error` of each op, over its results and its gradients.

    A sound installation stays under `TOLERANCES[dtype]`. A NaN counts as an infinite error.
    """
    errors = {}
    # Backward stays on this thread, the only one that a library on trial serves.
    with full_precision(), torch.autograd.set_multithreading_enabled(False):
        for name, check in CHECKS.items():
            calls = check.cases(Inputs(dtype))
            errors[name] = max(
                c.error(check.op, check.reference, torch.device(device)) for c in calls
            )
    return errors


def faults(device: torch.device) -> list[str]:
    """A phrase for each op that is outside a tolerance."""
    return [
        f"{name} is off by {error:.1e} in {str(dtype).removeprefix('torch.')}"
        for dtype, tolerance in TOLERANCES.items()
        for name, error in compare(device, dtype).items()
        if error > tolerance
    ]
