"""A threshold that keeps a rate under a level."""

import json
import pickle
import re
from dataclasses import replace

import onnxruntime
import pytest
import torch
from scipy import stats
from torch import nn

import widegauss as wg
from widegauss.certificates.kind import Kind
from widegauss.certificates.kinds.threshold import RATES

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::widegauss.RedrawWarning")
every_rate = pytest.mark.parametrize("rate", RATES)


def sample(rows=2000, classes=3, seed=0):
    """The inputs are the true logits."""
    random = torch.Generator().manual_seed(seed)
    x = 3 * torch.randn(rows, classes, generator=random)
    return x, x.softmax(1).multinomial(1, generator=random)[:, 0]


def measured(rate, decided, y):
    wrong = {
        "false_positive": decided[y != 1] == 1,
        "false_negative": decided[y == 1] == 0,
        "false_discovery": y[decided == 1] != 1,
        "selective_error": (decided != y)[decided >= 0],
    }
    return wrong[rate].double().mean().item()


@every_rate
@pytest.mark.parametrize("classes", [2, 3])
def test_the_rate_holds_on_new_rows_and_is_not_far_below(rate, classes, tmp_path):
    x, y = sample(5000, classes)
    rule = wg.certify_threshold(nn.Identity(), x, y, rate, at_most=0.05)
    cert, (new, labels) = rule.certificate, sample(100_000, classes, seed=1)
    assert (
        rule.net(new).dtype == torch.int64 and 0.02 < measured(rate, rule.net(new), labels) < 0.05
    )
    assert cert.bound == 0.05 and cert.empirical_risk >= measured(rate, rule.net(x), y)
    text = " ".join(str(cert).split())
    assert "at most 5% of the new examples" in text and "chosen beforehand" in text
    assert RATES[rate][1] in text and "baseline" not in text
    cert.save(tmp_path / "cert")
    assert wg.verify(
        wg.Certificate.load(tmp_path / "cert"), pickle.loads(pickle.dumps(rule.net)), x, y
    )


def test_false_positives_are_an_order_statistic():
    x, y = sample()
    rule = wg.certify_threshold(nn.Identity(), x, y, "false_positive", positive=2, prior_choices=4)
    allowed = stats.binom.ppf(0.035 / 4, int((y != 2).sum()), 0.02) - 1
    assert rule.net(x)[y != 2].sum() == allowed == rule.certificate.errors
    assert rule.certificate.details["recall"] == rule.net(x)[y == 2].double().mean().item()


@every_rate
def test_equal_scores_go_to_one_side_even_after_rounding(rate):
    x, y = sample(classes=2)
    x = (x / 2).round()
    rule = wg.certify_threshold(nn.Identity(), x, y, rate, at_most=0.1, assume_independent=True)
    decided = rule.net(x)
    assert torch.equal(decided, rule.net(x * (1 + 1e-7 * torch.randn_like(x).sign())))
    assert measured(rate, decided, y) == rule.certificate.empirical_risk < 0.1


def test_one_output_may_be_a_logit_or_a_probability():
    x, y = sample(classes=2)
    x, model = x.diff(), nn.Sigmoid()
    logit, chance = (
        wg.certify_threshold(m, x, y, "false_positive") for m in (nn.Identity(), model)
    )
    assert torch.equal(logit.net(x), chance.net(x))
    with pytest.raises(ValueError, match="leave the closing sigmoid off"):
        wg.certify_threshold(model, x, y, "selective_error")


@every_rate
def test_it_says_how_many_rows_would_do(rate):
    with pytest.raises(ValueError, match="no threshold") as refusal:
        wg.certify_threshold(nn.Identity(), *sample(100), rate)
    rows = int(re.search(r"about ([\d,]+) rows", str(refusal.value))[1].replace(",", ""))
    most = 20_000 if rate == "false_discovery" else 3000  # 30 flagged rows tell its rate roughly
    assert 100 < rows < most and wg.certify_threshold(nn.Identity(), *sample(3 * rows), rate)


