import pytest
import torch
from scipy.stats import ks_2samp
from tasks import blobs, small_cnn
from torch import nn
from torch.nn import functional

import widegauss as wg


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.wide, self.last = nn.Linear(6, 6), nn.Linear(6, 20), nn.Linear(20, 3)

    def forward(self, x):
        x = x + self.inner(x).tanh()
        return functional.log_softmax(self.last(functional.relu(self.wide(x))), dim=1)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.last = nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x):
        x = self.inner(x)
        return self.last(self.inner(x) if x.sum() > 0 else x)


def twice():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), nn.Linear(6, 3))


def on_tokens():
    return nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 2), nn.Flatten(), nn.Linear(6, 3))


MODULES = [
    (small_cnn, None, True),
    (Residual, None, True),
    (Branching, "last", False),
    (twice, None, False),
    (on_tokens, None, False),
]


@pytest.mark.parametrize(("make", "head", "wide"), MODULES)
def test_conversion_keeps_the_function_and_leaves_the_module_alone(make, head, wide):
    module, x = make(), blobs(5)[0]
    net = wg.stochastic(module, seen=None, prior_std=1e-6, head=head)
    assert net.kl() == 0 and (net.head.hidden is not None) == wide
    assert module.training and all(p.requires_grad for p in module.parameters())
    torch.testing.assert_close(
        net(x)[0].log_softmax(1), module.eval()(x).log_softmax(1), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("make", "head"), [case[:2] for case in MODULES])
def test_draws_follow_the_law_of_drawing_every_weight(make, head):
    """Drawing a layer's outputs in place of its weights would fail for reuse and for tokens."""
    torch.manual_seed(1)
    net, x, count = wg.stochastic(make(), seen=None, prior_std=1.5, head=head), blobs(1)[0], 1500
    with torch.no_grad():
        output, hidden = net.head.output, net.head.hidden
        layers = [net.body, *([hidden, net.head.activation] if hidden else []), output]
        slow = []
        for _ in range(count):
            value = x
            for layer in layers:
                value = layer(value)
            slow.append(value[0])
    ours = net.sample(x.expand(count // 4, -1), draws=4, seed=0).flatten(0, 1)
    assert len(ours.unique(dim=0)) == count
    assert all(ks_2samp(ours[:, i], torch.stack(slow)[:, i]).pvalue > 1e-4 for i in range(3))


@pytest.mark.parametrize("reuse", ["tokens", "twice"])
def test_one_example_meets_one_set_of_weights(reuse):
    """The difference of two uses of a layer is 0 only if both see the same draw."""

    class Difference(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 6)

        def forward(self, x):
            if reuse == "twice":
                return self.layer(x) - self.layer(x)
            return self.layer(torch.stack([x, x], 1)).diff(dim=1)[:, 0]

    net = wg.stochastic(Difference(), seen=None, prior_std=1, head=wg.nn.GaussianHead(6, 8, 2))
    assert net.sample(blobs(9)[0], draws=5).abs().max() < 1e-5


def test_trains_and_certifies_without_moving_what_is_frozen(device):
    x, y = blobs(3000)
    net = wg.stochastic(small_cnn(), seen=None, prior_std=0.3).to(device)
    norm = net.body[2]
    wg.fit(net.train(), x, y, epochs=3, lr=0.05, batch_size=100, progress=False)
    assert torch.equal(norm.running_mean.cpu(), torch.zeros(4)) and torch.equal(
        norm.weight.cpu(), torch.ones(4)
    )
    parts = [wg.kl(part).item() for part in (net.body[1], net.body[5], net.head)]
    cert = wg.certify(net, x, y, passes=1)
    assert min(parts) > 0 and cert.kl == pytest.approx(sum(parts), rel=1e-5)
    assert cert.empirical_risk < 0.4 and cert.bound < 1
    with pytest.raises(ValueError, match="stochastic layers below"):
        wg.certify(net, x, y, method="berry_esseen")


def test_a_frozen_backbone_costs_no_kl():
    x, y = blobs()
    net = wg.stochastic(small_cnn()[:5], seen=None, freeze=True, head=wg.nn.GaussianHead(48, 64, 3))
    wg.fit(net, x, y, epochs=2, progress=False)
    assert net.kl() == wg.kl(net.head) > 0
    assert wg.certify(net, x, y, method="berry_esseen").draws == 0


def test_a_network_built_by_hand(tmp_path):
    x, y = blobs()
    net = nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)),
        wg.nn.GaussianConv2d(1, 4, 2, prior_std=0.1, seed=1),
        nn.Flatten(),
        wg.nn.GaussianLinear(8, 8, prior_std=0.1, seed=2),
        wg.nn.GaussianHead(8, 32, 3),
    )
    wg.fit(net, x, y, epochs=2, progress=False)
    cert = wg.certify(net, x, y, passes=4)
    assert cert.kl == pytest.approx(wg.kl(net).item(), rel=1e-5)
    wg.save(net, tmp_path / "net")
    assert wg.verify(cert, wg.load(tmp_path / "net"), x, y)


def test_own_classes_load_into_a_twin(tmp_path):
    x, y = blobs()
    net = wg.stochastic(Residual(), seen=(x[:100], y[:100]))
    wg.fit(net, x, y, epochs=1, progress=False)
    cert = wg.certify(net, x, y, passes=4)
    wg.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match="into="):
        wg.load(tmp_path / "net")
    twin = wg.load(tmp_path / "net", into=wg.stochastic(Residual(), seen=None))
    assert cert.examples == 200 and wg.verify(cert, twin, x, y)
    with pytest.raises(ValueError, match="other layers"):
        wg.load(tmp_path / "net", into=wg.stochastic(small_cnn(), seen=None))


def test_bad_conversions():
    with pytest.raises(TypeError, match="seen"):
        wg.stochastic(small_cnn())
    with pytest.raises(ValueError, match=r"does not end in an nn\.Linear"):
        wg.stochastic(small_cnn()[:5], seen=None)
    with pytest.raises(ValueError, match="cannot trace"):
        wg.stochastic(Branching(), seen=None)
    with pytest.raises(ValueError, match="Did you mean 'inner'"):
        wg.stochastic(Residual(), seen=None, freeze=["iner"])
    with pytest.raises(ValueError, match="no Gaussian layer"):
        wg.kl(small_cnn())
