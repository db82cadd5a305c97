"""certify_single and certify_held_out."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from scipy import stats
from tasks import blobs, small_cnn, trained
from torch import nn

import widegauss as wg
from widegauss.certificates.inequalities import binomial_bound
from widegauss.certificates.kind import Kind
from widegauss.certificates.kinds import draw
from widegauss.data.examples import Examples
from widegauss.data.tensors import UNKNOWN
from widegauss.nn.gaussian import gaussians

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.TrainingWarning")
X, Y = blobs()


def errors(model, x, y):
    return int((model(x).argmax(1) != y).sum())


def clopper_pearson(errors, rows, delta):
    return stats.beta.isf(delta, errors + 1, rows - errors) if errors < rows else 1.0


@pytest.fixture(scope="module")
def drawn():
    net, *_ = trained(bias=True, learn_std=True, prior_std=0.5)
    net.provenance.prior_choices = 6
    return net, wg.certify_single(net, X, Y, candidates=16, by_class=True, seed=3)


@pytest.fixture(scope="module")
def held():
    net = wg.WideNet(6, 16, 3, prior_std=0.2)
    net.provenance.prior_choices = 6
    rest = wg.learn_prior(net, X, Y, standardize=True, epochs=4, lr=0.05, progress=False)
    wg.fit(net, rest, epochs=1, progress=False)
    return net, wg.certify_single(net, X, Y, by_class=True), rest


@pytest.mark.parametrize("delta", [0.5, 0.035, 1e-12])
@pytest.mark.parametrize(
    ("wrong", "rows"), [(0, 1), (1, 1), (0, 50), (7, 50), (49, 50), (300, 10**7)]
)
def test_the_binomial_bound_is_scipys_rounded_up(wrong, rows, delta):
    exact = clopper_pearson(wrong, rows, delta)
    assert exact <= binomial_bound(wrong, rows, delta) <= exact * (1 + 1e-6)


def test_the_binomial_bound_pays_for_any_number_of_choices():
    expected = -math.expm1((math.log(0.035) - 4096 * math.log(2)) / 30_000)
    assert expected <= binomial_bound(0, 30_000, 0.035, 2**4096) < expected + 1e-9


def test_a_draws_bound_follows_from_the_shipped_weights(drawn):
    net, single = drawn
    cert, normal, ratio = single.certificate, torch.distributions.Normal, 0
    for tensor, shipped in zip(gaussians(net), single.net.parameters(), strict=True):
        weights = shipped.double() / tensor.scale
        posterior, prior = (
            normal(tensor.mean, tensor.std),
            normal(tensor.prior_mean, tensor.prior_std),
        )
        ratio += (posterior.log_prob(weights) - prior.log_prob(weights)).sum().item()
    assert cert.method == "draw" and cert.kl == pytest.approx(ratio, abs=1e-3)
    assert cert.errors == errors(single.net, X, Y) and cert.confidence == 0.965

    def bound(rows, delta):
        budget = (cert.kl + math.log(2 * math.sqrt(len(rows[0])) * 6 * 16 / delta)) / len(rows[0])
        return pytest.approx(wg.kl_inverse(errors(single.net, *rows) / len(rows[0]), budget))

    assert cert.bound == bound((X, Y), 0.035 / 2)
    assert list(cert.class_bounds) == [bound((X[c == Y], Y[c == Y]), 0.035 / 6) for c in range(3)]


def test_the_best_candidate_is_kept(drawn):
    _, single = drawn
    cert, other = single.certificate, copy.deepcopy(single.net)
    bounds = []
    for candidate in range(16):
        ratio = draw.set_candidate(other, 3, candidate)
        bounds.append(draw.single_draw_bound(errors(other, X, Y), ratio, 300, 0.035, 96))
    assert cert.details["candidate"] == bounds.index(min(bounds)) and len(set(bounds)) == 16


def test_the_draws_are_standard_normals_with_long_tails():
    z = draw._normals(1, 2, 3, 400_000)
    assert stats.kstest(z.numpy(), "norm").pvalue > 1e-3 and len(z.abs().unique()) == len(z)
    assert (z * draw._normals(1, 3, 3, len(z))).mean().abs() < 0.01


def test_a_learned_prior_is_held_out_under_the_binomial_bound(held):
    net, single, rest = held
    (x, y), cert = rest.spread(150), single.certificate
    assert (cert.method, cert.examples, cert.errors) == ("held_out", 150, errors(single.net, x, y))
    assert cert.bound == pytest.approx(clopper_pearson(cert.errors, 150, 0.035 / 2 / 6))
    assert "hold-out bound" in " ".join(str(cert).split())
    first = net.head.hidden.weight
    torch.testing.assert_close(single.net.layers[0].weight, first.prior_mean * first.scale)


def test_auto_holds_out_only_if_the_heads_prior_was_learned():
    def method(net):
        return wg.certify_single(net, X, Y, candidates=1, seed=0).certificate.method

    seen, head = (X[:100], Y[:100]), wg.nn.GaussianHead(48, 8, 3)
    assert method(wg.stochastic(small_cnn(), seen=seen)) == "held_out"
    assert method(wg.stochastic(small_cnn(), seen=None)) == "draw"
    assert method(wg.stochastic(small_cnn()[:5], seen=seen, head=head)) == "draw"


def test_it_is_an_ordinary_module_that_leaves_its_source_alone(drawn):
    net, single = drawn
    assert not any(gaussians(single.net)) and all(p.requires_grad for p in net.parameters())
    assert torch.equal(single.net.train()(X), single.net(X.numpy()))
    assert torch.equal(single.net.predict(X), single.net(X).argmax(1))
    assert wg.evaluate(single.net, X, Y) == single.certificate.empirical_risk


@pytest.mark.parametrize("kind", ["drawn", "held"])
def test_it_verifies_after_saving_and_a_changed_one_is_not_saved(kind, request, tmp_path):
    single = request.getfixturevalue(kind)[1]
    wg.save(single.net, tmp_path / "net")
    single.certificate.save(tmp_path / "cert")
    net, cert = wg.load(tmp_path / "net"), wg.Certificate.load(tmp_path / "cert")
    assert cert == net.certificate == single.certificate and torch.equal(net(X), single.net(X))
    assert f"errs on {cert.errors} of" in wg.verify(cert, net, X, Y)[-1]
    net.layers[0].weight.data[0, 0] += 1e-3
    with pytest.raises(ValueError, match="not those that were certified"):
        wg.save(net, tmp_path / "net")
    with pytest.raises(wg.VerificationError, match="their hash"):
        wg.verify(cert, net, X, Y)
    with pytest.raises(wg.VerificationError, match="not those of the"):
        wg.verify(replace(cert, weights_hash=net.weights_hash()), net, X, Y)


def one_error_fewer(cert):
    worst = cert.class_errors.index(max(cert.class_errors))
    shares = list(cert.class_errors)
    shares[worst] -= 1 / cert.class_counts[worst]
    return {"errors": cert.errors - 1, "class_errors": tuple(shares)}


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("drawn", one_error_fewer, "empirical risk"),
        ("held", one_error_fewer, "empirical risk"),
        ("drawn", lambda c: {"kl": c.kl - 1e-3}, "log ratio"),
        ("drawn", lambda c: {"seed": c.seed + 1}, "recorded draw"),
        ("drawn", lambda c: {"allowance": 0.0}, "allowance"),
        ("drawn", lambda c: {"details": {"candidates": 1, "candidate": 1}}, "draw was changed"),
        ("drawn", lambda c: {"prior_choices": 1}, "prior_choices"),
        ("held", lambda c: {"prior_choices": 1}, "prior_choices"),
        ("drawn", lambda c: {"method": "held_out", "details": {"of": "prior"}}, "prior's means"),
    ],
)
def test_a_forgery_whose_arithmetic_is_right_fails(kind, change, cause, request):
    single = request.getfixturevalue(kind)[1]
    forged = replace(single.certificate, **change(single.certificate))
    forged = replace(forged, **Kind.of(forged.method).derived(forged))
    with pytest.raises(wg.VerificationError, match=cause):
        wg.verify(forged, single.net, X, Y)


def test_a_changed_class_bound_fails(drawn):
    cert = drawn[1].certificate
    with pytest.raises(wg.VerificationError, match="class_bounds was changed"):
        wg.verify(replace(cert, class_bounds=(0.1, *cert.class_bounds[1:])), drawn[1].net, X, Y)


def test_it_keeps_the_guards_of_certify(drawn):
    net = copy.deepcopy(drawn[0])
    with pytest.raises(ValueError, match="rows repeat others"):
        wg.certify_single(net, X.repeat(2, 1), Y.repeat(2), candidates=1)
    with pytest.raises(ValueError, match="saw every one"):
        wg.certify_single(wg.stochastic(small_cnn(), seen=(X, Y)), X, Y)
    mixing = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, track_running_stats=False))
    with pytest.raises(ValueError, match=r"rest of its batch|more than 1 value"):
        wg.certify_single(wg.stochastic(mixing, seen=None, head=wg.nn.GaussianHead(6, 4, 3)), X, Y)
    net.head.output.weight.prior_std.mul_(2)
    with pytest.raises(ValueError, match="prior was changed"):
        wg.certify_single(net, X, Y)


def test_a_single_network_refuses_every_row_that_it_learned_from(drawn, held, tmp_path):
    other = blobs(seed=1)
    elsewhere = wg.certify_single(drawn[0], *other, candidates=2, seed=0).net  # trained on X
    wg.save(elsewhere, tmp_path / "net")
    wrapped = nn.Sequential(drawn[1].net, nn.Softmax(1))
    for model, rows in [
        (drawn[1].net, (X, Y)),
        (drawn[1].net, (X[:40], Y[:40])),
        (wrapped, (X, Y)),
        (wg.load(tmp_path / "net"), (X, Y)),
        (elsewhere, other),
        (held[1].net, (X, Y)),
    ]:
        with pytest.raises(ValueError, match="never learned from"):
            wg.certify_held_out(model, *rows, fresh=True)
    with pytest.raises(ValueError, match="fresh=True"):
        wg.certify_held_out(drawn[1].net, X * 1.01, Y)
    cert = wg.certify_held_out(drawn[1].net, *other, fresh=True)
    assert cert.prior_choices == 1 and wg.verify(cert, drawn[1].net, *other)
    again = wg.certify_held_out(held[1].net, held[2], by_class=True)
    assert again.bound == held[1].certificate.bound
    with pytest.raises(TypeError, match="SingleNet"):
        wg.stochastic(wrapped, seen=None)


def test_any_fixed_module_is_held_out_in_evaluation_mode():
    model = small_cnn()
    cert = wg.certify_held_out(model, X.numpy(), Y, delta=0.1, by_class=True)
    assert model.training and cert.errors == errors(model.eval(), X, Y)
    assert cert.bound == pytest.approx(clopper_pearson(cert.errors, 300, 0.05))
    for c, bound in enumerate(cert.class_bounds):
        rows = X[c == Y], Y[c == Y]
        assert bound == pytest.approx(clopper_pearson(errors(model, *rows), len(rows[0]), 0.1 / 6))
    assert wg.verify(cert, model, X, Y)
    assert wg.certify_held_out(model, X[Y < 2], Y[Y < 2], by_class=True).class_bounds[2] == 1


def test_one_logit_ties_and_leads_within_rounding():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, -1.0]])
    x = torch.tensor([[2.0, 1], [1, 2], [1, 1], [1e6 + 0.125, 1e6], [1, 3]])
    assert wg.certify_held_out(layer, x, torch.tensor([1, 0, 0, 1, 1])).errors == 3


class Counts(nn.Linear):
    def forward(self, x):
        self.bias.data += 1e-6
        return super().forward(x)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: wg.WideNet(6, 4, 3), TypeError, "stochastic"),
        (
            lambda: nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()),
            ValueError,
            "leave the closing sigmoid",
        ),
        (lambda: nn.BatchNorm1d(6, track_running_stats=False), ValueError, "rest of its batch"),
        (lambda: Counts(6, 3), ValueError, "changes its own tensors"),
        (lambda: nn.Unflatten(1, (2, 3)), ValueError, r"\[B, T, classes\]"),
        (lambda: nn.Threshold(0, math.nan), ValueError, "NaN"),
        (lambda: nn.Linear(6, 3).bfloat16(), TypeError, "bfloat16"),
    ],
)
def test_a_model_that_is_no_fixed_classifier_is_refused(make, error, cause):
    with pytest.raises(error, match=cause):
        wg.certify_held_out(make(), X, Y % 2)


@pytest.mark.parametrize(
    "certify",
    [
        lambda *a, **k: wg.certify(*a, passes=4, seed=0, **k),
        lambda *a, **k: wg.certify(*a, method="berry_esseen", **k),
        lambda *a, **k: wg.certify_single(*a, method="draw", candidates=2, seed=0, **k).certificate,
        lambda *a, **k: wg.certify_single(*a, method="held_out", **k).certificate,
    ],
    ids=["monte_carlo", "berry_esseen", "draw", "held_out"],
)
def test_every_text_has_the_baseline_and_the_lost_class_and_an_unknown_class_errs(certify):
    layer = nn.Linear(6, 2)
    layer.bias.data = torch.tensor([99.0, 0])
    net, y = wg.stochastic(layer, seen=None), (torch.arange(300) < 30).long()
    text = " ".join(str(certify(net, X, y, class_names=["well", "ill"])).split())
    assert "0.10000 (10.0%), by always guessing the commonest class, well" in text
    assert "given up class ill: it misses 100% of its 30" in text and "up class well" not in text
    y[-60:] = UNKNOWN
    cert = certify(net, Examples.of_table(X, y))
    assert (cert.examples, cert.empirical_risk, cert.class_counts) == (
        300,
        pytest.approx(0.3),
        (210, 30),
    )
