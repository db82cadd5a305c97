"""The last layer's closed form, a low-rank Q, and outputs of any shape."""

import pytest
import torch
from noise_cases import every_use, factor, kronecker
from oracles import Model, closed_form, linearised, relative_error, sampled, uneven_stds
from torch import nn
from torch.nn import functional as F

import widegauss as wg
from widegauss._utils import progress
from widegauss.propagation.covariance import batching, sums


def wide(outputs=70, hidden=40):
    return nn.Sequential(nn.Linear(5, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def low_rank(*arguments, **options):
    return wg.propagate(*arguments, covariance="low_rank", **options)


@pytest.fixture
def no_backward_pass(monkeypatch):
    monkeypatch.setattr(sums.Sums, "compute", lambda *_: pytest.fail("it ran a backward pass"))


LAST_LAYERS = {
    "dense": (lambda: nn.Linear(6, 9), lambda y: y),
    "last_token": (lambda: nn.Linear(6, 30), lambda y: y[:, -1] / 0.7),
    "convolution": (lambda: nn.Conv1d(4, 5, 3, padding=1), lambda y: y.mT),
    "grouped": (lambda: nn.Conv1d(4, 6, 2, groups=2), lambda y: y),
    "transposed": (lambda: nn.ConvTranspose1d(4, 2, 3, 2), lambda y: y),
}


@pytest.mark.parametrize("name", LAST_LAYERS)
@pytest.mark.parametrize("method", ["moments", "linear"])
def test_the_last_layer_needs_no_backward_pass(name, method, device, no_backward_pass):
    make, outputs = LAST_LAYERS[name]
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), make()).to(device, torch.float64)
    x = torch.randn(3, 4, 6, dtype=torch.float64, device=device)
    stds = {key: std for key, std in uneven_stds(model, 0.3).items() if key.startswith("2.")}
    if name == "convolution":
        stds["2.weight"] = kronecker(model[2].weight.detach(), 0.3)
    options = {"outputs": outputs, "covariance": "diagonal", "method": method, "draws": 4}
    M, D, report = wg.propagate(model, x, stds, report=True, **options)
    plain, Q = linearised(model, x, stds, outputs=outputs)
    torch.testing.assert_close((M, D), (plain, Q.diagonal(0, 1, 2).view(plain.shape)))
    assert report.pairs == 4 and report.variance_error.max() < 1e-6


