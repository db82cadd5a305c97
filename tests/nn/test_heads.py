"""Several hidden layers, activations of the user's, and what goes into and out of a head."""

import functools
import math

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from tasks import blobs, trained
from torch import nn

import widegauss as wg

pytestmark = pytest.mark.filterwarnings("ignore::widegauss.TrainingWarning")
X, Y = blobs()


def with_every_weight_drawn(net, x, draws):
    generator, value = torch.Generator().manual_seed(0), x.expand(draws, -1)[..., None]
    for i, layer in enumerate(net.layers()):
        weight, bias = (
            mean + std * torch.randn(draws, *mean.shape, generator=generator)
            for mean, std in (layer[:2], layer[2:])
        )
        value = weight @ (net.head.activation(value) if i else value) + bias[..., None]
    return value[..., 0].detach()


@pytest.mark.parametrize(
    ("widths", "activation"),
    [([3, 2], "relu"), ([2, 4, 3], "sin"), ([3], nn.ELU()), ([3, 3], nn.Mish())],
)
def test_draws_are_the_real_networks(widths, activation):
    net = wg.WideNet(6, widths, 3, activation=activation, bias=True, prior_std=0.7)
    slow, many = with_every_weight_drawn(net, X[0], 8000), X[:1].expand(2000, -1)
    torch.manual_seed(0)
    for ours in (net.sample(many, draws=4, seed=0).flatten(0, 1), net(many, sampled=True).detach()):
        for contrast in torch.tensor([[1.0, 0, 0], [1, -1, 0]]):
            assert ks_2samp(ours @ contrast, slow @ contrast).pvalue > 1e-4


def test_several_hidden_layers_train_save_and_certify(tmp_path, device):
    net, x, y = trained([48, 32], epochs=8, bias=True, prior_std=[0.3, 0.2, 0.5], device=device)
    assert [float(layer.weight.prior_std) for layer in net.head.layers] == pytest.approx(
        [0.3, 0.2, 0.5]
    )
    torch.testing.assert_close(net(x.to(device)), wg.deep_moments(x.to(device), net.layers()))
    cert = wg.certify(net, x, y, passes=20)
    wg.save(net, tmp_path / "net")
    twin = wg.load(tmp_path / "net")
    assert cert.empirical_risk < 0.2 and twin.width == [48, 32] and wg.verify(cert, twin, x, y)
    assert all(wg.kl(layer) > 0 for layer in net.head.layers)
    single = wg.certify_single(net, x, y, candidates=4)
    assert single.certificate.empirical_risk < 0.2 and wg.verify(
        single.certificate, single.net, x, y
    )
    with pytest.raises(ValueError, match="independent hidden units"):
        wg.certify(net, x, y, method="berry_esseen")


def test_each_layer_has_its_own_prior_and_a_list_of_one_is_the_plain_network():
    means = [layer.weight.prior_mean for layer in wg.WideNet(8, [8, 8, 8], 8).head.layers]
    assert len(torch.cat(means).unique()) == 4 * 64
    torch.testing.assert_close(wg.WideNet(6, [8], 3).state_dict(), wg.WideNet(6, 8, 3).state_dict())
    for width, cause in (([], "empty list"), ([8, 0], r"width\[1\] is 0")):
        with pytest.raises(ValueError, match=cause):
            wg.WideNet(6, width, 3)


@pytest.mark.parametrize("width", [8, [8, 8]])
def test_a_seed_for_each_row_gives_the_draws_that_it_gets_alone(width):
    net, seeds = wg.WideNet(6, width, 3).double(), torch.tensor([5, -7, 2**62, 5])
    alone = [net.sample(row[None], draws=6, seed=seed) for row, seed in zip(X, seeds, strict=False)]
    torch.testing.assert_close(net.sample(X[:4], draws=6, seed=seeds), torch.cat(alone))


