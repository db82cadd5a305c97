"""A bound belongs to one function, under one naming of its classes."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tasks import blobs
from torch import nn

import widegauss as wg

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.RedrawWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures"
X, Y = blobs()
CHANGED = "not the function that was certified"


class Custom(nn.Module):
    def __init__(self, gain=1.0, limit=1e3):
        super().__init__()
        self.gain, self.limit, self.first, self.last = gain, limit, nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.first(self.gain * x.clamp(max=self.limit)).tanh() + x[:, :1] / 100)


def pattern(**constants):
    return wg.stochastic(Custom(**constants), seen=None)


def certified(net, x=X, y=Y):
    return wg.certify_single(net, x, y, candidates=1, seed=0).net


@pytest.mark.parametrize("constants", [{"gain": 1.05}, {"limit": 20.0}])
def test_loading_into_a_module_with_another_constant_is_refused(constants, tmp_path):
    torch.manual_seed(0)
    wg.save(single := certified(pattern()), tmp_path / "net")
    assert torch.equal(wg.load(tmp_path / "net", into=pattern())(X), single(X))
    with pytest.raises(ValueError, match=CHANGED):
        wg.load(tmp_path / "net", into=pattern(**constants))


@pytest.mark.parametrize("source", ["new", "format 2", "format 2, a table"])
def test_a_hook_keeps_it_from_being_saved_or_exported(source, tmp_path):
    if source == "new":
        single = certified(wg.WideNet(6, 8, 3))
    else:
        run = "table" if "table" in source else "draw"
        single = wg.load(FIXTURES / "format2" / run / "single.safetensors")
    with single.layers[0].register_forward_pre_hook(lambda _, inputs: inputs[0] + 0.1):
        for write in (wg.save, wg.export):
            with pytest.raises(ValueError, match=CHANGED):
                write(single, tmp_path / "net.pt2")
    assert not list(tmp_path.iterdir()) and single.certified() is single.certificate


@pytest.mark.parametrize("activation", ["relu", "sin", "sign"])
def test_other_rounding_is_the_same_function(activation):
    single = certified(wg.WideNet(6, 4096, 3, activation=activation))
    with torch.autocast("cpu"):
        assert single.probes.match(single) and single.probes.match(copy.deepcopy(single).double())


def test_the_probes_owe_nothing_to_the_rows():
    net = wg.WideNet(6, 8, 3)
    first, second = certified(net), certified(net, 7 * X[:99] + 1, Y[:99])
    assert torch.equal(first.probes.inputs, second.probes.inputs)


class Embeds(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 6)

    def forward(self, x):
        return x + self.table(x[:, 0].long())


def test_a_module_that_refuses_some_made_up_inputs_is_probed_on_the_rest():
    x = torch.cat([Y[:, None].float(), X[:, 1:]], 1)
    single = certified(wg.nn.DeepNet(Embeds(), wg.nn.GaussianHead(6, 8, 3), seen=None), x)
    assert single.certified()
    single.body.register_forward_hook(lambda _, inputs, output: 2 * output)
    with pytest.raises(ValueError, match=CHANGED):
        single.certified()


@pytest.mark.parametrize("kind", ["stochastic", "single", "plain"])
def test_changed_class_names_do_not_verify(kind):
    net, names = wg.WideNet(6, 8, 3), {"class_names": "abc"}
    if kind == "stochastic":
        cert = wg.certify(net, X, Y, passes=4, **names)
    elif kind == "single":
        net = wg.certify_single(net, X, Y, candidates=1, **names).net
        cert = net.certificate
        with pytest.raises(ValueError, match="the model's order"):
            wg.certify_held_out(net, *blobs(seed=1), fresh=True, class_names="bac")
    else:
        cert = wg.certify_held_out(net := nn.Linear(6, 3), X, Y, **names)
    assert wg.verify(cert, net, X, Y)
    for changed in ("bac", "abd", ""):
        with pytest.raises(wg.VerificationError, match="class names"):
            wg.verify(replace(cert, class_names=tuple(changed)), net, X, Y)