def test_a_dense_last_layer_has_a_diagonal_q_at_any_size(device, no_backward_pass):
    model, x = wide(3000).to(device), torch.randn(2, 5, device=device)
    expected = (0.01 * model[:2](x).square().sum(1, keepdim=True)).expand(2, 3000)
    noise = {"2.weight": 0.1}
    Q = low_rank(model, x, noise, draws=0)[1]
    torch.testing.assert_close(Q, wg.LowRank(x.new_zeros(2, 3000, 32), expected))
    torch.testing.assert_close(closed_form(model, x, noise, covariance="diagonal")[1], expected)
    full = closed_form(model, x, noise, outputs=lambda y: y[:, :50])[1]
    torch.testing.assert_close(full, expected[:, :50].diag_embed())


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.roll(1, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad.roll(-1, 1)


NOT_ONE_ELEMENT_EACH = {
    "centred": lambda y: y - y.mean(1, keepdim=True),
    "repeated": lambda y: y[:, [0, *range(19)]],
    "one_sum": lambda y: torch.cat([y[:, :1] + y[:, 1:2], y[:, 1:]], 1),
    "hidden_path": lambda y: y + Once.apply(y),
    "plain": lambda y: y,
}


@pytest.mark.parametrize("name", NOT_ONE_ELEMENT_EACH)
def test_outputs_that_mix_the_last_layer_are_still_right(name):
    model, x = wide(20, 4).double(), torch.randn(2, 5).double()
    stds, outputs = uneven_stds(model, 1e-8), NOT_ONE_ELEMENT_EACH[name]
    expected = linearised(model, x, stds, outputs=outputs)[1]
    assert relative_error(closed_form(model, x, stds, outputs=outputs)[1], expected) < 1e-6
    D = closed_form(model, x, stds, outputs=outputs, covariance="diagonal")[1]
    assert relative_error(D, expected.diagonal(0, 1, 2)) < 1e-6


def test_the_last_layers_remainder_is_that_of_the_backward_pass(device):
    model, x = wide(20).append(nn.Tanh()).to(device), torch.randn(3, 5, device=device)
    D = closed_form(model, x, 0.3, covariance="diagonal")[1]
    torch.testing.assert_close(D[:, :9], few(model, x, 9).diagonal(0, 1, 2))
    torch.testing.assert_close(closed_form(model, x, 0.3)[1][:, :9, :9], few(model, x, 9))


def few(model, x, count):
    return closed_form(model, x, 0.3, outputs=lambda y: y[:, :count])[1]


@pytest.mark.parametrize("form", [kronecker, factor, lambda _, scale: scale])
@pytest.mark.parametrize("options", [{"method": "linear"}, {"draws": 0}, {}])
def test_a_q_of_lower_rank_is_found_whole(form, options, device, in_one_batch):
    model, x = every_use(device)
    noise = {name: form(p.detach(), 1e-6) for name, p in model.named_parameters()}
    spread = torch.randn(2, 30, dtype=x.dtype, device=device)
    arguments = model, x, noise, 1e-6
    Q = low_rank(*arguments, outputs=lambda y: y @ spread, rank=4, **options)[1]
    assert relative_error(Q.dense(), linearised(*arguments, lambda y: y @ spread)[1]) < 1e-5


def test_a_last_convolution_has_exact_variances_beside_its_factor():
    layer, x = nn.Conv2d(3, 2, 3), torch.randn(2, 3, 9, 9)
    M, Q = low_rank(layer, x, 0.1, rank=8)
    assert Q.factor.shape == (2, 2, 7, 7, 8) and M.shape == Q.diagonal.shape == (2, 2, 7, 7)
    expected = 0.01 * (F.conv2d(x.square(), torch.ones(2, 3, 3, 3)) + 1)
    torch.testing.assert_close(Q.variance, expected)
    assert Q.factor.square().sum() > 0.1 * expected.sum()


def detaches(outputs=70):
    return wide(outputs).insert(1, Model(lambda m, h: h + h.detach()))


def is_random(outputs):
    return wide(outputs).insert(1, Model(lambda m, h: h + 0.1 * torch.randn_like(h)))


def bends(outputs=70, curve=torch.cosh):
    """Its curvature moves the mean, and no rule follows it."""
    bent = Model(lambda m, h: h + curve(h))
    model = nn.Sequential(nn.Linear(5, 40), bent, nn.Linear(40, outputs))
    model[2].weight.data.abs_()
    return model


def is_quadratic():
    """Unlike a cosh, it leaves the linear part right."""
    return bends(curve=lambda h: torch.linalg.vecdot(h[..., None], h[..., None]))


@pytest.mark.parametrize(
    ("make", "std", "options", "way"),
    [
        (wide, 0.05, {}, "closed form"),
        (wide, 0.05, {"draws": 0}, "closed form"),
        (wide, 0.05, {"rank": 4}, "closed form"),
        (is_quadratic, 0.08, {}, "corrected"),
        (bends, 0.08, {}, "draws"),
        (detaches, 0.1, {}, "draws"),
    ],
)
@torch.no_grad()
def test_each_way_is_near_real_draws(make, std, options, way):
    model, x = make(), torch.randn(2, 5)
    stds = {"0.weight": std, f"{len(model) - 1}.weight": std / 10}
    real = sampled(model, x, stds, 0.0, 20_000)
    covariance = torch.stack([each.T.cov() for each in real.unbind(1)])
    M, Q, report = low_rank(model, x, stds, report=True, **options)
    assert set(report.ways) == {way} and report.samples >= options.get("rank", 32)
    assert ((M - real.mean(0)) / real.std(0)).square().mean().sqrt() < 0.1
    assert (Q.variance / real.var(0) - 1).square().mean().sqrt() < 0.08
    if "rank" not in options:
        assert relative_error(Q.dense(), covariance) < 0.15
    torch.distributions.LowRankMultivariateNormal(M, *Q)


@pytest.mark.parametrize("options", [{}, {"draws": 0}, {"method": "linear"}])
@torch.no_grad()
def test_dropout_is_in_the_factor(options):
    model, x = nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 50)).eval(), torch.randn(3, 6)
    expected = closed_form(model, x, dropout=True)[1]
    Q = low_rank(model, x, dropout=True, rank=8, **options)[1]
    assert relative_error(Q.dense(), expected) < 1e-3


@torch.no_grad()
def test_noise_below_rounding_is_not_sampled():
    model, x = wide(), torch.randn(2, 5)
    expected = closed_form(model, x, 1e-9, covariance="diagonal")[1]
    assert (low_rank(model, x, 1e-9)[1].variance / expected - 1).square().mean().sqrt() < 0.08