def test_a_modules_parameters_are_frozen_sealed_and_saved(tmp_path):
    def make(slope):
        return wg.WideNet(6, 16, 3, activation=nn.PReLU(init=slope))

    net = make(0.3)
    wg.fit(net, X, Y, epochs=1, progress=False)
    cert = wg.certify(net, X, Y, passes=4)
    wg.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match="into="):
        wg.load(tmp_path / "net")
    twin = wg.load(tmp_path / "net", into=make(0.9))
    assert twin.head.custom.weight == 0.3 and wg.verify(cert, twin, X, Y)
    with pytest.raises(ValueError, match="quadrature"):
        wg.certify(net, X, Y, method="berry_esseen")
    net.head.custom.weight.data += 0.1
    with pytest.raises(ValueError, match="KL infinite"):
        wg.certify(net, X, Y, passes=4)


SLOPE = torch.tensor(0.3)
FREQUENCY, LIMITS, GAINS = 3.0, (-1, np.float32(2)), [0.5]


def adapting(scale=1.0):
    def activation(y):
        nonlocal scale
        scale += 1e-9 * float(y.std())
        return y / scale

    return activation


@pytest.mark.parametrize(
    ("activation", "cause"),
    [
        (lambda y: y * torch.tanh(y) * math.pi, None),
        (functools.partial(nn.functional.elu, alpha=0.5), None),
        (torch.atan, None),
        (lambda y: torch.sin(FREQUENCY * y), None),
        (lambda y: y.clamp(*LIMITS), None),
        (lambda y: y * GAINS[0], "cannot be sealed"),
        (adapting(), "cannot be sealed"),
        (lambda y: y * SLOPE, "cannot be sealed"),
        (lambda y, slope=SLOPE: y * slope, "cannot be sealed"),
        (functools.partial(torch.mul, SLOPE), "cannot be sealed"),
        (SLOPE.mul, "cannot be sealed"),
        (lambda y: y - y.mean(), "rest of its batch"),
    ],
)
def test_a_callable_is_certified_only_if_it_can_be_sealed(activation, cause):
    net = wg.WideNet(6, 8, 3, activation=activation)
    if cause is None:
        assert wg.certify(net, X, Y, passes=1, seed=0).draws == 300
    else:
        with pytest.raises(ValueError, match=cause):
            wg.certify(net, X, Y, passes=1)


@pytest.mark.parametrize("activation", wg.ACTIVATIONS)
def test_every_activation_has_every_certificate(activation):
    net, x, y = trained(256, classes=2, epochs=2, activation=activation)
    drawn, exact = wg.certify(net, x, y, passes=40), wg.certify(net, x, y, method="berry_esseen")
    assert exact.empirical_risk == pytest.approx(drawn.empirical_risk, abs=0.025)
    assert wg.certify_single(net, x, y, candidates=4).certificate.empirical_risk < 0.5


@pytest.mark.parametrize(
    "make",
    [
        lambda: wg.WideNet(6, 8, 3),
        lambda: wg.stochastic(
            nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)), seen=None
        ),
    ],
)
def test_a_vector_for_each_position_is_refused_by_name(make):
    net, x = make(), X.reshape(100, 3, 6)
    assert net(x)[0].shape == (100, 3, 3)
    for call in (wg.certify, wg.certify_single, wg.evaluate, wg.fit):
        with pytest.raises(ValueError, match=r"\[B, T, "):
            call(net, x, Y[:100])
    for call in (net.sample, net.predict):
        with pytest.raises(ValueError, match=r"\[B, T, d\]"):
            call(x)


@pytest.mark.parametrize("rule", ["stochastic", "vote", "mean"])
def test_nan_is_never_class_zero(rule):
    net = wg.WideNet(6, 8, 3)
    for x in (X * math.nan, X * 1e30):
        with pytest.raises(ValueError, match="NaN"):
            net.predict(x, rule=rule)
    net.head.output.weight.mean.data[1, 0] = math.nan
    with pytest.raises(ValueError, match="outputs hold NaN"):
        net.predict(X, rule=rule)


def test_learned_deviations_do_not_depend_on_a_float32_exp(monkeypatch):
    net, x, y = trained(2048, classes=2, epochs=1, learn_std=True)
    cert, exp = wg.certify(net, x, y, method="berry_esseen"), torch.Tensor.exp

    def another_devices(t):
        return exp(t).nextafter(t + 9) if t.dtype == torch.float32 else exp(t)

    monkeypatch.setattr(torch.Tensor, "exp", another_devices)
    assert wg.certify(net, x, y, method="berry_esseen") == cert and wg.verify(cert, net, x, y)
