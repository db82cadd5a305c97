"""certify_held_out uses what a network records, and declares the rest."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
from tasks import blobs, trained
from torch import nn

import widegauss as wg

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.TrainingWarning", "ignore::widegauss.RedrawWarning"
)
X, Y = blobs()
NEW = blobs(seed=1)


@pytest.fixture(scope="module")
def held():
    """A single network that was picked from five, and its held-out rows."""
    net = wg.WideNet(6, 16, 3, prior_std=0.2)
    rest = wg.learn_prior(net, X, Y, epochs=1, progress=False)
    return wg.certify_single(net, X, Y, prior_choices=5).net, rest.spread(150)


def test_the_mean_weights_refuse_their_training_rows():
    single = wg.nn.SingleNet(trained(epochs=1)[0], (6,), torch.float32)
    for rows in ((X, Y), (X[:50], Y[:50])):
        with pytest.raises(ValueError, match="never learned from"):
            wg.certify_held_out(single, *rows, fresh=True)
    assert wg.certify_held_out(single, *NEW, fresh=True).evidence == "declared"


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.weights()[0].add_(0.01),
        lambda net: net.register_forward_hook(lambda _, inputs, logits: logits + torch.eye(3)[0]),
    ],
    ids=["tuned", "hooked"],
)
def test_a_network_that_changed_since_its_certificate_needs_the_users_word(held, change):
    single, (x, y) = copy.deepcopy(held[0]), held[1]
    assert wg.certify_held_out(single, x, y).evidence == "held_out_part"
    change(single)
    for rows in ((x, y), (x[:20], y[:20])):
        with pytest.raises(ValueError, match="at hand"):
            wg.certify_held_out(single, *rows)
    assert wg.certify_held_out(single, x, y, fresh=True).evidence == "declared"
    with pytest.raises(ValueError, match="fresh=True"):
        wg.certify_held_out(single, *NEW)


def test_the_choice_is_paid_for_on_the_rows_that_made_it(held):
    single, (x, y) = held
    wrapped = nn.Sequential(single, nn.Linear(3, 3))
    for model, rows in [(single, (x, y)), (single, (x[:100], y[:100])), (wrapped, (x, y))]:
        cert = wg.certify_held_out(model, *rows, fresh=True)
        assert cert.prior_choices == 5 and wg.verify(cert, model, *rows)
    assert cert.evidence == "declared"  # the wrapper has weights of its own
    assert wg.certify_held_out(single, *NEW, fresh=True).prior_choices == 1


def test_the_choice_is_paid_for_where_no_held_out_part_was_recorded():
    net = wg.stochastic(nn.Linear(6, 3), seen=(X, Y))
    single = wg.certify_single(net, *NEW, fresh=True, prior_choices=7).net
    assert wg.certify_held_out(single, *(t[50:] for t in NEW), fresh=True).prior_choices == 7


def test_a_plain_module_is_declared_and_every_declaration_is_printed():
    model = nn.Linear(6, 3)
    with warnings.catch_warnings(action="error"):
        cert = wg.certify_held_out(model, X, Y)
    assert cert.evidence == "declared" and "user's word" in cert.declarations()[1]
    with pytest.raises(wg.VerificationError, match="evidence"):
        wg.verify(replace(cert, evidence="nothing_seen"), model, X, Y)
    for each in (cert, wg.certify(wg.WideNet(6, 4, 3), X, Y, passes=1, seed=0, prior_choices=4)):
        text = " ".join(str(each).split())
        assert all(sentence in text for sentence in each.declarations())
