"""What the prior saw: rows count in silence only on evidence."""

import copy
import json

import numpy as np
import pytest
import torch
from tasks import blobs
from torch import nn

import widegauss as wg
from widegauss.data.examples import as_examples
from widegauss.features import Affine, Deskew, FeatureMap, LowFrequencies, Normalize

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::widegauss.TrainingWarning", "ignore::widegauss.RedrawWarning"
)
X, Y = blobs(600)
SEEN, REST = (X[:300], Y[:300]), (X[300:], Y[300:])


def quick(net, *examples, **options):
    return wg.certify(net, *examples, passes=1, seed=0, **options)


def saw(seen, inputs=6, **options):
    return wg.stochastic(nn.Linear(inputs, 3), seen=seen, **options)


def learned(x, y):
    net = wg.WideNet(x.shape[1], 4, 3).to(x.dtype)
    return net, wg.learn_prior(net, x, y, epochs=0).fetch(torch.arange(len(x) - len(x) // 2))


def discrete(rows, seed, columns=6):
    x = torch.randint(2, (rows, columns), generator=torch.Generator().manual_seed(seed)).float()
    return x, x[:, 0].long()


def recurring(rows, seed):
    """As in real mail: a tenth of the rows come from a pool of common ones."""
    (x, y), (pool, labels) = blobs(rows, seed=seed + 1), blobs(100)
    picked = torch.randint(100, (rows // 10,), generator=torch.Generator().manual_seed(seed))
    x[: len(picked)], y[: len(picked)] = pool[picked], labels[picked]
    return shuffled((x, y), seed)


def shuffled(rows, seed=0):
    order = torch.randperm(len(rows[0]), generator=torch.Generator().manual_seed(seed))
    return tuple(t[order] for t in rows)


def together(*parts):
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def test_each_kind_of_evidence_is_recorded_and_only_the_users_word_needs_fresh(tmp_path):
    assert quick(saw(None), X, Y).evidence == "nothing_seen"
    assert quick(saw(SEEN), X, Y).evidence == "seen_rows_removed"
    assert quick(saw(SEEN, held_out=REST), *REST).evidence == "held_out_part"
    assert "user's word" not in str(quick(saw(SEEN), X, Y))
    with pytest.raises(ValueError, match="fresh=True"):
        quick(net := saw(SEEN), *REST)
    declared = quick(net, *REST, fresh=True)
    assert wg.verify(declared, net, *REST)
    declared.save(tmp_path / "cert")
    assert json.loads((tmp_path / "cert").read_text())["evidence"] == "declared"
    assert "user's word" in " ".join(str(declared).split())


def test_the_users_word_cannot_be_struck_from_a_certificate():
    cert = quick(net := saw(SEEN), *REST, fresh=True)
    with pytest.raises(wg.VerificationError, match="evidence"):
        wg.verify(wg.Certificate(**{**vars(cert), "evidence": "held_out_part"}), net, *REST)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rows", [50, 1000, 8000])
@pytest.mark.parametrize("make", [discrete, recurring, lambda n, seed: discrete(n, seed, 12)])
def test_fresh_admits_new_rows_that_equal_seen_ones(make, rows, seed):
    old, new = make(2000, seed), make(rows, seed + 100)
    for net in (learned(*old)[0], saw(old, old[0].shape[1])):
        assert quick(net, *new, fresh=True).examples == rows


@pytest.mark.parametrize("make", [discrete, recurring, lambda n, seed: blobs(n, seed=seed)])
def test_fresh_never_admits_a_sample_that_holds_the_seen_part(make):
    old, new = make(2000, 0), make(700, 9)
    with pytest.raises(ValueError, match="pass fresh=True"):
        quick(learned(*old)[0], *together(old, new))
    for given in (together(old, new), shuffled(together(old, new))):
        with pytest.raises(ValueError, match="hold those very rows"):
            quick(learned(*old)[0], *given, fresh=True)
    with pytest.raises(ValueError, match="hold those very rows"):
        quick(saw(old), *together(old, old, new), fresh=True)


@pytest.mark.parametrize(
    "given", [(X[250:], Y[250:]), (X[:20], Y[:20]), (X, (Y + 1) % 3)], ids=["some", "few", "labels"]
)
def test_fresh_never_admits_a_part_of_the_seen_rows(given):
    with pytest.raises(ValueError, match="hold those very rows"):
        quick(saw(SEEN), *given, fresh=True)


def test_a_held_out_part_that_holds_the_seen_rows_is_no_evidence():
    with pytest.raises(ValueError, match="hold those very rows"):
        quick(saw(SEEN, held_out=(X, Y)), X, Y)


@pytest.mark.parametrize(
    "alter", [lambda x: x.half().float(), lambda x: x / 255, lambda x: x + 0.5]
)
def test_altered_copies_beside_the_seen_rows_are_refused(alter):
    with pytest.raises(ValueError, match="copies of them"):
        quick(saw(SEEN), *together((X, Y), (alter(SEEN[0]), SEEN[1])), fresh=True)


@pytest.mark.parametrize("make", [discrete, recurring])
def test_fresh_never_admits_rows_that_were_dropped_by_content(make):
    net, (x, y) = learned(*(old := make(2000, 0)))
    for rows in (old, (x, y)):
        firsts = np.sort(np.unique(rows[0], axis=0, return_index=True)[1])
        with pytest.raises(ValueError, match="dropping rows by content"):
            quick(net, rows[0][firsts], rows[1][firsts], fresh=True)


@pytest.mark.parametrize(
    "features", [FeatureMap(Affine(0.5, 0.3)), FeatureMap(Deskew(), LowFrequencies(4), Normalize())]
)
def test_seen_rows_are_found_before_or_after_the_feature_map(features):
    x = torch.rand(600, 8, 8, generator=torch.Generator().manual_seed(0))
    inputs = features(x).shape[1]
    for seen in (x[:300], features(x[:300]), features(x)[:300].numpy()):
        cert = quick(saw((seen, Y[:300]), inputs, features=features), x, Y)
        assert (cert.examples, cert.excluded) == (300, 300)


def test_rows_that_differ_only_in_float64_are_distinct(tmp_path):
    x = 1.7e9 + X.double()
    net, held_out = learned(x, Y)
    wg.save(net, tmp_path / "net")
    net = wg.load(tmp_path / "net")
    assert torch.equal(net.prior.count(as_examples(x, Y)).examples.spread(300)[0], held_out[0])
    assert quick(net, x + 0.001, Y, fresh=True).examples == 600


def test_rows_are_still_found_after_rounding_to_float32():
    x = X.double() * 1.1
    assert quick(saw((x[:300], Y[:300])), x.float(), Y).examples == 300
    assert quick(saw((x[:300].float(), Y[:300])), x, Y).examples == 300
    with pytest.raises(ValueError, match="overlap"):  # which of the merged rows were seen?
        quick(saw(((1.7e9 + x[:300]).float(), Y[:300])), 1.7e9 + x, Y)


@pytest.mark.parametrize("taken", [100, 300, 550])
def test_a_split_of_rows_stored_by_class_is_refused(taken):
    x, y = X[Y.argsort()], Y.sort().values
    seen, rest = (x[:taken], y[:taken]), (x[taken:], y[taken:])
    for net, given in ((saw(seen), (x, y)), (saw(seen, held_out=rest), rest)):
        with pytest.raises(ValueError, match="split is not random"):
            quick(net, *given, fresh=True)
    assert quick(saw(seen), *blobs(seed=5), fresh=True).examples == 300  # no split, so no test


@pytest.mark.parametrize(
    "copies",
    [
        lambda: (X.repeat(2, 1), Y.repeat(2)),
        lambda: together((X, Y), (X[Y == 1][:80], Y[Y == 1][:80])),
        lambda: tuple(
            t[torch.randint(600, (600,), generator=torch.manual_seed(0))] for t in (X, Y)
        ),
        lambda: together(*[discrete(300, 0)] * 3),
    ],
    ids=["twice", "one class", "bootstrap", "discrete"],
)
def test_oversampled_rows_are_refused_or_mark_the_certificate(copies):
    x, y = copies()
    for net in (wg.WideNet(6, 4, 3), learned(x, y)[0]):
        with pytest.raises(ValueError, match="rows repeat others"):
            quick(net, x, y)
        assert "as if copied" in quick(net, x, y, assume_independent=True).cautions()[-1]


def body(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())


def on_frozen(module, seen, width=8):
    return wg.stochastic(module, seen=seen, freeze=True, head=wg.nn.GaussianHead(6, width, 3))


@pytest.mark.parametrize(
    "kept", [("body",), ("body", "fixed_seal"), ("body.0.weight", "fixed_seal")]
)
def test_frozen_tensors_loaded_without_their_record_are_refused(kept):
    old, new = on_frozen(body(0), SEEN), on_frozen(body(1), None, 16)
    state = old.state_dict()
    new.load_state_dict({k: v for k, v in state.items() if k.startswith(kept)}, strict=False)
    with pytest.raises(ValueError, match="records which rows it saw"):
        quick(new, X, Y)
    new.load_state_dict({k: v for k, v in state.items() if "head" not in k}, strict=False)
    assert quick(new, X, Y).excluded == 300


def test_a_frozen_body_or_a_scaler_lifted_into_another_network_is_refused():
    old, scaled, plain = on_frozen(body(0), SEEN), wg.WideNet(6, 8, 3), wg.WideNet(6, 8, 3)
    wg.learn_prior(scaled, X, Y, standardize=True, epochs=0)
    moved = {k: v for k, v in scaled.state_dict().items() if k.startswith(("scaler", "fixed"))}
    plain.load_state_dict(moved, strict=False)
    wrapped = wg.nn.DeepNet(old.body, wg.nn.GaussianHead(6, 8, 3), seen=None)
    for net in (wrapped, on_frozen(old.body, None), plain):
        with pytest.raises(ValueError, match="records which rows it saw"):
            quick(net, X, Y)
    assert quick(on_frozen(old.body, shuffled(SEEN)), X, Y).excluded == 300


@pytest.mark.parametrize("choices", [15, 2**4096, 3**50])
def test_prior_choices_travel_with_every_tensor(choices):
    net, other = wg.WideNet(6, 8, 3), wg.WideNet(6, 8, 3, seed=1)
    net.provenance.prior_choices = choices
    other.head.output.load_state_dict(net.head.output.state_dict())
    assert quick(net, X, Y).prior_choices == choices
    for part in (net.head, nn.Sequential(nn.Flatten(), copy.deepcopy(net.head)), other):
        assert choices <= quick(part, X, Y).prior_choices <= choices + (choices >> 60)


class Holds(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.held = wrap(torch.rand(6))

    def forward(self, x):
        held = self.held
        while isinstance(held, list | dict):
            held = held[0]
        return x - (0 if held is None else torch.as_tensor(held))


@pytest.mark.parametrize(
    "wrap", [lambda t: t, torch.Tensor.numpy, lambda t: [t], lambda t: {0: [t]}, lambda t: None]
)
def test_a_plain_tensor_attribute_is_sealed_and_saved(wrap, tmp_path):
    net = on_frozen(Holds(wrap), None)
    cert = quick(net, X, Y)
    wg.save(net, tmp_path / "net")
    assert wg.verify(cert, wg.load(tmp_path / "net", into=on_frozen(Holds(wrap), None)), X, Y)
    net.body[0].held = wrap(X.mean(0)) if wrap(X) is not None else X.mean(0)
    net.load_state_dict(net.state_dict())
    with pytest.raises(ValueError, match="tensor attribute"):
        quick(net, X, Y)
