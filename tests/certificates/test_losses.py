"""Certificates of a chosen loss: a regression, costs, top-k and a user's own."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import widegauss as wg
from widegauss.certificates.betting import betting_bound, histogram
from widegauss.certificates.inequalities import monte_carlo_upper
from widegauss.certificates.kind import Kind
from widegauss.data.examples import as_examples
from widegauss.data.tensors import Real
from widegauss.losses import Bounded, Cost, Outside, TopK

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::widegauss.RedrawWarning")
QUIET, NEAR = {"epochs": 6, "progress": False}, Outside(0.5)
COSTS = Cost([[0, 1, 2], [1, 0, 1], [8, 3, 0]])
SQUARED = Bounded(lambda f, y: (f[:, 0] - y).square().clamp(max=2), "clipped square", high=2)


def regression(rows=1500, outputs=1, seed=0):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=random)
    y = x[:, :outputs] + 0.2 * torch.randn(rows, outputs, generator=random)
    return x, y.squeeze(1)


def classes(rows=600, seed=0):
    x, y = regression(rows, 3, seed)
    return x, (y + x[:, 3:] * torch.tensor([0.0, 0, 1])).argmax(1)


def untrained(outputs=1):
    return wg.WideNet(4, 64, outputs, bias=True, prior_std=(0.1, 0.2), prior_mean_scale=(1, 0))


def first(count):
    layer = nn.Linear(4, count, bias=False)
    layer.weight.data = torch.eye(count, 4)
    return layer


@pytest.fixture(scope="module")
def trained():
    wg.fit(net := untrained(), *regression(), loss=NEAR, lr=0.02, **QUIET)
    return net


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_regression_trains_on_its_bound_and_the_bound_is_true(outputs, tmp_path):
    net, (x, y) = untrained(outputs), regression(outputs=outputs)
    history = wg.fit(net, x, y, loss=NEAR, lr=0.02, **QUIET)
    cert = wg.certify(net, x, y, loss=NEAR, mc_error=0.005)
    new, targets = regression(20_000, outputs, seed=1)
    true = ((net.sample(new, seed=0) - targets.view(-1, outputs)).abs() > 0.5).double().mean()
    assert wg.evaluate(net, new, targets, loss=NEAR) == pytest.approx(true.item(), abs=0.01)
    assert true < cert.bound < 0.4 and cert.bound == pytest.approx(history[-1]["bound"], abs=0.03)
    text = " ".join(str(cert).split())
    assert "off by 0.5 or more" in text and "loss was chosen beforehand" in text
    assert not any(word in text for word in ("vote", "errs", "baseline", "class"))
    cert.save(tmp_path / "cert")
    assert wg.Certificate.load(tmp_path / "cert") == cert and wg.verify(cert, net, x, y)


@pytest.mark.parametrize("loss", [NEAR, SQUARED], ids=["outside", "own"])
def test_a_drawn_regression_is_saved_verified_and_exported(trained, loss, tmp_path):
    x, y = regression()
    wg.save(wg.certify_single(trained, x, y, loss=loss, candidates=4).net, tmp_path / "net")
    single = wg.load(tmp_path / "net")
    cert = single.certificate
    assert wg.verify(cert, single, x, y, loss=loss)
    assert cert.empirical_risk == pytest.approx(wg.evaluate(single, x, y, loss=loss), abs=1e-3)
    assert wg.evaluate(single, *regression(seed=1), loss=loss) < cert.bound < loss.high / 2
    wg.export(single, tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (outputs,) = session.run(["outputs"], {"x": x.numpy()})
    np.testing.assert_allclose(outputs, single.predict(x), atol=1e-5)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["loss"]) == loss.spec() and metadata["class_names"] == "[]"


def test_a_learned_prior_leaves_its_rows_out_and_stores_no_target(tmp_path):
    x, y = regression()
    x[1::50] = x[::50]  # equal inputs, which only their targets tell apart
    options = {"prior": {**QUIET, "lr": 0.02}, "posterior": QUIET, "mc_error": 0.01}
    result = wg.learn_and_certify(untrained(), x, y, loss=NEAR, **options)
    assert result.certificate.examples == 750 and result.certificate.bound < 0.2
    wg.save(result.net, tmp_path / "net")
    net, order = wg.load(tmp_path / "net"), torch.randperm(len(x))
    hashes = as_examples(x, y, Real(1)).labels().tolist()
    stored = net.provenance.get_extra_state().numpy().tobytes().decode()
    assert not any(str(each) in stored for each in hashes)
    single = wg.certify_single(net, x[order], y[order], loss=NEAR)
    assert single.certificate.method == "held_out" and single.certificate.bound < 0.1
    assert wg.verify(single.certificate, single.net, x[order], y[order])
    for changed in (y, 2 * y):
        with pytest.raises(ValueError, match="overlap"):
            wg.certify_held_out(single.net, x, changed, loss=NEAR, fresh=True)


def test_a_converted_regression_keeps_its_one_output():
    x, y = regression()
    for options in ({"seen": (x[:500], y[:500])}, {"seen": None, "loss": NEAR}):
        net = wg.stochastic(first(1), **options)
        wg.fit(net, DataLoader(TensorDataset(x, y), 100), loss=NEAR, **QUIET)
        assert net.out_features == 1 and wg.certify(net, x, y, loss=NEAR, passes=8).bound < 0.1
    with pytest.raises(ValueError, match="keeps one output if it is given the loss"):
        wg.certify(wg.stochastic(first(1), seen=None), x, y, loss=NEAR)
    with pytest.raises(ValueError, match=r"not the same function|closing|last"):
        wg.stochastic(nn.Sequential(first(1), nn.Sigmoid()), seen=(x, y))


def test_a_regression_has_the_guards():
    x, y = regression(600)
    with pytest.raises(ValueError, match="repeat others"):
        wg.certify_held_out(first(1), x.repeat(3, 1), y.repeat(3), loss=NEAR)
    low = y < y.median()
    with pytest.raises(ValueError, match="split is not random"):
        wg.certify(wg.stochastic(first(1), seen=(x[low], y[low])), x, y, loss=NEAR)


def test_targets_far_from_unit_scale_get_a_warning():
    x, y = regression(200)
    with pytest.warns(wg.TrainingWarning, match="guessing the median"):
        wg.fit(untrained(), x, 1000 + 100 * y, loss=Outside(50), **QUIET)


def test_whole_numbers_are_targets_too():
    x, y = regression()
    counts, loss = y.round().long(), Outside(1)
    cert = wg.certify_held_out(first(1), x, counts, loss=loss)
    assert cert.errors == ((x[:, 0] - counts).abs() >= 1).sum() > 0
    assert cert.bound == pytest.approx(stats.beta.ppf(0.965, cert.errors + 1, 1500 - cert.errors))
    assert wg.verify(cert, first(1), x, counts) and wg.verify(cert, first(1), x, counts.float())


def test_the_error_is_a_cost_and_a_top_one():
    (x, y), net = classes(), untrained(3)
    for loss in (Cost(1 - torch.eye(3)), TopK(1)):
        for certify in (
            lambda **o: wg.certify(net, x, y, seed=0, passes=8, **o),
            lambda **o: wg.certify_held_out(first(3), x, y, by_class=True, **o),
        ):
            ours, plain = certify(loss=loss), certify()
            assert (ours.bound, ours.class_bounds) == (plain.bound, plain.class_bounds)


def test_costs_are_in_their_own_units_by_class_and_by_group():
    x, y = classes()
    costs = torch.tensor(COSTS.matrix)[y, x[:, :3].argmax(1)]
    for groups in (None, torch.arange(len(x)) // 3):
        cert = wg.certify_held_out(first(3), x, y, loss=COSTS, by_class=True, groups=groups)
        mean = costs.mean().item()
        assert cert.empirical_risk == pytest.approx(mean) and mean < cert.bound < 1.6 * mean
        assert all(costs[y == label].mean() < cert.class_bounds[label] for label in range(3))
        assert "mean cost of at most" in cert.guarantee() and "%" not in str(cert).split("%", 1)[1]
        assert wg.verify(cert, first(3), x, y, groups=groups)


@pytest.mark.parametrize("learned", [False, True])
def test_training_on_costs_lowers_them(learned):
    x, y = classes(3000)
    x, costs = x * torch.tensor([1, 1, 1, 0]), []
    for loss in (None, COSTS):
        (wg.learn_prior if learned else wg.fit)(
            net := untrained(3), x, y, loss=loss, lr=0.02, **QUIET
        )
        costs.append(wg.evaluate(net, x, y, loss=COSTS, seed=0))
    assert costs[1] < 0.9 * costs[0]


def test_a_tie_counts_against_the_model():
    x, y = torch.tensor([[1.0, 1, 1 + 1e-7], [3, 2, 2]]), torch.tensor([2, 1])
    for loss, risk in (COSTS, 4.5), (TopK(2), 1), (TopK(3), 0):
        assert wg.certify_held_out(nn.Identity(), x, y, loss=loss).empirical_risk == pytest.approx(
            risk
        )
    assert wg.certify_held_out(nn.Identity(), x, x + 0.5, loss=NEAR).empirical_risk == 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda f, y: (f[:, 0] - y).abs() * 9, "declared to lie from 0 to 1"),
        (lambda f, y: f[:, 0] * math.nan, "gave nan"),
        (lambda f, y: (f - y).sigmoid(), "one value for each row"),
        (lambda f, y: f[:, 0].softmax(0), "rest of its batch"),
    ],
)
def test_a_bad_function_is_refused(trained, function, cause):
    for certify, model in (wg.certify, trained), (wg.certify_held_out, first(1)):
        with pytest.raises(ValueError, match=cause):
            certify(model, *regression(), loss=Bounded(function, "mine"))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda n, x, y: wg.certify(n, x, y, loss=NEAR, method="berry_esseen"), "error alone"),
        (lambda n, x, y: wg.certify(n, x, y), "for a regression, pass loss="),
        (lambda n, x, y: wg.certify(n, x, y, loss=nn.MSELoss()), "use Bounded"),
        (lambda n, x, y: wg.certify(n, x, y / 0, loss=NEAR), "y holds NaN"),
        (lambda n, x, y: wg.certify(n, x, x, loss=NEAR), "each of the 1 outputs"),
        (lambda n, x, y: wg.certify(n, x, y, loss=COSTS), "is for 3 classes"),
        (lambda n, x, y: wg.certify_single(n, x, y, loss=NEAR, by_class=True), "no classes"),
        (lambda n, x, y: wg.fit(n, x, y, loss=SQUARED), "cannot train on Bounded"),
        (lambda n, x, y: wg.fit(n, x, y, loss=NEAR, risk="surrogate"), "error alone"),
        (lambda n, x, y: wg.fit(n, x, y, loss=NEAR, class_weight="balanced"), "no classes"),
        (lambda *_: Cost([[0, -1], [1, 0]]), "zero or more"),
        (lambda *_: Outside(0), "must be positive"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(untrained(), *regression(100))


def test_forgeries_whose_arithmetic_is_right_fail():
    x, y = regression()
    cert = wg.certify_held_out(first(1), x, y, loss=SQUARED)
    flat = [histogram(torch.full((len(x),), cert.errors / len(x)))]
    for fields, loss, cause in [
        ({}, None, "pass it again"),
        ({}, NEAR, "loss was changed"),
        ({}, replace(SQUARED, function=lambda f, y: 0 * y + 2), "risk was changed"),
        ({"details": {}}, SQUARED, "no binomial bound"),
        ({"details": {"histograms": flat}}, SQUARED, "histogram of the losses was changed"),
        ({"loss": {**cert.loss, "name": "other"}}, replace(SQUARED, name="other"), "the loss, "),
    ]:
        forged = replace(cert, **fields)
        forged = replace(forged, **Kind.of("held_out").in_units(forged))
        with pytest.raises(wg.VerificationError, match=cause):
            wg.verify(forged, first(1), x, y, loss=loss)


@pytest.mark.parametrize("count", [1, 20, 100, 100_000])
def test_betting_loses_little_on_losses_of_0_or_1(count):
    for errors in {min(count, each) for each in (0, 1, 3, 5, count // 2, count)}:
        found = betting_bound(histogram((torch.arange(count) < errors).double()), 0.035)
        exact = stats.beta.ppf(0.965, errors + 1, count - errors) if errors < count else 1
        assert exact <= found <= 1.05 * monte_carlo_upper(errors, count, 0.035)


def test_betting_gains_on_means_and_keeps_its_level_exactly():
    """Each loss is 0.1, or rarely 1. The chance of every sample is known."""
    losses = [torch.where(torch.arange(100) < k, 1, 0.1).double() for k in range(101)]
    bounds = np.array([betting_bound(histogram(each), 0.05) for each in losses])
    assert bounds[0] < 0.75 * monte_carlo_upper(10, 100, 0.05)
    for rare in np.geomspace(1e-3, 0.9, 200):
        assert stats.binom.pmf(range(101), 100, rare)[bounds < 0.1 + 0.9 * rare].sum() <= 0.05


def test_stored_certificates_of_costs_and_of_a_rule_verify():
    folder = Path(__file__).parents[1] / "fixtures" / "risks"
    data, rule = (torch.load(folder / n, weights_only=False) for n in ("data.pt", "rule.pickle"))
    assert wg.verify(wg.Certificate.load(folder / "cost.json"), nn.Identity(), *data)
    assert wg.verify(rule.certificate, rule, *data)
