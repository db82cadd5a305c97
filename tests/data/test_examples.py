"""Data as people have it."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from tasks import blobs
from torch.utils import data

import widegauss as wg
from widegauss._utils.tails import log_binomial_tail, log_hypergeometric_tail
from widegauss.audit.overlap import check_split_is_random
from widegauss.data.examples import as_examples

X, Y = blobs(40)
PAIRS = data.TensorDataset(X, Y)


def content(*source, strict=True):
    return as_examples(*source, strict=strict).spread(1000)


@pytest.mark.parametrize(
    "source",
    [
        (X, Y[:, None]),
        (X, pd.DataFrame({"y": Y.numpy()}, dtype="Int64")),
        (pd.DataFrame(X.numpy()).astype("Float32"), pd.Series(Y.numpy(), dtype="Int8")),
        ([{"inputs": x, "labels": y} for x, y in PAIRS],),
        ([{"id": 7, "name": "a", "pixel_values": x.tolist(), "label": int(y)} for x, y in PAIRS],),
        (data.DataLoader([{"x": x, "y": y[None]} for x, y in PAIRS], 7, shuffle=True),),
        ({"features": X, "target": Y},),
    ],
)
def test_each_form_gives_the_same_rows_and_trains(source):
    x, y = content(*source)
    assert torch.equal(x.float(), X) and torch.equal(y, Y)
    assert len(wg.fit(wg.WideNet(6, 4, 3), *source, epochs=1, progress=False)) == 1


def test_bool_and_nullable_columns_are_numbers():
    frame = pd.DataFrame({"a": [0.5, 1], "b": [True, False], "c": pd.array([3, 4], "Int64")})
    frame["d"] = pd.array([False, True], "boolean")
    assert content(frame, [0, 1])[0].tolist() == [[0.5, 1, 3, 0], [1, 0, 4, 1]]
    assert wg.WideNet(4, 4, 2).predict(frame).shape == (2,)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ((pd.DataFrame({"a": [0.5], "town": ["7"]}), [0]), "column 'town'"),
        ((pd.DataFrame({"a": [True], "b": pd.array([None], "Int64")}), [0]), "NaN"),
        ((X[:2], pd.Series([1, None], dtype="Int64")), "none may be missing"),
        (([{"x": X[0], "mask": X[0], "y": 0}],), "must have one input"),
        (([{"x": X[0], "answer": 0}],), "must be the labels'"),
        (([(X[0], 0), (X[1, :3], 1)],), "pad or resize"),
        (([[1.0], [1.0, 2.0]], [0, 1]), "differ in length"),
    ],
)
def test_what_is_ambiguous_is_named(source, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        content(*source)


class EveryOther(data.Sampler):
    def __iter__(self):
        return iter(range(0, 40, 2))

    def __len__(self):
        return 20


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"sampler": data.SubsetRandomSampler(range(10))}, range(10)),
        ({"sampler": [3, 5, 5]}, [3, 5, 5]),
        ({"sampler": EveryOther(), "batch_size": 3}, range(0, 40, 2)),
        ({"batch_sampler": [[1, 2], [7]]}, [1, 2, 7]),
        ({"sampler": data.WeightedRandomSampler([0, 1] + [0] * 38, 5)}, [1] * 5),
        ({"sampler": data.DistributedSampler(PAIRS, 4, 1, shuffle=False)}, range(1, 40, 4)),
        ({"shuffle": True, "batch_size": 7}, range(40)),
    ],
)
def test_evaluate_reads_the_rows_of_the_sampler(options, rows):
    net, rows, loader = wg.WideNet(6, 4, 3), list(rows), data.DataLoader(PAIRS, **options)
    assert wg.evaluate(net, loader, seed=0) == wg.evaluate(net, X[rows], Y[rows], seed=0)


def test_evaluate_uses_the_loaders_collate_fn():
    def doubled(items):
        x, y = data.default_collate(items)
        return 2 * x, y

    loader = data.DataLoader(PAIRS, 8, collate_fn=doubled)
    assert torch.equal(content(loader, strict=False)[0], 2 * X)


def test_fit_pays_for_the_rows_of_a_subset_sampler_only():
    loader = data.DataLoader(PAIRS, 5, sampler=data.SubsetRandomSampler(range(10)))
    (row,) = wg.fit(net := wg.WideNet(6, 4, 3), loader, epochs=1, progress=False)
    penalty = wg.Objective(examples=10).penalty(torch.tensor(row["kl"])).item()
    assert row["bound"] == pytest.approx(wg.kl_inverse(row["risk"], penalty))
    assert len(net.provenance.rows.trained) == 10


def test_the_tails_are_scipys():
    assert log_binomial_tail(3, 500, 0.3) == pytest.approx(stats.binom.logcdf(3, 500, 0.3))
    for count in (100, 120, 180):
        expected = stats.hypergeom.logcdf(count, 1000, 400, 700)
        assert log_hypergeometric_tail(count, 700, 400, 1000) == pytest.approx(expected)


def test_a_random_split_passes_and_a_slightly_sorted_one_does_not():
    rng = np.random.default_rng(0)
    for classes in (1, 2, 50):
        labels = torch.tensor(rng.integers(classes, size=2000))
        for taken in (1, 1000, 1999):
            check_split_is_random(labels[:taken], labels[taken:])
    with pytest.raises(ValueError, match=r"class 0 is 58\.0% of the rows that the prior saw"):
        check_split_is_random(
            (torch.arange(1000) >= 580).long(), (torch.arange(1000) >= 420).long()
        )
