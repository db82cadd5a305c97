"""The user's side of tests/fixtures/release2: the code that made those files. Never change it."""

import numpy as np
import pandas as pd
import torch
from released_programs import FIXTURES, sample
from torch import nn

import widegauss as wg

RELEASE = FIXTURES / "release2"


def orders(rows=120, seed=0):
    """A table with dates, and with a category that is once spelled in another way."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "price": random.uniform(0, 3000, rows).round(2),
            "colour": random.choice(["red", "blue"], rows),
            "day": random.choice(["2020-01-15", "2020-02-15", "2020-03-15"], rows),
        }
    )
    late = (frame["price"] > 1000) & (frame["colour"] == "red")
    frame.loc[7, "colour"] = "Red"
    return frame, pd.Series(np.where(late, "late", "paid"), name="state")


def plain_module():
    layer = nn.Linear(6, 3, bias=False)
    layer.weight.data = torch.eye(3, 6)
    return layer


class EveryOp(nn.Module):
    """Calls each op that can stand in an exported program."""

    def forward(self, x, wide, mean, std, many):
        y = (x[:, 0] > 0).long()
        layer = mean[:3], std[:3]
        M, Q = wg.network_moments(x, mean, std, *layer)
        tiled = wg.network_moments(wide, wide[:1].expand(4, -1) / 8, 0.1, *layer)
        return (
            *tiled,
            *wg.activation_moments(x, 0.5, activation="sin"),
            *wg.output_moments(x, x.square(), *layer),
            *wg.linear_moments(x, 0.5, many, 0.1),
            *wg.deep_moments(x, [(mean, std), (mean, std), (mean, std), layer]),
            wg.error_probability(M, Q, y, seed=1),
            wg.log_correct_probability(M, Q.diagonal(0, 1, 2), y),
            wg.kl_inverse(x.sigmoid(), wg.gaussian_kl(mean, std, 0.0, 1.0) / 100),
        )


def op_inputs():
    random = np.random.default_rng(0)
    shapes = [(5, 4), (5, 70), (4, 4), (4, 4), (256, 4)]
    x, wide, mean, std, many = (torch.from_numpy(random.normal(size=shape)) for shape in shapes)
    return [t.requires_grad_() for t in (x, wide, mean, std.abs() / 4, many)]


def sums_and_gradients(program):
    inputs = op_inputs()
    sums = torch.stack([result.sum() for result in program(*inputs)])
    return sums.tolist() + [g.sum().item() for g in torch.autograd.grad(sums.sum(), inputs)]


def certificates():
    """One of each kind, from given seeds."""
    x, y = sample()
    net = wg.WideNet(6, 32, 3, prior_std=0.2).double()
    rest = wg.learn_prior(net, x, y, epochs=3, lr=0.05, progress=False)
    wg.fit(net, rest, epochs=1, progress=False)
    return {
        "monte_carlo": wg.certify(net, x, y, mc_error=0.02, seed=3),
        "berry_esseen": wg.certify(net, x, y, method="berry_esseen"),
        "draw": wg.certify_single(net, x, y, method="draw", candidates=8, seed=3).certificate,
        "prior": wg.certify_single(net, x, y, by_class=True).certificate,
        "module": wg.certify_held_out(plain_module(), x, y, prior_choices=2),
    }