@torch.no_grad()
def test_a_diagonal_of_many_outputs_is_estimated_unless_draws_is_given():
    model, x = wide(1100, 20), torch.randn(1, 5)
    options = {"outputs": lambda y: y.view(1, 11, 100), "covariance": "diagonal", "report": True}
    _, exact, report = closed_form(model, x, {"0.weight": 0.02, "2.bias": 0.02}, **options)
    assert report.samples == 0
    _, D, report = wg.propagate(model, x, {"0.weight": 0.02, "2.bias": 0.02}, **options)
    assert report.samples > 0 and D.shape == (1, 11, 100)
    assert (D / exact - 1).square().mean().sqrt() < 0.025


def test_few_outputs_are_factored_exactly(device):
    model, x = wide(4).append(nn.Softmax(1)).to(device), torch.randn(3, 5, device=device)
    (M, Q), expected = low_rank(model, x, 0.05), wg.propagate(model, x, 0.05)
    assert Q.factor.shape == (3, 4, 32) and (Q.diagonal > 0).all()
    assert torch.equal(M, expected[0]) and relative_error(Q.dense(), expected[1].detach()) < 1e-4


@torch.no_grad()
def test_masked_outputs_and_a_nan_row_spoil_no_others():
    model, x, stds = wide(70, 8), torch.randn(3, 5), {"0.weight": 0.01}
    expected = closed_form(model, x, stds, covariance="diagonal")[1]
    x[1, 0] = torch.nan
    mask = torch.zeros(70).index_fill(0, torch.tensor([7]), -torch.inf)
    M, Q = low_rank(model, x, stds, outputs=lambda y: y + mask)
    assert Q.variance[1].isnan().all() and M[0, 7] == -torch.inf
    torch.testing.assert_close(Q.variance[::2, 8:], expected[::2, 8:], rtol=0.05, atol=0)


def test_no_noise_and_no_examples():
    model = wide()
    assert low_rank(model, torch.randn(2, 5))[1].variance.max() < 1e-30
    assert low_rank(model, torch.randn(2, 5), 0.0)[1].variance.max() < 1e-30
    assert low_rank(model, torch.randn(0, 5), 0.1)[1].factor.shape == (0, 70, 32)


@pytest.mark.parametrize("options", [{"draws": 0}, {"draws": 4}])
@torch.no_grad()
def test_cutting_the_batch_changes_nothing(options, monkeypatch):
    model, x = wide(20, 6).double(), torch.randn(3, 5).double()
    expected = low_rank(model, x, 0.05, 0.05, rank=4, **options)
    monkeypatch.setattr(batching, "_budget", lambda device: 1)
    torch.testing.assert_close(low_rank(model, x, 0.05, 0.05, rank=4, **options), expected)


@pytest.mark.parametrize(
    ("make", "options", "way"),
    [
        (wide, {"draws": 0}, "closed form"),
        (wide, {"method": "linear"}, "closed form"),
        (wide, {}, "closed form"),
        (bends, {"draws": 32}, "corrected"),
        (is_random, {"draws": 32}, "draws"),
    ],
)
def test_gradients_equal_finite_differences(make, options, way, device):
    model, x = make(12).to(device, torch.float64), torch.randn(2, 5, device=device).double()
    std = x.new_tensor(0.08)

    def moments(x, std):
        noise = {"0.weight": std, f"{len(model) - 1}.weight": std / 10}
        M, Q, report = low_rank(model, x, noise, rank=5, report=True, **options)
        assert set(report.ways) == {way}
        return (M * M.sign().detach()).sum() + (Q.dense() * weights).sum()

    weights, steps = torch.randn(2, 12, 12).to(x), [1e-7 * torch.randn_like(t) for t in (x, std)]
    slopes = torch.autograd.grad(moments(x.requires_grad_(), std.requires_grad_()), (x, std))
    with torch.no_grad():
        plus, minus = (moments(x + s * steps[0], std + s * steps[1]) for s in (1, -1))
    predicted = sum((slope * step).sum() for slope, step in zip(slopes, steps, strict=True))
    torch.testing.assert_close(predicted, (plus - minus) / 2, rtol=1e-4, atol=0)


@torch.no_grad()
def test_a_backward_pass_with_no_derivative_is_left_to_the_draws():
    model = nn.Sequential(nn.Linear(5, 6), Model(lambda m, h: h + Once.apply(h)), nn.Linear(6, 70))
    arguments = model, torch.randn(2, 5), {"0.weight": 0.1}
    _, Q, report = low_rank(*arguments, draws=100, report=True)
    assert set(report.ways) == {"draws"} and "no derivative" in report.obstacle
    assert relative_error(Q.dense(), closed_form(*arguments)[1]) < 0.4


