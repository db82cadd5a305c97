"""Torch's switches belong to the process, and some cannot be put back, so each case has its own."""

from processes import python

PROGRAM = """
import os, torch
from widegauss._utils.precision import full_precision
b = torch.backends
leaves = [b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn, b.cudnn.conv, b.cudnn.rnn]

def state():  # under each parent, so that a switch that no longer inherits shows
    found, own = [], b.fp32_precision
    for parent in ("ieee", "tf32", own):
        b.fp32_precision = parent
        found += [switch.fp32_precision for switch in leaves]
    return found, b.cudnn.enabled

def case(setting):
    exec(setting)
    before = state()
    with full_precision():
        assert {switch.fp32_precision for switch in leaves[:4]} == {"ieee"}, setting
        assert not b.cudnn.enabled and torch.get_float32_matmul_precision() == "highest"
    assert state() == before, setting
    with full_precision(), b.cudnn.flags(enabled=False):
        pass

for setting in (
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'ieee'",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cuda.matmul.fp32_precision = 'tf32'; b.mkldnn.conv.fp32_precision = 'bf16'",
):
    if os.fork() == 0:
        case(setting)
        os._exit(0)
    print(os.wait()[1])
"""


def test_the_switches_are_off_inside_and_as_they_were_after():
    assert python("-c", PROGRAM).split() == ["0"] * 6
