"""Random noise of each correlated form, and a model that uses weights in every way."""

import torch
from oracles import Model
from torch import nn

import widegauss as wg


def kronecker(parameter, scale):
    """With a left side that is not square."""
    out, features = len(parameter), parameter[0].numel()
    left, right = parameter.new_empty(out, out + 1).normal_(), None
    if parameter.dim() > 1:
        right = parameter.new_empty(features, features).normal_() / features**0.5
    std = parameter.new_empty(out + 1, features).uniform_(0.5, 1.5)
    return wg.Kronecker(left / out**0.5, right, scale * std)


def factor(parameter, scale):
    columns = parameter.new_empty(3, *parameter.shape).normal_()
    return wg.Factor(scale * columns, scale / 2 if parameter.dim() > 1 else 0.0)


def every_use(device):
    """Each kind of layer, a transposed weight, a tied one, and rows of an embedding."""

    def forward(m, x):
        h = m.up(m.grouped(m.conv(x).tanh())).mT
        h = m.tied(m.tied(m.norm(h + m.table((x[:, 0] > 0).long()))).tanh())
        return m.head((m.shared(h).tanh() @ m.matrix).mean(1))

    model = Model(
        forward,
        conv=nn.Conv1d(2, 4, 2),
        grouped=nn.Conv1d(4, 4, 1, groups=2),
        up=nn.ConvTranspose1d(4, 3, 2),
        table=nn.Embedding(9, 3),
        norm=nn.LayerNorm(3),
        tied=nn.Linear(3, 3),
        shared=nn.Linear(3, 4),
        matrix=torch.randn(4, 5),
        head=nn.Linear(5, 2),
    )
    return model.to(device, torch.float64), torch.randn(3, 2, 4, device=device).double()
