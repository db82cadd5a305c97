"""M and Q under real noise: against `deep_moments`, closed forms, and draws of the model."""

import itertools

import pytest
import torch
from oracles import Model, closed_form, linearised, sampled, uneven_stds
from torch import nn
from torch.nn import functional as F

import widegauss as wg
from widegauss.diagnostics import MomentError, moment_error
from widegauss.propagation import Noisy, register
from widegauss.propagation.trace.rules import registry

pytestmark = pytest.mark.usefixtures("without_gradients")


def randn(*shape, device):
    """The same numbers on each device."""
    return torch.randn(*shape, dtype=torch.float64, device="cpu").to(device)


def x_std(device):
    return torch.tensor([0.5, 1.0, 0.8, 0.6], dtype=torch.float64, device=device)


def mlp(activation, device, sizes=(5, 7, 6, 8, 3)):
    layers = [m for pair in itertools.pairwise(sizes) for m in (nn.Linear(*pair), activation)]
    return nn.Sequential(*layers[:-1]).to(device, torch.float64)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(inplace=True), nn.LeakyReLU(0.3), nn.GELU(), nn.Tanh(), nn.SiLU(), nn.Softplus()],
    ids=str,
)
def test_plain_layers_equal_deep_moments(activation, covariance, device):
    model, x = mlp(activation, device, (5, 7, 6, 8, 20)), randn(4, 5, device=device)
    stds = uneven_stds(model, 0.3)
    layers = [
        (model[i].weight, stds[f"{i}.weight"], model[i].bias, stds[f"{i}.bias"])
        for i in (0, 2, 4, 6)
    ]
    torch.testing.assert_close(
        closed_form(model, x, stds, covariance=covariance),
        wg.reference.deep_moments(x, layers, activation, covariance),
        rtol=1e-10,
        atol=1e-12,
    )


def test_float32_agrees_with_float64(device, in_one_batch):
    model = nn.Sequential(
        *(nn.Conv2d(2, 48, 3), nn.BatchNorm2d(48), nn.ReLU(), nn.Conv2d(48, 24, 3), nn.GELU()),
        *(nn.Flatten(2), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        *(nn.Flatten(), nn.Linear(96, 3)),
    )
    x = randn(4, 2, 6, 6, device=device)
    exact = closed_form(model.to(device, torch.float64).eval(), x, 0.05, 0.1)
    rounded = closed_form(model.float(), x.float(), 0.05, 0.1)
    for found, expected in zip(rounded, exact, strict=True):
        assert found.dtype == torch.float32 and found.device == x.device
        assert (found - expected).norm() < (1e-5 if x.is_cpu else 5e-3) * expected.norm()  # TF32


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(6, 8, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32, 3)),
    )


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(("weight_std", "input_std"), [(0.05, 0.0), (0.0, 0.7)])
@pytest.mark.parametrize("make", [lenet, transformer])
def test_it_is_nearer_to_draws_than_linearisation(make, weight_std, input_std, device):
    model, x = make().to(device, torch.float64), randn(3, 1, 8, 8, device=device)
    stds = uneven_stds(model, weight_std)
    draws = sampled(model, x, stds, input_std, 4000)
    ours = MomentError.of(*closed_form(model, x, stds, input_std), draws)
    with torch.enable_grad():
        rival = MomentError.of(*linearised(model, x, stds, input_std), draws)
    assert 0.85 < ours.variance_ratio < 1.15
    assert ours.mean < rival.mean + ours.mean_floor and ours.mean < 0.1
    assert ours.covariance < rival.covariance + ours.floor and ours.covariance < 0.15


def product(x):
    return x[:, :2] * x[:, 2:]


def overwritten(x):
    y = x * 1
    y[:, 1:3].mul_(3)
    y[:, 0] = 0.5
    return y.t().contiguous().t()


def images(function):
    return lambda x: function(x.view(len(x), 1, 2, 2)).flatten(1)


# With independent inputs, each of these has an exact mean and variance.
EXACT = {
    "product": product,
    "square": lambda x: x * x + 1,
    "matmul": lambda x: (x[:, None, :2] @ x[:, 2:, None])[:, 0] @ x.new_ones(1, 2),
    "einsum": lambda x: torch.einsum("bi,bi->b", x[:, :2], x[:, 2:])[:, None],
    "affine": lambda x: 1 - torch.add(x[:, :2], x[:, 2:], alpha=2) / 3,
    "sums": lambda x: torch.cat([x[:, :2].sum(1, True), x.mean(1, True), x.cumsum(1)], 1),
    "indices": lambda x: F.pad(x.flip(1)[:, [0, 0, 3]].repeat(1, 2), (1, 0), value=2.0),
    "overwritten": overwritten,
    "average": images(lambda x: F.avg_pool2d(x, 2, 1, 1, count_include_pad=False)),
    "adaptive": lambda x: F.adaptive_avg_pool1d(x[:, None], 3)[:, 0],
    "convolution": images(lambda x: F.conv_transpose2d(x, x.new_full((1, 1, 2, 2), 0.7))),
    "batch_norm": lambda x: F.batch_norm(x, x.new_ones(4), x.new_full((4,), 0.3)),
    "prelu": lambda x: F.prelu(x, x.new_tensor([0.1, -0.5, 0.3, 2.0])),
    "elu": F.elu,
    "hardswish": lambda x: F.hardswish(2 * x),
    "gelu_by_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_rule_gives_the_mean_and_the_variance_of_draws(name, device):
    """The square after it has the mean e^2 + s, which shows the variance that goes up."""
    x, std = randn(2, 4, device=device), x_std(device)
    function = EXACT[name]
    M, D = closed_form(Model(lambda m, x: function(x)), x, input_std=std, covariance="diagonal")
    second, _ = closed_form(Model(lambda m, x: function(x).square()), x, input_std=std)
    noisy = x + std * randn(200_000, 2, 4, device=device)
    draws = function(noisy.flatten(0, 1)).unflatten(0, (-1, 2))
    assert ((M - draws.mean(0)).abs() <= 0.015 * draws.std(0) + 1e-9).all()
    for variance in D, second - M.square():
        torch.testing.assert_close(variance, draws.var(0), rtol=0.04, atol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(1),
        lambda x: x[:, :2] / (5 + x[:, 2:]),
        lambda x: (5 + x).log(),
        lambda x: x.amax(1, True),
        lambda x: F.max_pool1d(x[:, None], 2)[:, 0],
        lambda x: torch.maximum(x[:, :2], x[:, 2:]),
    ],
)
def test_a_first_order_rule_passes_up_the_linearised_variance(function, device):
    x, std = randn(2, 4, device=device), x_std(device)
    with torch.enable_grad():
        M, Q = linearised(Model(lambda m, x: function(x)), x, {}, std)
    second, _ = closed_form(Model(lambda m, x: function(x).square()), x, input_std=std)
    torch.testing.assert_close(second - M.square(), Q.diagonal(0, 1, 2))


