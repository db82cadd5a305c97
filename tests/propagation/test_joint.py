"""The covariance between examples. `assert_linearises` checks its linear part for each rule."""

import pytest
import torch
from noise_cases import every_use, factor, kronecker
from oracles import Model, closed_form, relative_error, sampled, scaled_jacobian, uneven_stds
from torch import nn

import widegauss as wg


def mlp(outputs=2):
    return nn.Sequential(nn.Linear(3, 30), nn.ReLU(), nn.Linear(30, outputs))


def recurrent():
    layers = {"rnn": nn.GRU(1, 3, batch_first=True), "head": nn.Linear(3, 2)}
    return Model(lambda m, x: m.head(m.rnn(x[..., None])[0][:, -1].tanh()), **layers)


def at_zero():
    """A prior, which has no linear part."""
    model = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 2, bias=False))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


@pytest.mark.parametrize("form", [kronecker, factor, lambda _, scale: scale])
def test_each_form_of_noise_is_shared(form, device):
    model, x = every_use(device)
    noise = {name: form(p.detach(), 0.5) for name, p in model.named_parameters()}
    M, Q = wg.propagate(model, x, noise, 0.1, method="linear", joint=True)
    plain, J = scaled_jacobian(model, x, noise, 0.1)
    torch.testing.assert_close((M, Q), (plain, J.flatten(0, 1) @ J.flatten(0, 1).T))


@pytest.mark.parametrize("make", [mlp, recurrent, at_zero])
@pytest.mark.parametrize("draws", [0, 8])
def test_equal_inputs_have_a_correlation_of_one(make, draws, device):
    model, x = make().to(device), torch.randn(3, 3, device=device)[[0, 1, 2, 0]]
    with torch.no_grad():
        _, Q = wg.propagate(model, x, 0.4, joint=True, draws=draws)
    torch.testing.assert_close(Q, Q.T)
    torch.testing.assert_close(Q[:2, 6:], Q[:2, :2], rtol=1e-4, atol=1e-5)
    assert torch.linalg.eigvalsh(Q.double())[0] > -1e-6 * Q.trace()


def test_its_diagonal_blocks_are_those_of_each_example(device):
    model, x = mlp().to(device), torch.randn(4, 3, device=device)
    M, Q = closed_form(model, x, 0.4, 0.1, joint=True)
    blocks = Q.view(4, 2, 4, 2).diagonal(0, 0, 2).movedim(2, 0)
    torch.testing.assert_close((M, blocks), closed_form(model, x, 0.4, 0.1))


@pytest.mark.parametrize("noise", [{"input_std": 0.5}, {"dropout": True}])
@pytest.mark.parametrize("method", ["moments", "linear"])
def test_each_example_has_its_own_input_noise_and_masks(noise, method, device):
    model = nn.Sequential(nn.Dropout(), mlp(1)).to(device).eval()
    _, Q = closed_form(model, torch.ones(2, 3, device=device), **noise, method=method, joint=True)
    assert Q[0, 0] > 0 and Q[0, 1] == 0


@pytest.mark.parametrize(
    ("make", "std", "error"), [(mlp, 0.1, 0.06), (mlp, 0.4, 0.12), (at_zero, 1, 0.2)]
)
def test_it_is_near_that_of_real_draws(make, std, error):
    model, x = make(), torch.randn(6, 3)
    stds = uneven_stds(model, std)
    real = sampled(model, x, stds, 0.0, 20_000).flatten(1).T.cov()
    with torch.no_grad():
        _, Q, report = wg.propagate(model, x, stds, joint=True, report=True)
    assert len(report.ways) == len(report.variance_error) == 6
    assert relative_error(Q[None], real[None]) < error


def test_one_output_needs_no_second_dimension():
    model, x = mlp(1), torch.randn(4, 3)
    M, Q = wg.propagate(model, x, 0.1, outputs=lambda y: y[:, 0], joint=True)
    expected = wg.propagate(model, x, 0.1, joint=True)
    torch.testing.assert_close((M[:, None], Q), expected)


@torch.no_grad()
def test_a_nan_stays_in_its_rows_and_columns():
    model, x = mlp(1), torch.randn(3, 3)
    x[0, 0] = torch.nan
    Q = wg.propagate(model, x, 0.1, joint=True)[1]
    assert Q[0].isnan().all()
    assert (
        relative_error(Q[None, 1:, 1:], closed_form(model, x[1:], 0.1, joint=True)[1][None]) < 0.3
    )


@pytest.mark.parametrize("method", ["moments", "linear"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_it_is_differentiable_in_the_input(method, outputs, device):
    x = torch.randn(3, 3, dtype=torch.float64, device=device, requires_grad=True)
    model = mlp(outputs).to(x)
    stds = uneven_stds(model, 0.3) | {"0.weight": 0.3}

    def moments(x):
        return closed_form(model, x, stds, method=method, joint=True)

    assert torch.autograd.gradcheck(moments, x, fast_mode=True)


def test_what_it_refuses():
    model = nn.Linear(1, 1).cpu()
    with pytest.raises(ValueError, match='covariance must be "full"'):
        wg.propagate(model, torch.ones(2, 1), 0.1, covariance="diagonal", joint=True)
    with pytest.raises(MemoryError, match="joint Q of 3,000,000 x 1 outputs"):
        wg.propagate(model, torch.ones(3_000_000, 1, device="cpu"), 0.1, joint=True)