def test_long_work_shows_its_progress(capsys, monkeypatch):
    model, x = wide(), torch.randn(2, 5)
    low_rank(model, x, 0.05)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "PATIENCE", 0)
    low_rank(model, x, 0.05, progress=False)
    assert capsys.readouterr().err == ""
    closed_form(model, x, 0.05, covariance="diagonal")
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) > 2 and lines[-1] == "propagate: closed form 100/100"


def test_the_advice_for_a_q_that_is_too_large_works():
    model, x = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten()), torch.ones(1, 1, 300_000)
    with pytest.raises(MemoryError, match=r'300,000 outputs.*"low_rank" or "diagonal"'):
        wg.propagate(model, x, 0.1)
    D = wg.propagate(model, x, 0.1, covariance="diagonal")[1]
    torch.testing.assert_close(D, torch.full_like(D, 0.02))
    torch.testing.assert_close(low_rank(model, x, 0.1, rank=2)[1].variance, D)


@torch.no_grad()
def test_masked_outputs_do_not_cut_the_samples_short():
    model, x, stds = wide(1000, 200), torch.randn(1, 5), {"0.weight": 0.002, "0.bias": 0.002}
    is_masked = torch.arange(1000) >= 100
    exact = closed_form(model, x, stds, outputs=lambda y: y[:, :100], covariance="diagonal")[1]
    Q = low_rank(model, x, stds, outputs=lambda y: y.masked_fill(is_masked, -1e9), rank=4)[1]
    assert (Q.variance[:, :100] / exact - 1).square().mean().sqrt() < 0.07


def test_masked_outputs_leave_the_last_layer_diagonal(no_backward_pass):
    is_masked = torch.arange(100) % 2 == 0
    arguments = nn.Linear(3, 100), torch.randn(2, 3), 0.1
    Q = low_rank(*arguments, outputs=lambda y: y.masked_fill(is_masked, -1e9), draws=0)[1]
    assert not Q.factor.any() and Q.diagonal[:, 1::2].min() > 0.01


def test_masked_outputs_give_the_draws_no_nan():
    mask = torch.tensor([0, -torch.inf, 0])
    M, Q = wg.propagate(detaches(3), torch.randn(2, 5), 0.1, outputs=lambda y: y + mask, draws=8)
    assert (M[:, 1] == -torch.inf).all() and Q.isfinite().all()


@torch.no_grad()
def test_a_large_dense_layer_is_not_drawn_for_each_sample():
    layer, x, calls = nn.Linear(600, 1000), torch.randn(1, 600), []
    layer.register_forward_hook(lambda *_, add=calls.append: add(None))
    _, Q, report = low_rank(layer, x, 0.01, outputs=lambda y: y - y.mean(), report=True)
    assert len(calls) < 40 and report.samples > 500
    expected = 1e-4 * (x.square().sum() + 1) * (1 - 1 / 1000)
    assert (Q.variance / expected - 1).square().mean().sqrt() < 0.06


def test_up_to_twice_the_rank_the_variances_are_exact():
    model, x = wide(40), torch.randn(2, 5)
    Q, expected = low_rank(model, x, 0.05, draws=0)[1], closed_form(model, x, 0.05)[1].detach()
    torch.testing.assert_close(Q.variance, expected.diagonal(0, 1, 2))
    assert Q.factor.shape == (2, 40, 32) and relative_error(Q.dense(), expected) < 0.05


def test_noise_may_come_from_inference_mode():
    model, x = wide(), torch.randn(2, 5)
    with torch.inference_mode():
        noise = {"0.weight": kronecker(model[0].weight, 0.01)}
        Q = low_rank(model, x, noise, rank=8)[1]
    assert (
        relative_error(Q.variance, closed_form(model, x, noise, covariance="diagonal")[1].detach())
        < 0.1
    )


@pytest.mark.parametrize("method", ["linear", "moments"])
@pytest.mark.parametrize("noisy", [{}, {"1.weight": 1e-7}])
@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": (3, 2), "padding": (0, 2), "groups": 2},
        {"stride": 2, "dilation": 3, "padding": 1},
        {"padding": "same"},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_tangents_of_a_convolution(geometry, noisy, method, device):
    layers = nn.Tanh(), nn.Conv2d(2, 2, (2, 3), **geometry), nn.Flatten(), nn.LazyLinear(2)
    x = torch.randn(2, 2, 7, 8, dtype=torch.float64, device=device)
    model = nn.Sequential(*layers, nn.Linear(2, 9)).to(x)
    model(x)
    Q = low_rank(model, x, noisy, 1e-7, rank=4, method=method, draws=0)[1]
    assert relative_error(Q.dense(), linearised(model, x, noisy, 1e-7)[1]) < 1e-5