def test_layer_norm_counts_the_noise_in_its_denominator(device):
    model, x = nn.LayerNorm(200).to(device, torch.float64), randn(2, 200, device=device)
    M, D = closed_form(model, x, input_std=1.0, covariance="diagonal")
    draws = model(x + randn(2000, 2, 200, device=device))
    assert (M - draws.mean(0)).norm() < 0.04 * M.norm() < 0.2 * (model(x) - draws.mean(0)).norm()
    assert float(D.mean() / draws.var(0).mean()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.2), nn.Dropout(0.2, True), nn.Dropout1d(0.2)], ids=str
)
def test_dropout_before_a_dense_layer_is_exact(layer, training, device, in_one_batch):
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(6, 3)).to(device, torch.float64)
    x, weight = randn(2, 2, 3, device=device), model[2].weight
    M, Q = closed_form(model.train(training), x, input_std=0.5, dropout=True)
    terms = weight.view(3, 2, 3) * x[:, None]
    terms = terms.sum(3) if isinstance(layer, nn.Dropout1d) else terms.flatten(2)
    torch.testing.assert_close(M, model.eval()(x))
    torch.testing.assert_close(Q, 0.25 * terms @ terms.mT + 0.5**2 / 0.8 * weight @ weight.T)


def test_dropout_in_attention_agrees_with_draws(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True, norm_first=True)
    layer.dropout.p = layer.dropout1.p = layer.dropout2.p = 0.0
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(32, 3)).to(device, torch.float64)
    x = randn(2, 4, 8, device=device)
    moments = closed_form(model.eval(), x, dropout=True)
    draws = model.train()(x.repeat(4000, 1, 1)).view(4000, 2, 3)
    assert MomentError.of(*moments, draws).covariance < 0.08


def test_a_user_can_register_a_rule(device, monkeypatch):
    monkeypatch.setitem(registry.RULES, torch.sinh, None)  # so that it is removed afterwards

    @register(torch.sinh)
    def sinh(function, x):
        s, growth = x.variance, (x.variance / 2).exp()
        variance = ((2 * s).exp() * (2 * x.fixed).cosh() - 1) / 2 - (growth * x.fixed.sinh()) ** 2
        return Noisy(
            growth * x.mean.sinh(), variance, variance - s * (growth * x.fixed.cosh()) ** 2
        )

    model, x = Model(lambda m, x: torch.sinh(x)), randn(2, 3, device=device)
    draws = (x + 0.7 * randn(200_000, 2, 3, device=device)).sinh()
    error = MomentError.of(*closed_form(model, x, input_std=0.7), draws)
    assert error.mean < 0.01 and error.covariance < 0.03


def test_moment_error_is_at_its_floor_where_the_moments_are_exact(device):
    model, x = mlp(nn.ReLU(), device, (5, 30, 6)), randn(12, 5, device=device)
    state = torch.get_rng_state()
    report = moment_error(model, x, 0.3, draws=500, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert report == moment_error(model, x, 0.3, draws=500, seed=1)
    assert 0.6 < report.covariance / report.floor < 1.4 and report.mean < 2 * report.mean_floor
    assert report.variance_ratio == pytest.approx(1, abs=0.07)


def test_moment_error_shows_a_failure_and_draws_dropout(device):
    x = 0.1 * randn(4, 2, device=device)
    absolute = Model(lambda m, x: x.relu() + (-x).relu())  # its two terms are not independent
    draws = absolute(x + randn(500, 4, 2, device=device))
    report = MomentError.of(*closed_form(absolute, x, input_std=1.0), draws)
    assert report.variance_ratio < 0.6 and report.covariance > 3 * report.floor
    report = moment_error(nn.Dropout(0.3).eval(), x, dropout=True, draws=500, seed=0)
    assert report.covariance < 2 * report.floor
    with pytest.raises(ValueError, match="the same in every draw"):
        moment_error(absolute, x, draws=10)


def test_the_floor_is_that_of_gaussian_draws():
    """For q standard normals, the sample covariance's relative error is sqrt((q + 1) / n)."""
    error = MomentError.of(
        torch.zeros(50, 8), torch.eye(8).expand(50, 8, 8), torch.randn(900, 50, 8)
    )
    expected = [0.1, 0.1, 1 / 30, 1]
    found = [error.floor, error.covariance, error.mean, error.variance_ratio]
    assert found == pytest.approx(expected, rel=0.08)
