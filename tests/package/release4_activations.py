"""The user's side of the fixtures whose activations had no kernel. Never change it.

The release at commit 81cfba6 ran `make`.
"""

import functools

import torch
from released_programs import FIXTURES
from torch import nn

import widegauss as wg

RELEASE = FIXTURES / "release4_activations"


def sample():
    x = torch.arange(240.0).square().sin().reshape(60, 4)
    return x, (x[:, 0] > x[:, 1]).long()


def wide(activation):
    return wg.WideNet(4, 8, 2, activation=activation, prior_std=0.3)


def converted(activation, **options):
    model = nn.Sequential(nn.Linear(4, 8), activation, nn.Linear(8, 2))
    for tensor in model.parameters():
        tensor.data = torch.arange(float(tensor.numel())).cos().reshape(tensor.shape)
    return wg.stochastic(model, seen=None, **options)


UNTRAINED = {
    "elu": lambda: wide(nn.ELU(0.5)),
    "selu": lambda: wide(nn.functional.selu),
    "celu": lambda: wide(functools.partial(nn.functional.celu, alpha=2.0)),
    "gelu": lambda: wide(nn.GELU("tanh")),
    "hardtanh": lambda: wide(nn.Hardtanh(-0.3, 2.0)),
    "converted-gelu": lambda: converted(nn.GELU("tanh")),
    "converted-relu6": lambda: converted(nn.ReLU6(), wide_head=True),
}


def make():
    RELEASE.mkdir()
    x, y = sample()
    stored = {}
    for name, untrained in UNTRAINED.items():
        torch.manual_seed(0)
        wg.fit(net := untrained(), x, y, epochs=3, progress=False)
        wg.save(net, RELEASE / f"{name}.safetensors")
        wg.certify(net, x, y, passes=40).save(RELEASE / f"{name}.json")
        stored[name] = {"state": net.state_dict(), "pickle": net, "M": net(x, seed=0)[0].detach()}
        if name == "elu":
            wg.save(wg.certify_single(net, x, y, candidates=4).net, RELEASE / "single.safetensors")
    torch.save(stored, RELEASE / "networks.pickle")
