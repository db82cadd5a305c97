"""`Kronecker` and `Factor` noise, against explicit Jacobians and real draws."""

import pytest
import torch
from noise_cases import every_use, factor, kronecker
from oracles import Model, closed_form, linearised, relative_error, root_of
from torch import nn
from torch.nn import functional as F

import widegauss as wg


@pytest.mark.parametrize("form", [kronecker, factor])
@pytest.mark.parametrize(("method", "scale"), [("linear", 0.5), ("moments", 1e-7)])
def test_each_use_of_a_weight_has_the_right_share(form, method, scale, device, in_one_batch):
    model, x = every_use(device)
    noise = {name: form(p.detach(), scale) for name, p in model.named_parameters()}
    _, Q, report = wg.propagate(model, x, noise, method=method, report=True)
    assert report.pairs == 4 and set(report.ways) == {"closed form"}
    assert relative_error(Q, linearised(model, x, noise)[1]) < 1e-7


@pytest.mark.parametrize("form", [kronecker, factor])
def test_a_recurrent_layer_has_it_too(form):
    model = Model(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.GRU(2, 2, batch_first=True)).double()
    x = torch.randn(3, 4, 2).double()
    noise = {name: form(p.detach(), 0.5) for name, p in model.named_parameters()}
    Q = wg.propagate(model, x, noise, method="linear")[1]
    assert relative_error(Q, linearised(model, x, noise)[1]) < 1e-7


@pytest.mark.parametrize("form", [kronecker, factor])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(6, 3), lambda: nn.Conv1d(4, 3, 2)])
def test_the_next_activation_gets_the_exact_variance(form, layer, device):
    """The mean of a square is the squared mean plus the variance."""
    layer = layer().to(device, torch.float64)
    x, noise = torch.randn(2, 4, 6, device=device).double(), form(layer.weight.detach(), 1.0)
    plain, Q = linearised(layer, x, {"weight": noise})
    M, _ = closed_form(layer, x, {"weight": noise}, outputs=lambda y: y.square().flatten(1))
    torch.testing.assert_close(M, plain.flatten(1).square() + Q.diagonal(0, 1, 2))


@pytest.mark.parametrize("form", [kronecker, factor])
def test_a_weight_that_is_used_alone_has_its_marginal_variance(form):
    model = Model(lambda m, x: m.w.square().view(1, -1) * x, w=torch.zeros(2, 3))
    noise = form(model.w.detach(), 1.0)
    roots = [root for root in root_of(noise, model.w.shape) if root is not None]
    M, _ = closed_form(model, torch.ones(1, 1), {"w": noise})
    torch.testing.assert_close(M[0], sum(root.square().sum(1) for root in roots))


def test_factors_share_their_normals():
    """So the noise on a bias can cancel that on a weight."""
    layer, x = nn.Linear(1, 1), torch.tensor([[2.0], [3.0]])
    noise = {"weight": wg.Factor(torch.ones(1, 1, 1)), "bias": wg.Factor(torch.full((1, 1), -2.0))}
    torch.testing.assert_close(wg.propagate(layer, x, noise)[1].flatten(), torch.tensor([0, 1.0]))


@pytest.mark.parametrize("form", [kronecker, factor])
def test_moment_error_draws_them(form, device):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    noise = {name: form(p.detach(), 0.05) for name, p in model.named_parameters()}
    x = torch.randn(6, 3, device=device)
    error = wg.diagnostics.moment_error(model, x, noise, draws=400, seed=0)
    assert error.covariance < 2 * error.floor and error.mean < 2.5 * error.mean_floor


@pytest.mark.parametrize("method", ["linear", "moments"])
def test_gradients_reach_each_tensor_of_a_form(method, device):
    x = torch.randn(2, 2, 3, device=device).double()
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 2)).to(x)
    first, last = kronecker(model[0].weight.detach(), 0.2), factor(model[3].weight.detach(), 0.2)

    def Q(x, left, right, std, columns, own):
        noise = {"0.weight": wg.Kronecker(left, right, std), "3.weight": wg.Factor(columns, own)}
        return closed_form(model, x, noise, method=method)[1]

    tensors = x, first.left, first.right, first.std, last.columns, x.new_tensor(0.1)
    assert torch.autograd.gradcheck(Q, [t.requires_grad_() for t in tensors], fast_mode=True)


def test_a_kronecker_std_may_have_the_shape_of_the_weight():
    layer, x = nn.Conv1d(2, 3, 2), torch.randn(2, 2, 2)
    std, flat = torch.rand(3, 2, 2), lambda y: F.tanh(y).flatten(1)
    found = closed_form(layer, x, {"weight": wg.Kronecker(None, None, std)}, outputs=flat)
    torch.testing.assert_close(found, closed_form(layer, x, {"weight": std}, outputs=flat))


def ones(*shape):
    return torch.ones(shape, device="cpu")


BAD_NOISE = [
    ({"weight": wg.Kronecker(ones(3, 3), None, 1.0)}, r"\['weight'\].left has shape.*of 2 rows"),
    ({"weight": wg.Kronecker(None, ones(3), 1.0)}, "right has shape.*of 3 rows"),
    ({"weight": wg.Kronecker([[1.0]], None, 1.0)}, "left is a list"),
    ({"weight": wg.Kronecker(None, ones(3, 3).double(), 1.0)}, "right has dtype torch.float64"),
    ({"weight": wg.Kronecker(None, None, ones(3, 2))}, r"std has shape \(3, 2\).*\(2, 3\)"),
    ({"weight": wg.Kronecker(None, None, -ones(3))}, "std has an entry that is negative"),
    ({"weight": wg.Kronecker(ones(2, 2) / 0, None, 1.0)}, "left has an entry that is infinite"),
    ({"weight": wg.Factor(ones(2, 3))}, r"must have shape \(k, 2, 3\)"),
    ({"weight": wg.Factor(ones(1, 2, 3), -1.0)}, "std is -1.0"),
    ({"weight": wg.Factor(ones(1, 2, 3)), "bias": wg.Factor(ones(4, 2))}, "has 1 and.*has 4"),
    (wg.Factor(ones(1, 2, 3)), "is a Factor, which is for one parameter"),
]


@pytest.mark.parametrize(("noise", "message"), BAD_NOISE, ids=[m for _, m in BAD_NOISE])
def test_bad_noise_is_refused_by_name(noise, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wg.propagate(nn.Linear(3, 2).cpu(), ones(1, 3), noise)
