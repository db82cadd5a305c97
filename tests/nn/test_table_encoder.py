import math

import pytest
import torch

import widegauss as wg
from widegauss.nn import TableEncoder
from widegauss.tables.committee import train_committee

NAN = math.nan
SCHEMA = {"columns": [{"name": "b", "categories": ["p", "q"]}, {"name": "a", "categories": None}]}
ROWS = torch.tensor([[0, 1], [0, 3], [1, NAN], [1, 3], [0, 1]], dtype=torch.float64)


def test_features_by_hand():
    encoder = TableEncoder.fit(SCHEMA, ROWS)
    level = 2 / math.sqrt(1 + 4 / 9)  # of 3, which is two deviations above the median, 1
    expected = [  # level, ramp, p, q, and the flag of an empty cell
        [level / 2, 0.5, 0.6, -0.6, -0.2],
        [0, 0, -0.9, -0.6, 0.8],
        [3 - level / 2, 0.5, 0, 0, -0.2],
    ]
    new = torch.tensor([[0, 3], [-1, NAN], [NAN, 1e300]], dtype=torch.float64)
    torch.testing.assert_close(encoder(new), new.new_tensor(expected))


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_columns_unit_has_no_effect(unit):
    scaled = ROWS * ROWS.new_tensor([1, unit])
    torch.testing.assert_close(
        TableEncoder.fit(SCHEMA, scaled)(scaled), TableEncoder.fit(SCHEMA, ROWS)(ROWS)
    )


@pytest.mark.parametrize(("width", "activation"), [(3, "sign"), (18, "relu"), ([9, 12], "gelu")])
def test_the_network_is_the_mean_of_its_committee(width, activation):
    net = wg.WideNet(4, width, 2, bias=True, activation=activation)
    x, used = torch.randn(200, 4, generator=torch.manual_seed(0)), torch.tensor([0, 2, 3])
    y, options = (x[:, 2] > 0).long(), {"epochs": 2, "lr": 0.02, "batch_size": 32, "seed": 0}
    members = train_committee(
        net, x[:, used], y, torch.ones(200), **options, report=lambda *_: None
    ).members
    members.install(net, used)

    hidden = x
    for layer in net.head.layers:
        logits = hidden @ layer.weight.moments()[0].T + layer.bias.moments()[0]
        hidden = net.head.activation(logits)
    each = members.logits(x[:, used].expand(len(members.gates), -1, -1), net.head.activation)
    torch.testing.assert_close(logits, each.mean(0))
    assert (logits.argmax(1) == y).float().mean() > 0.9
