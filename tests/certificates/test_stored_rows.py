"""A stored network holds nothing of one row, and still knows its sample."""

import copy
import json
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from row_hashes import hashes_in, stored_forms
from tasks import blobs
from torch import nn

import widegauss as wg
from widegauss.data.examples import as_examples
from widegauss.data.row_record import StoredSplit
from widegauss.data.row_sets import Summary
from widegauss.data.unseen import Evidence

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.TrainingWarning", "ignore::widegauss.RedrawWarning"
)
X, Y = blobs(600)
NEW = blobs(600, seed=1)
ORDER = torch.randperm(600, generator=torch.Generator().manual_seed(0))


def untrained():
    return wg.WideNet(6, 4, 3, prior_std=0.2)


def learned(x=X, y=Y):
    wg.learn_prior(net := untrained().to(x.dtype), x, y, epochs=0, progress=False)
    return net


def loaded(net):
    return pickle.loads(pickle.dumps(net))


def quick(net, *rows, **options):
    return wg.certify(net, *rows, passes=1, seed=0, **options)


def drawn_from(levels, rows, seed):
    """Six columns of so many levels each. With few, rows recur."""
    x = torch.randint(levels, (rows, 6), generator=torch.Generator().manual_seed(seed)).float()
    return x, x[:, 0].long() % 3


def keys_of(x, y):
    return as_examples(x, y).row_keys


@pytest.mark.parametrize("kind", ["stochastic", "draw", "held_out"])
def test_no_stored_form_has_a_hash_of_a_row_and_each_verifies(kind, tmp_path):
    net = learned()
    wg.fit(net, X, Y, epochs=1, progress=False, checkpoint=tmp_path / "checkpoint")
    assert hashes_in((tmp_path / "checkpoint").read_bytes(), X) == 0
    cert = quick(net, X, Y)
    if kind != "stochastic":
        net = wg.certify_single(net, X, Y, method=kind, candidates=1).net
        cert = net.certificate
    for content, again in stored_forms(net, tmp_path, untrained):
        assert hashes_in(content, X) == 0 and wg.verify(cert, again, X, Y)


def test_each_further_row_takes_about_one_bit():
    sizes = [len(pickle.dumps(learned(*blobs(rows)))) for rows in (600, 6600)]
    assert 0 < sizes[1] - sizes[0] < 6000 * 1.5 / 8


def test_the_same_rows_give_the_same_record_and_one_more_changes_all_of_it():
    """Else files could be averaged, or subtracted from each other."""
    keys = keys_of(X, Y)
    assert Summary.of(keys) == Summary.of(keys[ORDER])
    cells = [np.frombuffer(Summary.of(some).sketch.cells, np.int8) for some in (keys, keys[1:])]
    assert (cells[0] != cells[1]).mean() > 0.6


def test_the_sketch_has_laplace_noise_of_scale_one():
    cells = np.frombuffer(Summary.of(keys_of(X[:1], Y[:1])).sketch.cells, np.int8)
    shares = np.bincount(cells.clip(-3, 3) + 3)[1:-1] / len(cells)
    assert shares == pytest.approx(np.tanh(0.5) * np.exp(-np.abs(np.arange(-2, 3))), abs=0.02)


def test_the_bits_do_not_show_how_often_a_row_recurs():
    keys = keys_of(X[:2].repeat(600, 1), Y[:2].repeat(600))
    sides = StoredSplit.of(keys[:600], keys[600:]).sides
    assert len(set(sides)) > 40  # in the plain order there would be four runs


@pytest.mark.parametrize("levels", [2, 4, 1000])
def test_a_loaded_network_counts_the_same_rows_in_any_order(levels):
    x, y = drawn_from(levels, 600, 0)
    net, given = learned(x, y), as_examples(x[ORDER], y[ORDER])
    before, after = (each.prior.count(given) for each in (net, loaded(net)))
    assert after.evidence == Evidence.REMOVED
    assert torch.equal(after.examples.row_keys, before.examples.row_keys)
    assert loaded(net).prior.count(before.examples).evidence == Evidence.HELD_OUT


@pytest.mark.parametrize(("learned_in", "given_in"), [("double", "float"), ("float", "double")])
def test_it_finds_them_in_another_precision(learned_in, given_in):
    x = X.double() * 1.1
    net = loaded(learned(getattr(x, learned_in)(), Y))
    assert quick(net, getattr(x, given_in)(), Y).excluded == 300


