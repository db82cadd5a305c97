"""Each derivative of `propagate` is right, or raises."""

import pytest
import torch
from oracles import Model
from torch import nn
from torch.autograd import functional

import widegauss as wg

WAYS = {
    "closed": {"draws": 0},
    "linear": {"method": "linear"},
    "joint": {"draws": 0, "joint": True},
    "last_layer": {"draws": 0, "covariance": "diagonal", "outputs": lambda y: y.repeat(1, 6)},
    "drawn": {"draws": 40, "outputs": lambda y: torch.func.vmap(torch.sinh)(y)},
    "estimate": {"draws": 0, "covariance": "low_rank", "rank": 1},
}


def moments(**options):
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 3)).double()

    def flattened(x):
        M, Q = wg.propagate(model, x, 0.2, **options)
        Q = Q.variance if isinstance(Q, wg.LowRank) else Q
        return torch.cat([M.flatten()[:2], Q.flatten()[-2:]])

    return flattened, torch.randn(2, 2, dtype=torch.float64)


@pytest.mark.parametrize("way", WAYS)
def test_vectorised_first_derivatives_are_right(way):
    function, x = moments(**WAYS[way])
    expected = functional.jacobian(function, x)
    assert expected.flatten(1).norm(dim=1).min() > 0
    torch.testing.assert_close(functional.jacobian(function, x, vectorize=True), expected)


def penalty(function, x):
    (slope,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
    (x.sum() + slope.square().sum()).backward()


SECOND = {
    "hessian": lambda function, x: functional.hessian(lambda x: function(x).sum(), x),
    "jvp": lambda function, x: functional.jvp(function, x, torch.ones_like(x)),
    "penalty": penalty,
}


@pytest.mark.parametrize("name", SECOND)
@pytest.mark.parametrize("way", ["closed", "drawn", "held"])
def test_second_derivatives_raise(name, way):
    scale = torch.ones((), requires_grad=True)
    function, x = moments(**WAYS.get(way, {"draws": 0, "outputs": lambda y: scale * y}))
    with pytest.raises(RuntimeError, match="differentiable once"):
        SECOND[name](function, x)


def test_a_first_derivative_may_keep_a_graph():
    function, x = moments(draws=0)
    found = functional.jacobian(function, x, create_graph=True)
    torch.testing.assert_close(found, functional.jacobian(function, x))


JUMPS = {
    "round": torch.round,
    "step": lambda x: x + 3 * (x > 0),
    "cut": lambda x: torch.atan2(x, -torch.ones_like(x)),
    "detach": lambda x: x + x.detach(),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_gradient_through_a_jump_is_refused(name, device):
    x = torch.full((2, 2), 0.4, device=device, requires_grad=True)
    M, _ = wg.propagate(Model(lambda m, x: JUMPS[name](x)), x, input_std=0.5, draws=500)
    with pytest.raises(RuntimeError, match="rounds, compares or detaches"):
        M.sum().backward()


def test_a_comparison_that_makes_no_jump_has_its_gradient(device):
    x = torch.tensor([[-0.3, 0.5]], device=device, requires_grad=True)
    model = Model(lambda m, x: torch.where(x > 0, x, 0))
    M, _, report = wg.propagate(model, x, input_std=1.0, report=True)
    M.sum().backward()
    assert report.ways != ("closed form",)
    torch.testing.assert_close(x.grad, torch.special.ndtr(x.detach()), rtol=0.05, atol=0)
