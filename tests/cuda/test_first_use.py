"""The self-test that a CUDA library must pass: what it reaches, and which faults it finds."""

import re
import subprocess
from contextlib import closing

import emulator
import pytest
import torch
from pretend_gpu import GPU, PretendGpu

from widegauss import native
from widegauss.ops import selftest


@pytest.mark.toolchain
def test_it_launches_every_compiled_kernel_and_passes(plain_program, tmp_path, monkeypatch):
    monkeypatch.setitem(emulator.OPTIONS, "SHIM_LAUNCHES", str(tmp_path / "launches"))
    with closing(emulator.Emulator(plain_program)) as library, PretendGpu(library):
        assert selftest.faults(GPU) == []
    launched = {int(address, 16) for address in (tmp_path / "launches").read_text().split()}
    symbols = subprocess.check_output(["nm", "--demangle", plain_program], text=True)
    kernels = re.findall(r"^(\w+) \w void [\w: ()]+::(\w+_kernel\b[^(]*)\(.*\)$", symbols, re.M)
    assert len(kernels) >= len(launched) > 20
    assert [name for address, name in kernels if int(address, 16) not in launched] == []


class Faulty:
    """The CPU's kernels. When `condition` holds, one entry of one op's first result is wrong."""

    def __init__(self, op, condition, size):
        self.op, self.condition, self.size = op, condition, size
        self.sound = native.kernels(torch.device("cpu"))

    def __getattr__(self, name):
        def call(*args):
            results = getattr(self.sound, name)(*map(widened, args))
            if name == self.op and self.condition(*args):
                first = results if isinstance(results, torch.Tensor) else results[0]
                first.view(-1)[-1] += self.size * first.abs().max()
            return results

        return call


def widened(arg):
    return arg.float() if isinstance(arg, torch.Tensor) and arg.element_size() == 2 else arg


FORWARD, BACKWARD = "output_moments", "output_moments_backward"
FAULTS = {
    "none": (FORWARD, lambda *_: False, 0),
    "9 to 16 rows": (FORWARD, lambda mean, *_: 8 < len(mean) <= 16, 1e-3),
    "over 32 rows": (FORWARD, lambda mean, *_: len(mean) > 32, 1e-3),
    "float64": (FORWARD, lambda mean, *_: mean.dtype == torch.float64, 1e-9),
    "bfloat16": (FORWARD, lambda mean, *_: mean.dtype == torch.bfloat16, 1e-3),
    "stride-0 var": (FORWARD, lambda mean, var, *_: var.stride(1) == 0, 1e-3),
    "scalar deviation": (BACKWARD, lambda *args: args[5].stride() == (0, 0), 1e-3),
    "diagonal": (BACKWARD, lambda grad_M, grad_Q, *_: grad_Q.dim() == 2, 1e-3),
    "two panels": (FORWARD, lambda mean, var, weight, *_: len(weight) > 128, 1e-3),
    "transposed": ("activation_moments", lambda mean, *_: mean.stride(0) == 1, 1e-3),
    "no slopes": ("error_probability", lambda *args: not args[-1], 1e-3),
    "many classes": ("error_probability", lambda M, *_: M.shape[1] > 18, 1e-3),
    "second slice": ("conditional_moments", lambda mean, *_: mean.shape[1] > 8192, 1e-3),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_finds_a_planted_fault(fault, monkeypatch):
    op, condition, size = FAULTS[fault]
    name, dtype = op.removesuffix("_backward"), torch.float64 if "64" in fault else torch.float32
    monkeypatch.setattr(selftest, "TOLERANCES", {dtype: selftest.TOLERANCES[dtype]})
    monkeypatch.setattr(selftest, "CHECKS", {name: selftest.CHECKS[name]})
    with PretendGpu(Faulty(op, condition, size)):
        faults = selftest.faults(GPU)
    assert [found.partition(" is off by ")[0] for found in faults] == ([name] if size else [])
