"""The default of `propagate`: draws that keep, correct or replace the closed form."""

import pytest
import torch
from oracles import Model, closed_form, gradient_times, linearised, sampled, uneven_stds
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import widegauss as wg
from widegauss.diagnostics import MomentError


def of(function):
    return Model(lambda m, x: function(x))


def errors(function, x, std, count=20_000, **options):
    """Against `count` draws of a `function` that treats each row alone."""
    M, Q, report = wg.propagate(of(function), x, input_std=std, report=True, **options)
    noisy = x + std * torch.randn(count, *x.shape, device=x.device)
    return MomentError.of(M, Q, function(noisy.flatten(0, 1)).unflatten(0, (-1, len(x)))), report


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()], ids=str)
def test_an_exact_closed_form_stays_exact(activation, seed, device):
    model = nn.Sequential(nn.Linear(4, 9), activation, nn.Linear(9, 3)).to(device)
    x = torch.randn(6, 4, device=device)
    M, Q, report = wg.propagate(model, x, 0.7, seed=seed, report=True)
    assert report.pairs >= 32 and set(report.ways) == {"closed form"}
    torch.testing.assert_close((M, Q), closed_form(model, x, 0.7))


@pytest.mark.parametrize("std", [1e-9, 1e-7, 1e-5, 1e-2])
def test_weak_noise_takes_four_pairs_even_below_rounding(std, device):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.GELU(), nn.Linear(3, 3))
    model = model.extend([nn.Flatten(), nn.Linear(9, 2)]).to(device).eval()
    *_, report = wg.propagate(model, torch.randn(3, 2, 4, device=device), std, std, report=True)
    assert report.pairs == 4 and report.ways == ("closed form",) * 3


def stores_a_detached_value(x):
    out = x.new_zeros(x.shape)
    out[:, 0] = x.detach()[:, 0]
    return out + x


def experts(x):
    out = torch.zeros_like(x)
    for number, expert in enumerate([torch.tanh, torch.neg, torch.exp]):
        (rows,) = torch.where(x.argmax(1) == number)
        out.index_add_(0, rows, expert(x[rows]))
    return out


