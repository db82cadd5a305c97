import copy
import json
from dataclasses import replace

import pytest
import torch
from tasks import trained

import widegauss as wg
from widegauss.certificates.inequalities import monte_carlo_upper, pac_bayes_bound


@pytest.fixture(scope="module")
def honest():
    net, x, y = trained(learn_std=True)
    net.provenance.prior_choices = 4
    return wg.certify(net, x, y, passes=800), net, x, y


def consistent(cert, **changes):
    """A forgery whose arithmetic is right."""
    cert = replace(cert, **changes)
    if cert.draws:
        upper = monte_carlo_upper(cert.errors, cert.draws, cert.delta_mc) + cert.allowance
        cert = replace(cert, empirical_risk=cert.errors / cert.draws, empirical_upper=upper)
    bound = pac_bayes_bound(
        cert.empirical_upper, cert.kl, cert.examples, cert.delta, cert.prior_choices
    )
    return replace(cert, bound=bound, vote_bound=min(1, 2 * bound))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_honest_certificate_passes_after_saving(honest, backend, tmp_path, monkeypatch):
    cert, net, x, y = honest
    cert.save(tmp_path / "cert")
    monkeypatch.setenv("WIDEGAUSS_BACKEND", backend)
    assert wg.Certificate.load(tmp_path / "cert") == consistent(cert) == cert
    assert "fresh draws" in wg.verify(cert, net, x, y)[-1]


@pytest.mark.parametrize(
    ("forge", "cause"),
    [
        (lambda c: replace(c, bound=c.bound - 1e-6), "bound was changed"),
        (lambda c: replace(c, bound=float("nan")), "bound was changed"),
        (lambda c: replace(c, vote_bound=c.bound), "vote_bound"),
        (lambda c: replace(c, confidence=0.99), "confidence"),
        (lambda c: replace(c, delta=2.0), "delta is 2"),
        (lambda c: replace(c, empirical_risk=0.0), "empirical risk"),
        (lambda c: consistent(c, kl=c.kl * 0.999), "KL was changed"),
        (lambda c: consistent(c, errors=c.errors * 7 // 10), "fresh draws"),
        (lambda c: consistent(c, examples=600, passes=400), "number of examples"),
        (lambda c: consistent(c, prior_choices=1), "prior_choices"),
        (lambda c: consistent(c, allowance=-0.01), "allowance"),
    ],
)
def test_a_changed_certificate_fails(honest, forge, cause):
    with pytest.raises(wg.VerificationError, match=cause):
        wg.verify(forge(honest[0]), *honest[1:])


def test_changed_data_or_weights_fail(honest):
    cert, net, x, y = honest
    for examples in ((x.index_fill(0, torch.tensor(5), 0), y), (x, y.roll(1)), (x[1:], y[1:])):
        with pytest.raises(wg.VerificationError, match="data was changed"):
            wg.verify(cert, net, *examples)
    net = copy.deepcopy(net)
    net.head.output.weight.mean.data[0, 0] += 1e-3
    with pytest.raises(wg.VerificationError, match="weights were changed"):
        wg.verify(cert, net, x, y)


def test_a_prior_moved_to_the_posterior_fails_with_every_hash_redone(honest):
    cert, net, x, y = honest
    net = copy.deepcopy(net)
    net.head.hidden.weight.prior_mean.copy_(net.head.hidden.weight.mean.detach())
    net.prior.seal_gaussians()
    forged = consistent(cert, weights_hash=net.weights_hash(), kl=net.kl(torch.float64).item())
    with pytest.raises(wg.VerificationError, match="not the one that its seed"):
        wg.verify(forged, net, x, y)


def test_berry_esseen_is_redone():
    net, x, y = trained(2048, classes=2, epochs=1)
    cert = wg.certify(net, x, y, method="berry_esseen")
    assert cert.empirical_upper < 1 and wg.verify(cert, net, x, y)
    with pytest.raises(wg.VerificationError, match="empirical_upper"):
        wg.verify(consistent(cert, empirical_upper=cert.empirical_upper - 1e-5), net, x, y)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda record: json.dumps(record)[:-20], "cut off"),
        (lambda record: "[1]", "not a widegauss certificate"),
        (lambda record: json.dumps({**record, "format_version": 7}), "format version 7"),
        (lambda record: json.dumps({**record, "kl": "small"}), "no valid kl"),
    ],
)
def test_bad_files(honest, spoil, cause, tmp_path):
    path = tmp_path / "cert"
    honest[0].save(path)
    path.write_text(spoil(json.loads(path.read_text())))
    with pytest.raises(ValueError, match=cause):
        wg.Certificate.load(path)