def test_a_useless_score_is_said_to_be_one():
    x, y = sample()
    with pytest.raises(ValueError, match="more rows are unlikely to help"):
        wg.certify_threshold(nn.Identity(), -x, y, "false_discovery")


@pytest.fixture(scope="module")
def single():
    net = wg.WideNet(3, 16, 3, prior_std=0.1)
    x, y = sample()
    rest = wg.learn_prior(net, x / 3, y, epochs=5, lr=0.05, progress=False)
    return wg.certify_single(net, x / 3, y).net, rest


@pytest.mark.parametrize(
    ("rate", "name"), [("false_negative", "a.pt2"), ("selective_error", "a.onnx")]
)
@pytest.mark.parametrize("plain", [False, True])
def test_a_rule_is_exported(single, plain, rate, name, tmp_path):
    model, rest = single
    rule = wg.certify_threshold(nn.Tanh() if plain else model, rest, None, rate, at_most=0.1)
    wg.export(rule.net, tmp_path / name)
    x, metadata = sample(50, seed=2)[0] / 3, {"loss": ""}
    if name.endswith("pt2"):
        decided = torch.export.load(tmp_path / name, extra_files=metadata).module()(x)
    else:
        session = onnxruntime.InferenceSession(tmp_path / name)
        decided = session.run(["decisions"], {"x": x.numpy()})[0]
        metadata = session.get_modelmeta().custom_metadata_map
    assert decided.tolist() == rule.net(x).tolist() and json.loads(metadata["loss"])["kind"] == rate
    rule.net.threshold.sub_(1)
    with pytest.raises(ValueError, match="changed since"):
        wg.export(rule.net, tmp_path / name)


def test_it_has_the_guards(single):
    x, y = sample()
    with pytest.raises(ValueError, match="never learned from"):
        wg.certify_threshold(single[0], x / 3, y, "false_positive")
    with pytest.raises(ValueError, match="repeat others"):
        wg.certify_threshold(nn.Identity(), x.repeat(2, 1), y.repeat(2), "false_positive")
    with pytest.raises(TypeError, match="model is stochastic"):
        wg.certify_threshold(single[0].source, x, y, "false_positive")
    with pytest.raises(ValueError, match="positive is 3"):
        wg.certify_threshold(nn.Identity(), x, y, "false_positive", positive=3)


def test_the_rule_keeps_its_own_model():
    (x, y), model = sample(), nn.Sequential(nn.Dropout(), nn.PReLU(init=1.0))
    rule = wg.certify_threshold(model, x, y, "false_positive")
    model[1].weight.data.zero_()
    assert model.training and torch.equal(rule.net.train()(x), rule.net(x))
    assert wg.verify(rule.certificate, rule.net, x, y)


@every_rate
def test_forgeries_fail(rate):
    x, y = sample()
    rule = wg.certify_threshold(nn.Identity(), x, y, rate, at_most=0.05)
    cert = rule.certificate
    for fields, cause in [
        ({"errors": 0}, "counts were changed"),
        ({"draws": 2 * cert.draws}, "counts were changed"),
        ({"details": {**cert.details, RATES[rate][1]: 1.0}}, "was changed"),
        ({"details": {**cert.details, "threshold": 0.0}}, "rule was changed"),
    ]:
        forged = replace(cert, **fields)
        forged = replace(forged, **Kind.of("threshold").derived(forged))
        with pytest.raises(wg.VerificationError, match=cause):
            wg.verify(forged, rule.net, x, y)
    with pytest.raises(wg.VerificationError, match="do not show a rate under"):
        wg.verify(replace(cert, loss={**cert.loss, "at_most": 0.01}, bound=0.01), rule.net, x, y)


def test_the_rule_computes_as_it_was_certified(single):
    rule = wg.certify_threshold(*single, None, "false_positive", at_most=0.1)
    x = sample(20_000, seed=3)[0] / 3
    expected = rule.net(x)
    with torch.autocast("cpu"):
        assert torch.equal(rule.net(x), expected)
    with pytest.raises(ValueError, match="NaN"):
        rule.net(x * torch.nan)