BEYOND_THE_CLOSED_FORM = {
    "detach": stores_a_detached_value,
    "numpy": lambda x: x.new_tensor(x.detach().cpu().numpy()),
    "round": lambda x: (3 * x).round(),
    "floor_": lambda x: (3 * x).floor_(),
    "comparison": lambda x: (x > 0).float(),
    "backward": gradient_times(0.5),
    "two_activations": lambda x: x.relu() + (-x).relu(),
    "softmax": lambda x: (6 * x).softmax(1),
    "torch_func": lambda x: torch.func.grad(lambda y: y.sin().square().sum())(x),
    "experts": experts,
    "out": lambda x: torch.tanh(x, out=torch.empty_like(x)),
    "checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
    "distribution": lambda x: torch.distributions.Normal(x, 1 + x.sigmoid()).log_prob(x.flip(1)),
    "heavy_tails": lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x.flip(1)),
    "own_noise": lambda x: torch.distributions.Normal(x, 1.0).rsample() + torch.rand_like(x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", BEYOND_THE_CLOSED_FORM)
def test_the_answer_is_that_of_real_draws(name, device):
    x, count = 0.2 * torch.randn(6, 3, device=device), 10**6 if name == "heavy_tails" else 20_000
    error, _ = errors(BEYOND_THE_CLOSED_FORM[name], x, 0.5, count)
    assert error.mean < 0.15 and 0.85 < error.variance_ratio < 1.15


def test_a_fault_in_one_small_output_of_one_example_is_found(device):
    x = torch.randn(20, 4, device=device)
    faulty = torch.zeros_like(x, dtype=torch.bool)
    faulty[7, 2], scale = True, x.new_tensor([1, 1, 0.01, 1])
    model = of(lambda x: scale * torch.where(faulty, gradient_times(0.5)(x), x))
    _, D, report = wg.propagate(model, x, input_std=1.0, covariance="diagonal", report=True)
    assert report.ways == ("closed form",) * 7 + ("draws",) + ("closed form",) * 12
    torch.testing.assert_close(D / scale**2, torch.ones_like(D), rtol=0.15, atol=0)


def test_a_few_pairs_refute_a_closed_form_that_is_far_too_large(device):
    error, report = errors(
        lambda x: (9 * x).softmax(1), torch.zeros(4, 2, device=device), 0.5, draws=32
    )
    assert set(report.ways) == {"draws"} and 0.8 < error.variance_ratio < 1.2


def test_the_reported_errors_have_the_size_of_the_real_ones(device):
    x = torch.zeros(100, 1, device=device)
    error, report = errors(lambda x: (3 * x).round().abs(), x, 1.0, draws=256)
    assert set(report.ways) == {"corrected"}
    assert float(report.mean_error.mean()) == pytest.approx(error.mean, rel=0.35)
    assert float(report.variance_error.mean()) == pytest.approx(error.covariance, rel=0.35)


def test_the_seed_fixes_the_result_and_torch_s_generator_is_left_alone(device):
    model, x = of(lambda x: F.dropout(x.round(), 0.3)), torch.randn(2, 3, device=device)
    state = torch.get_rng_state()
    first, again, other = (
        wg.propagate(model, x, None, 1.0, True, draws=8, seed=seed, report=True)
        for seed in (5, 5, 6)
    )
    assert torch.equal(state, torch.get_rng_state()) and first[2].pairs == 8
    assert torch.equal(first[1], again[1]) and not torch.equal(first[1], other[1])
    fresh = [wg.propagate(model, x, None, 1.0, True, draws=8, seed=None)[1] for _ in range(2)]
    assert not torch.equal(*fresh)


@pytest.mark.parametrize(
    ("function", "way"),
    [
        (lambda h: h + h.relu() + (-h).relu(), "corrected"),
        (lambda h: (9 * h).softmax(1), "draws"),
    ],
)
def test_gradients_are_those_of_the_result(function, way, device):
    model = Model(lambda m, x: function(m.a(x)), a=nn.Linear(2, 2, False)).to(device, torch.float64)
    model.a.weight.data.copy_(torch.tensor([[0.6, -0.3], [0.1, 0.5]]))
    x = 0.1 * torch.randn(8, 2, dtype=torch.float64, device=device)
    std = x.new_tensor(0.8)

    def loss():
        M, Q, report = wg.propagate(model, x, std / 9, std, draws=1000, report=True)
        assert way in report.ways
        return M.square().sum() + Q.square().sum()

    tensors = [x.requires_grad_(), std.requires_grad_(), model.a.weight]
    steps, values = [1e-6 * torch.randn_like(tensor) for tensor in tensors], []
    gradients = torch.autograd.grad(loss(), tensors)
    with torch.no_grad():
        for sign in 1, -2:
            for tensor, step in zip(tensors, steps, strict=True):
                tensor += sign * step
            values.append(loss())
    predicted = sum((g * step).sum() for g, step in zip(gradients, steps, strict=True))
    torch.testing.assert_close(predicted, (values[0] - values[1]) / 2, rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_gradients_pass_through_a_reentrant_checkpoint():
    layer, x = nn.Linear(2, 2), torch.randn(3, 2, requires_grad=True)
    model = Model(lambda m, x: checkpoint(m.a, x, use_reentrant=True), a=layer)
    wg.propagate(model, x, 0.1, 0.1, draws=4)[0].sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.detach().sum(0).expand(2, 2))


def test_dropout_with_no_rule_is_drawn(device):
    rnn = nn.GRU(2, 4, 2, dropout=0.4, batch_first=True)
    model, x = Model(lambda m, x: m.rnn(x)[0][:, -1], rnn=rnn), torch.randn(4, 2, 2, device=device)
    M, Q, report = wg.propagate(model.to(device).eval(), x, dropout=True, report=True)
    assert "random numbers" in report.obstacle
    error = MomentError.of(M, Q, model.train()(x.repeat(2000, 1, 1)).view(2000, 4, 4))
    assert error.mean < 0.15 and 0.85 < error.variance_ratio < 1.15


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_part_is_followed_but_its_dropout_is_refused():
    source = nn.Sequential(nn.Linear(2, 9), nn.Dropout(), nn.Tanh(), nn.Linear(9, 2)).eval()
    model, x = nn.Sequential(torch.jit.script(source)), torch.randn(3, 2)
    stds = uneven_stds(source, 1e-3)
    _, Q = wg.propagate(model, x, {f"0.{name}": std for name, std in stds.items()})
    torch.testing.assert_close(Q, linearised(source, x, stds)[1], rtol=1e-3, atol=1e-9)
    with pytest.raises(ValueError, match="dropout inside compiled code"):
        wg.propagate(model, x, dropout=True)


def test_positions_that_share_noisy_weights(device):
    inner = nn.Sequential(nn.Linear(3, 40), nn.ReLU(), nn.Linear(40, 2))
    model = Model(lambda m, x: m.inner(x).mean(1), inner=inner).to(device)
    x, stds = torch.randn(4, 1, 3, device=device).repeat(1, 12, 1), uneven_stds(model, 0.4)
    draws = sampled(model, x, stds, 0.0, 3000)
    assert MomentError.of(*closed_form(model, x, stds), draws).variance_ratio < 0.8
    assert 0.85 < MomentError.of(*wg.propagate(model, x, stds), draws).variance_ratio < 1.15


def test_noise_that_draws_cannot_show_is_refused_where_there_is_no_closed_form():
    model = of(lambda x: torch.from_numpy(x.numpy()))
    with pytest.raises(ValueError, match="too small for draws"):
        wg.propagate(model, torch.ones(2, 2), input_std=1e-9)


def test_masked_logits_do_not_blind_the_check(device):
    mask = torch.tensor([0, 0, 0, -1e9, -torch.inf], device=device)
    model, x = of(lambda x: gradient_times(0.5)(x) + mask), torch.randn(3, 5, device=device)
    _, D = wg.propagate(model, x, input_std=1.0, covariance="diagonal")
    assert float(D[:, :3].mean()) == pytest.approx(1, abs=0.1)


def test_a_failing_kernel_is_not_hidden(monkeypatch):
    def fails(*_):
        raise RuntimeError("the kernel failed")

    monkeypatch.setattr("widegauss.propagation.covariance.gram.weighted_gram", fails)
    with pytest.raises(RuntimeError, match="the kernel failed"):
        wg.propagate(nn.Linear(2, 2), torch.randn(3, 2), 0.1)