@pytest.mark.parametrize(
    "given",
    [
        (X[1:], Y[1:]),
        (X[ORDER[:400]], Y[ORDER[:400]]),
        (X, (Y + 1) % 3),
        (torch.cat([NEW[0][:100], X[5:]]), torch.cat([NEW[1][:100], Y[5:]])),
    ],
    ids=["all but one", "most", "other labels", "with new rows"],
)
def test_a_loaded_network_refuses_a_table_that_is_mostly_its_own(given):
    net = learned()
    with pytest.raises(ValueError, match="hold those very rows"):
        quick(loaded(net), *given, fresh=True)
    for method in ("draw", "held_out"):
        single = wg.certify_single(net, X, Y, method=method, candidates=1).net
        with pytest.raises(ValueError, match="never learned from"):
            wg.certify_held_out(loaded(single), *given, fresh=True)


def test_rows_that_were_added_to_a_coarse_table_do_not_hide_it():
    old, new = drawn_from(2, 600, 0), drawn_from(2, 100, 1)
    for parts in ((old, new), (new, old)):
        with pytest.raises(ValueError, match="hold those very rows"):
            quick(loaded(learned(*old)), *map(torch.cat, zip(*parts, strict=True)), fresh=True)


@pytest.mark.parametrize("levels", [2, 3, 4, 6, 1000])
def test_new_rows_pass_however_often_they_equal_old_ones(levels):
    summary = Summary.of(keys_of(*drawn_from(levels, 1000, 0)))
    for seed, rows in enumerate([1, 10, 100, 1000, 5000], 1):
        assert not summary.overlaps(keys_of(*drawn_from(levels, rows, seed)))


def test_a_loaded_posterior_refuses_its_rows_less_a_few_and_takes_more():
    wg.fit(net := untrained(), X[:500], Y[:500], epochs=1, progress=False)
    with pytest.raises(ValueError, match="may have picked"):
        quick(loaded(net), X[3:500], Y[3:500])
    assert quick(loaded(net), X[ORDER], Y[ORDER]).examples == 600


def test_a_loaded_single_network_pays_for_its_choice_on_the_rows_that_made_it():
    net = learned()
    x, y = net.prior.count(as_examples(X, Y)).examples.spread(250)
    single = loaded(wg.certify_single(net, X, Y, prior_choices=5).net)
    assert wg.certify_held_out(single, x, y, fresh=True).prior_choices == 5
    assert wg.certify_held_out(single, *NEW, fresh=True).prior_choices == 1


def named(rows=ORDER[:200]):
    return wg.stochastic(nn.Linear(6, 3), seen=(X[rows], Y[rows]))


@pytest.mark.parametrize(
    "meet",
    [
        lambda net: quick(net, X, Y),
        lambda net: wg.fit(net, X, Y, epochs=1, progress=False),
        lambda net: wg.fit(net, X[ORDER[200:]], Y[ORDER[200:]], epochs=1, progress=False),
    ],
    ids=["certify", "fit", "fit on the rest"],
)
def test_named_rows_are_found_in_a_sample_that_was_met_before_saving(meet):
    meet(net := named())
    assert quick(loaded(net), X, Y).excluded == 200


def test_in_another_sample_they_must_stand_at_one_end_or_be_named_again(tmp_path):
    assert quick(loaded(named(slice(200))), X, Y).excluded == 200
    wg.save(named(), tmp_path / "net")
    with pytest.raises(ValueError, match=r"hold those very rows.*into="):
        quick(wg.load(tmp_path / "net"), X, Y, fresh=True)
    assert quick(wg.load(tmp_path / "net", into=named()), X, Y).excluded == 200


def test_a_copy_in_memory_and_a_restored_state_still_know_each_row():
    net = named()
    net.load_state_dict(net.state_dict())
    few = torch.cat([ORDER[:40], ORDER[200:]])
    with pytest.raises(ValueError, match="overlap the 200"):
        quick(copy.deepcopy(net), X[few], Y[few])


def test_the_format_takes_a_new_field_with_a_default_which_this_release_refuses():
    @dataclass(frozen=True)
    class Later(wg.Certificate):
        risk: str = "error"

    record = json.loads(quick(untrained(), X, Y).to_json())
    assert Later.from_dict(record, 5).risk == "error"
    assert Later.from_dict(record | {"risk": "cost"}, 5).risk == "cost"
    with pytest.raises(ValueError, match=r"'risk'.*a later release"):
        wg.Certificate.from_dict(record | {"risk": "cost"}, 5)
