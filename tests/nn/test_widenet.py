import copy

import numpy as np
import pytest
import torch
from tasks import blobs, every_weight_outputs, trained

import widegauss as wg
from widegauss.features import Affine, FeatureMap


def test_starts_at_a_standard_normal_prior():
    net = wg.WideNet(100, 400, 10)
    mean0, std0, mean1, std1 = (t.detach() for t in net.weights())
    assert net.kl() == 0
    assert (float(std0), float(std1)) == pytest.approx((1 / 10, 1 / 20))
    for unit_scale in (mean0 * 10, mean1 * 20):
        assert abs(unit_scale.mean()) < 0.05 and abs(unit_scale.std() - 1) < 0.05


def test_prior_depends_on_the_seed_alone(monkeypatch):
    first = wg.WideNet(5, 7, 3, seed=1, bias=True)
    torch.manual_seed(99)
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    torch.testing.assert_close(
        wg.WideNet(5, 7, 3, seed=1, bias=True).state_dict(), first.state_dict()
    )
    assert not torch.allclose(wg.WideNet(5, 7, 3, seed=2).weights()[0], first.weights()[0])


@pytest.mark.parametrize("options", [{}, {"bias": True, "learn_std": True}])
def test_is_network_moments_of_its_weights(options, device):
    net, x, _ = trained(device=device, **options)
    x = x.to(device)
    torch.testing.assert_close(
        net(x), wg.network_moments(x, *net.weights(), **net.biases()), rtol=0, atol=0
    )
    torch.testing.assert_close(net(net.prepare(x), prepared=True), net(x))


def test_kl_sums_every_weight():
    net, *_ = trained(bias=True, learn_std=True, prior_std=(0.5, 2.0))
    normal = torch.distributions.Normal
    tensors = [module for module in net.modules() if isinstance(module, wg.nn.Gaussian)]
    expected = sum(
        torch.distributions.kl_divergence(
            normal(t.mean.double(), t.std.double()),
            normal(t.prior_mean.double(), t.prior_std.double()),
        ).sum()
        for t in tensors
    )
    assert len(tensors) == 4 and all(t.log_std_ratio.abs().max() > 0 for t in tensors)
    torch.testing.assert_close(net.kl(torch.float64), expected)
    torch.testing.assert_close(wg.kl(net), expected.float())


def test_copies_and_casts_keep_the_prior(device):
    net, x, y = trained(bias=True, learn_std=True)
    other = wg.WideNet(6, 48, 3, bias=True, learn_std=True, seed=5)
    other.load_state_dict(net.state_dict())
    for twin in (
        copy.deepcopy(net),
        copy.deepcopy(net).double(),
        copy.deepcopy(net).to(device),
        other,
    ):
        assert wg.certify(twin, x, y, passes=1, seed=0).kl == pytest.approx(
            net.kl().item(), rel=1e-5
        )


@pytest.mark.parametrize("activation", [*wg.ACTIVATIONS, wg.LeakyReLU(-0.5)])
def test_samples_match_networks_with_every_weight_drawn(activation, device):
    """At width 3 the output is far from Gaussian, so this tests the law and not two moments."""
    from scipy.stats import ks_2samp

    net = wg.WideNet(6, 3, 3, activation=activation, bias=True, prior_std=(0.7, 0.4)).to(device)
    x = blobs(2)[0]
    ours, slow = net.sample(x, draws=20_000, seed=1).cpu(), every_weight_outputs(net, x, 20_000)
    for row in range(2):
        for contrast in torch.tensor([[1.0, 0, 0], [1, -1, 0], [0, 1, -1]]):
            assert ks_2samp(ours[row] @ contrast, slow[:, row] @ contrast.double()).pvalue > 1e-4


def test_differentiable_samples_have_the_right_moments():
    net, x, _ = trained(bias=True)
    torch.manual_seed(0)
    outputs, (M, Q) = net(x[:1].expand(40_000, -1), sampled=True), net(x[0])
    assert outputs.requires_grad
    torch.testing.assert_close(outputs.mean(0), M, atol=0.04, rtol=0)
    torch.testing.assert_close(outputs.T.cov(), Q, atol=0.08, rtol=0)


def test_equal_rows_get_their_own_draws():
    outputs = wg.WideNet(6, 64, 2).sample(torch.ones(3000, 6), seed=0)  # several batches
    assert len(outputs.unique(dim=0)) == 3000


def test_prediction_rules():
    net, x, y = trained()
    errors = {
        rule: (net.predict(x.numpy(), rule=rule, seed=0) != y).float().mean()
        for rule in ("stochastic", "vote", "mean")
    }
    assert errors["vote"] < errors["stochastic"] < 0.35
    assert torch.equal(net.predict(x, rule="mean"), net(x)[0].argmax(1))
    assert torch.equal(net.predict(x, seed=3), net.sample(x, seed=3).argmax(1))
    assert all(net.predict(x[:0], rule=rule).shape == (0,) for rule in errors)
    with pytest.raises(ValueError, match="rule is 'best'"):
        net.predict(x, rule="best")
    with pytest.raises(ValueError, match="NaN"):
        net.predict(x * np.nan)


def test_images_are_flattened_and_features_applied():
    images = torch.randint(256, (4, 1, 2, 3), dtype=torch.uint8)
    plain, mapped = wg.WideNet(6, 8, 2), wg.WideNet(6, 8, 2, features=FeatureMap(Affine(10, 64)))
    torch.testing.assert_close(mapped(images), plain((images.float() - 10) / 64))
    with pytest.raises(ValueError, match="takes 6 features"):
        plain(torch.ones(4, 7))


def test_compiles_and_exports_whole():
    net, x, _ = trained(bias=True, epochs=1)
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="aot_eager")(x), net(x))
    torch.testing.assert_close(torch.export.export(net, (x,)).module()(x), net(x))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"width": 0}, ValueError, "width is 0"),
        ({"width": 2.5}, TypeError, "width is 2.5"),
        ({"width": 10**13}, MemoryError, "GiB"),
        ({"activation": "tan"}, ValueError, "activation is 'tan'"),
        ({"prior_std": 0}, ValueError, "prior_std is 0"),
        ({"prior_mean_scale": (1, 2, 3)}, ValueError, "one for each of two layers"),
    ],
)
def test_bad_settings(options, error, cause):
    with pytest.raises(error, match=cause):
        wg.WideNet(**{"in_features": 6, "width": 8, "out_features": 2, **options})
