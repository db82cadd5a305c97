"""The user's side of tests/fixtures/release1: the code that made those files. Never change it."""

import inspect
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

import widegauss as wg

FIXTURES = Path(__file__).parents[1] / "fixtures"


def sample():
    arrays = np.load(FIXTURES / "format1" / "data.npz")
    x, y = (torch.tensor(arrays[name]) for name in "xy")
    return (x.flatten(1).float() - 100) / 20, y.long()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)
        self.wide, self.last = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.wide(self.norm(x + self.inner(x).tanh())).relu()).log_softmax(1)


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.gain = torch.full((6,), 0.5)  # neither a parameter nor a buffer

    def forward(self, x):
        if x.dim() != 2:
            raise ValueError
        return self.last(self.inner(x * self.gain).relu())


def ends_in_tanh():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


# Each module, and the options of `stochastic`.
MODULES = {
    "own-classes": (Residual, {"learn_std": True}),
    "named-head": (Untraceable, {"head": "last"}),
    "linear-head": (ends_in_tanh, {}),
}


def interrupted_fit(checkpoint, stop=math.inf):
    """Four epochs of four batches, stopped after `stop` batches."""
    calls = 0

    def count(batch):
        nonlocal calls
        if (calls := calls + 1) > stop:
            raise KeyboardInterrupt
        return batch

    (x, y), net = sample(), wg.WideNet(6, 8, 3, bias=True, learn_std=True)
    options = {"epochs": 4, "lr": 0.05, "batch_size": len(x) // 4, "objective": "lambda"}
    return wg.fit(net, x, y, **options, augment=count, checkpoint=checkpoint, progress=False), net


def arguments(value):
    """[name, kind, default] for each argument of a function or class; None for anything else."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default).split(" at 0x")[0]]
        for p in parameters
    ]
