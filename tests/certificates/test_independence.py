"""Rows that are no independent sample are refused wherever a certificate is made."""

from unittest import mock

import numpy as np
import pytest
import torch
from dependent_tables import visits
from tasks import blobs, trained
from torch import nn

import widegauss as wg
from widegauss import sklearn, workflows
from widegauss.sklearn import CertifiedClassifier

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.TrainingWarning", "ignore::widegauss.RedrawWarning"
)
FRAME = visits(np.random.default_rng(0), 80).drop(columns="patient")
VISITS = torch.tensor(FRAME.iloc[:, :6].to_numpy()).float(), torch.tensor(FRAME["y"].to_numpy())
NO_TRAINING = {"epochs": 0, "progress": False}


def network():
    return wg.WideNet(6, 4, 2)


def estimator(rule, x, y, **declared):
    model = CertifiedClassifier(width=4, epochs=0, mc_error=0.1, rule=rule, **declared)
    return model.fit(x.numpy(), y.numpy()).certificate_


WAYS = {
    "monte_carlo": lambda *rows, **o: wg.certify(network(), *rows, passes=1, **o),
    "berry_esseen": lambda *rows, **o: wg.certify(network(), *rows, method="berry_esseen", **o),
    "draw": lambda *rows, **o: wg.certify_single(network(), *rows, candidates=1, **o).certificate,
    "held_out": lambda *rows, **o: wg.certify_held_out(nn.Linear(6, 2), *rows, **o),
    "learn_and_certify": lambda *rows, **o: (
        wg.learn_and_certify(
            network(), *rows, prior=NO_TRAINING, posterior=NO_TRAINING, passes=1, **o
        ).certificate
    ),
    "search_priors": lambda *rows, **o: (
        wg.search_priors(network, [{}], *rows, posterior=NO_TRAINING, passes=1, **o).certificate
    ),
    "vote": lambda *rows, **o: estimator("vote", *rows, **o),
    "single": lambda *rows, **o: estimator("single", *rows, **o),
}


@pytest.mark.parametrize("way", WAYS)
def test_dependent_rows_are_refused_before_training_unless_declared(way, tmp_path):
    trains = mock.create_autospec(wg.fit, side_effect=AssertionError)
    with (
        mock.patch.multiple(workflows, fit=trains, learn_means=trains),
        mock.patch.object(sklearn, "learn_table_prior", trains),
        pytest.raises(ValueError, match=r"small clusters.*groups=.*assume_independent=True"),
    ):
        WAYS[way](*VISITS)
    WAYS[way](*VISITS, assume_independent=True).save(tmp_path / "cert")
    cert = wg.Certificate.load(tmp_path / "cert")
    assert "(assume_independent), made against signs" in cert.guarantee()
    assert cert.guarantee().endswith(cert.declarations()[-1])


def test_the_declaration_is_recorded_where_nothing_is_found_and_only_true_makes_it():
    rows = blobs(classes=2)
    assert "assume_independent" not in str(WAYS["held_out"](*rows))
    cert = WAYS["held_out"](*rows, assume_independent=True)
    assert cert.guarantee().endswith("(assume_independent).") and not cert.dependence
    for way in ("held_out", "single"):
        with pytest.raises(TypeError, match="must be True or False"):
            WAYS[way](*VISITS, assume_independent="no")


@pytest.fixture(scope="module")
def fitted():
    """A network, its rows, and the third of them on which it is most confident."""
    net, x, y = trained(epochs=1)
    sure = net.predict_proba(x).amax(1).topk(100).indices
    return net, (x, y), (x[sure], y[sure])


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_part_of_the_trained_rows_is_refused_alone_or_among_new_ones(
    fitted, fresh, loaded, tmp_path
):
    wg.save(fitted[0], tmp_path / "net")
    net, picked = wg.load(tmp_path / "net") if loaded else fitted[0], fitted[2]
    counts = r"About \d+ of the rows .* \d+" if loaded else "100 of the rows .* 200"
    for rows in (picked, map(torch.cat, zip(picked, blobs(50, seed=1), strict=True))):
        with pytest.raises(ValueError, match=f"{counts} other .* all the rows"):
            wg.certify(net, *rows, passes=1, fresh=fresh)
    with pytest.raises(ValueError, match="may have picked"):
        wg.certify_single(net, *picked, candidates=1, fresh=fresh)
    cert = wg.certify(net, *picked, passes=1, fresh=fresh, assume_independent=True)
    assert "may have picked" in cert.cautions()[-1] and wg.verify(cert, net, *picked)


def test_all_the_trained_rows_more_rows_and_new_rows_pass(fitted):
    net, rows, new = fitted[0], fitted[1], blobs(50, seed=1)
    more = map(torch.cat, zip(rows, new, strict=True))
    counts = [wg.certify(net, *each, passes=1).examples for each in (rows, more, new)]
    assert counts == [300, 350, 50]


def test_the_originals_of_oversampled_training_rows_pass():
    net, (x, y) = wg.WideNet(6, 4, 3), blobs()
    wg.fit(net, torch.cat([x, x[:50]]), torch.cat([y, y[:50]]), epochs=1, progress=False)
    assert wg.certify(net, x, y, passes=1).examples == 300


def test_the_held_out_part_passes_and_a_part_of_it_does_not():
    net, (x, y) = wg.WideNet(6, 4, 3), blobs()
    rest = wg.learn_prior(net, x, y, **NO_TRAINING).spread(150)
    wg.fit(net, x, y, epochs=1, progress=False)
    single = wg.certify_single(net, *rest)
    assert single.certificate.examples == 150
    with pytest.raises(ValueError, match="may have picked"):
        wg.certify_held_out(single.net, rest[0][:60], rest[1][:60], fresh=True)


def test_new_rows_that_all_equal_trained_ones_by_chance_pass_as_fresh():
    x = torch.randint(2, (3050, 6), generator=torch.Generator().manual_seed(0)).float()
    net, y = network(), x[:, 0].long()
    wg.fit(net, x[50:], y[50:], epochs=1, progress=False)
    with pytest.raises(ValueError, match="fresh=True"):
        wg.certify(net, x[:50], y[:50], passes=1)
    assert wg.certify(net, x[:50], y[:50], passes=1, fresh=True).examples == 50
