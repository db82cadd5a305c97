import math

import numpy as np
import pytest
import torch

import widegauss as wg
from widegauss.nn import TableEncoder
from widegauss.nn.scalers import Standardize
from widegauss.tables.committee import train_committee

NAN = math.nan
SCHEMA = {"columns": [{"name": "b", "categories": ["p", "q"]}, {"name": "a", "categories": None}]}
ROWS = torch.tensor([[0, 1], [0, 3], [1, NAN], [1, 3], [0, 1]], dtype=torch.float64).repeat(5, 1)
NUMBERS = {"columns": [{"name": "a", "categories": None}]}


def test_features_by_hand():
    encoder = TableEncoder.fit(SCHEMA, ROWS)
    # The median is 3, and the deviation of 1 is rounded to 25/24.
    level = 1.92 / math.sqrt(1 + 1.92**2 / 9)  # of 1, which lies so many deviations below it
    expected = [  # level, ramp, p, q, and the flag of an empty cell, less centres in 64ths
        [52 / 64 - level, -32 / 64, 1.5 - 58 / 64, -38 / 64, -13 / 64],
        [0, 0, -58 / 64, -38 / 64, 1 - 13 / 64],
        [52 / 64 + 3, 32 / 64, 0, 0, -13 / 64],
    ]
    new = torch.tensor([[0, 1], [-1, NAN], [NAN, 1e300]], dtype=torch.float64)
    torch.testing.assert_close(encoder(new), new.new_tensor(expected))


@pytest.mark.parametrize(("unit", "gap"), [(2.0**-660, 0), (2.0**660, 0), (1e-200, 0.1), (7, 0.1)])
def test_a_columns_unit_has_no_effect_but_on_rounding(unit, gap):
    scaled = ROWS * ROWS.new_tensor([1, unit])
    found, expected = (TableEncoder.fit(SCHEMA, x)(x) for x in (scaled, ROWS))
    assert found.shape[1] == 5 and (found - expected).abs().max() <= gap


def stored(cells, groups=None):
    """Every number that an encoder of this column holds, the ends of its ramps too."""
    encoder = TableEncoder.fit(NUMBERS, torch.tensor(cells, dtype=torch.float64)[:, None], groups)
    ends = (encoder.shift + encoder.scale)[encoder.features_of_kind("ramp")]
    return torch.cat([encoder.shift, encoder.scale, ends, encoder.center]).numpy()


COLUMNS = {
    "card numbers": lambda random, rows: random.integers(10**15, 9 * 10**15, rows),
    "salaries": lambda random, rows: random.lognormal(10, 1, rows).round(-2),
    "days": lambda random, rows: random.integers(8192, 8192 + rows, rows),
}


@pytest.mark.parametrize("rows", [6, 30, 300, 3000])
@pytest.mark.parametrize("name", COLUMNS)
def test_no_rare_cell_is_stored(name, rows):
    cells = COLUMNS[name](np.random.default_rng(0), rows)
    values, counts = np.unique(cells, return_counts=True)
    numbers = stored(cells)
    assert len(numbers) > 2 and not np.isin(values[counts < 10], numbers).any()


def test_the_knots_are_near_the_quantiles():
    cells = np.random.default_rng(0).lognormal(0, 3, 3000)
    encoder = TableEncoder.fit(NUMBERS, torch.tensor(cells)[:, None])
    starts = encoder.shift[encoder.features_of_kind("ramp")].numpy()
    assert (cells < starts[:, None]).mean(1) == pytest.approx(np.arange(8) / 8, abs=0.03)


@pytest.mark.parametrize("others", [np.zeros(500), np.linspace(2e4, 9e4, 500)])
def test_nothing_depends_on_the_size_of_an_extreme_cell(others):
    np.testing.assert_array_equal(stored([*others, 1e6]), stored([*others, 7e6]))


def test_a_value_that_many_rows_share_is_exact_unless_they_are_of_few_groups():
    cells = [*np.linspace(0, 99, 200), *[51.5] * 100]
    assert 51.5 in stored(cells) and 51.5 in stored(cells, torch.arange(300))
    assert 51.5 not in stored(cells, torch.arange(300).clamp(max=205))


def test_a_standardizer_does_not_give_away_an_extreme_row():
    scalers = []
    for salary in (1_000_123.0, 1_001_456.0):
        x = torch.stack([torch.linspace(2e4, 9e4, 500), torch.zeros(500)], 1)
        scalers.append(Standardize.fitted([x.index_fill(0, torch.tensor(7), salary)]).state_dict())
    torch.testing.assert_close(*scalers, rtol=0, atol=0)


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
