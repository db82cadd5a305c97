"""Torch's switches belong to the process, and some cannot be put back, so each case has its own."""

from functools import partial

import pytest
import torch
from processes import python
from tasks import trained

import widegauss as wg
from widegauss._utils.precision import full_precision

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


def test_the_last_to_leave_puts_the_switches_back():
    first, second = full_precision(), full_precision()  # as in two threads
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert not torch.backends.cudnn.enabled
    second.__exit__(None, None, None)
    assert torch.backends.cudnn.enabled


@pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
@pytest.mark.parametrize("call", ["single", "predict", "votes"])
def test_predictions_are_computed_as_the_certificate_was(call, device, monkeypatch, request):
    net, x, y = trained(device=device)
    model = wg.certify_single(net, x, y, candidates=2).net if call == "single" else net
    seen, scaled, matmul = set(), model.scaled, torch.backends.cuda.matmul

    def spy(rows):
        seen.add((matmul.fp32_precision, torch.is_autocast_enabled(device.type)))
        return scaled(rows)

    monkeypatch.setattr(model, "scaled", spy)
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.autocast(device.type):
        model.votes(x) if call == "votes" else model.predict(x)
    assert seen == {("ieee", False)}
