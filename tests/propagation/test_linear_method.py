"""`method="linear"`, and the finite differences that check it."""

import pytest
import torch
from oracles import Model, gradient_times, linearised, relative_error, uneven_stds
from torch import nn

import widegauss as wg


def linear(*arguments, **options):
    return wg.propagate(*arguments, method="linear", **options)


def convolutional(device, dtype):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 3), nn.Hardsigmoid())
    return model.to(device, dtype).eval(), torch.randn(20, 1, 8, 8, device=device, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-8, 0.1, 100.0])
def test_it_is_the_jacobian_at_any_noise(scale, dtype, device):
    model, x = convolutional(device, dtype)
    stds = uneven_stds(model, scale)
    M, Q, report = linear(model, x, stds, scale, report=True)
    plain, expected = linearised(model, x, stds, scale)
    torch.testing.assert_close(M, plain)
    assert relative_error(Q.double(), expected.double()) < (1e-4 if x.is_cpu else 1e-2)
    assert report.pairs == 4 and set(report.ways) == {"closed form"}


def test_ties_in_a_maximum_are_no_mismatch(device):
    model, x = convolutional(device, torch.float64)
    model, x[..., :4] = model[:-1], 0.5
    assert relative_error(linear(model, x, None, 0.1)[1], linearised(model, x, {}, 0.1)[1]) < 1e-9


def test_dropout_is_linearised_at_its_mean(device):
    model, x = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 2), nn.Tanh()), torch.randn(4, 3)
    model, x = model.to(device).eval(), x.to(device)
    found = linear(model, x, 0.1, dropout=True)
    stds = dict.fromkeys(model.state_dict(), 0.1)
    torch.testing.assert_close(found, linearised(model, x, stds, x.abs() / 2))


MISMATCHES = {
    "detached": lambda h: h + 0.1 * h.detach(),
    "reversed": gradient_times(-1),
    "straight_through": lambda h: h + (h.round() - h).detach(),
    "one_unit": lambda h: torch.cat([h[:, :1].detach(), h[:, 1:]], 1),
    "one_example": lambda h: torch.cat([h[:1].detach(), h[1:]]),
}


@pytest.mark.parametrize("name", MISMATCHES)
@pytest.mark.parametrize("options", [{}, {"draws": 0}, {"joint": True}, {"covariance": "low_rank"}])
def test_a_mismatch_is_never_returned(name, options, device):
    layers = {"a": nn.Linear(3, 8), "b": nn.Linear(8, 70)}
    model = Model(lambda m, x: m.b(MISMATCHES[name](m.a(x)).tanh()), **layers).to(device)
    with pytest.raises(ValueError, match=r'finite differences.*method="moments"'):
        linear(model, torch.randn(5, 3, device=device), {"a.weight": 0.1}, **options)


def test_a_random_model_is_refused():
    with pytest.raises(ValueError, match="cannot be linearised, since the model draws random"):
        linear(nn.RReLU(), torch.randn(2, 3), input_std=0.1)


def test_it_is_differentiable_in_the_input(device):
    model, x = convolutional(device, torch.float64)
    x = x[:2].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: linear(model, x, 0.3, 0.1), x, fast_mode=True)


def test_rounding_is_no_mismatch():
    """Saturated probabilities, and outputs far from zero, leave float32 no step that suits."""
    model, x = nn.Sequential(nn.Linear(3, 20), nn.ReLU(), nn.Linear(20, 4)), torch.randn(200, 3)

    def in_a_buffer(y):
        filled = torch.zeros(len(y), 4)
        filled[:] = y.float() + 1000
        return filled

    stds = uneven_stds(model, 0.1)
    for outputs in lambda y: (30 * y).softmax(1), in_a_buffer:
        Q = linear(model, x, stds, outputs=outputs)[1]
        assert relative_error(Q[None], linearised(model, x, stds, None, outputs)[1][None]) < 1e-5


def test_a_model_without_float64_is_checked_in_its_own_precision():
    def forward(m, x):
        if x.dtype != torch.float32:
            raise RuntimeError("only float32")
        return m.change(m.a(x)) + 300

    x = torch.randn(20, 3)
    model = Model(forward, a=nn.Linear(3, 2), change=torch.clone)
    stds = uneven_stds(model, 0.1)
    assert relative_error(linear(model, x, stds)[1], linearised(model, x, stds)[1]) < 1e-5
    model.change = gradient_times(-1)
    with pytest.raises(ValueError, match="finite differences"):
        linear(model, x, stds)


def half_detached(h):
    return (h + h.detach()) / 2


HIDDEN_MISMATCHES = {
    "among_ties": (lambda x: nn.MaxPool1d(2)(half_detached(x) - x.detach()), {"input_std": 0.1}),
    "far_from_zero": (lambda x: (half_detached(x) - 1000).tanh(), {"input_std": 0.1}),
    "after_dropout": (lambda x: nn.Dropout().eval()(x).detach(), {"dropout": True}),
    "in_one_of_many_outputs": (
        lambda x: torch.cat([x.repeat(1, 500), 1e-3 * half_detached(x[:, :1])], 1),
        {"input_std": 0.1, "covariance": "low_rank"},
    ),
}


@pytest.mark.parametrize("name", HIDDEN_MISMATCHES)
def test_a_mismatch_cannot_hide(name):
    function, options = HIDDEN_MISMATCHES[name]
    with pytest.raises(ValueError, match="finite differences"):
        linear(Model(lambda m, x: function(x)), 1000 + torch.randn(3, 8), **options)


def test_a_last_layer_needs_no_check_unless_a_hook_changes_its_gradient():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(5, 3)
    stds = {"2.weight": 0.1, "2.bias": 0.2}
    _, Q, report = linear(model, x, stds, report=True)
    assert report.pairs == 0 and relative_error(Q, linearised(model, x, stds)[1]) < 1e-6

    def hooked(y):
        if y.requires_grad:
            y.register_hook(lambda grad: 2 * grad)
        return y

    with pytest.raises(ValueError, match="finite differences"):
        linear(model, x, stds, outputs=hooked)


def test_a_mismatch_cannot_hide_in_as_many_mixtures_as_outputs():
    model = Model(lambda m, x: torch.cat([x[:, 1:], 1e-4 * half_detached(x[:, :1])], 1))
    with pytest.raises(ValueError, match="finite differences"):
        linear(model, torch.randn(3, 8), input_std=0.1, covariance="low_rank", rank=2)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_masked_outputs_have_small_reported_errors(fill):
    model = Model(lambda m, x: x.tanh().masked_fill(torch.arange(3) > 0, fill))
    report = linear(model, 0.3 * torch.randn(2, 3), input_std=0.1, report=True)[2]
    assert report.mean_error.max() == 0 and report.variance_error.max() < 0.01
