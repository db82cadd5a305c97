"""The arguments of `propagate`, its gradients, its use of memory, and what it refuses."""

import copy
import itertools

import pytest
import torch
from oracles import Model, closed_form, uneven_stds
from torch import nn
from torch.nn import functional as F

import widegauss as wg
from widegauss.propagation.covariance import batching


def small(device, dtype=torch.float64):
    """A model with most kinds of rule, and its input."""

    def forward(m, x):
        h = m.norm(m.conv(x)).relu_()
        h = m.layer_norm(F.elu(h + m.position))
        h += F.scaled_dot_product_attention(h, h, h)
        return m.dense(F.gelu(m.dense(F.avg_pool1d(h, 2, 1).mean(2))))

    layers = {"conv": nn.Conv1d(1, 2, 2), "norm": nn.BatchNorm1d(2), "dense": nn.Linear(2, 2)}
    model = Model(forward, **layers, layer_norm=nn.LayerNorm(3), position=torch.randn(3))
    return model.to(device, dtype).eval(), torch.randn(5, 1, 4, dtype=dtype, device=device)


def recurrent(device):
    head = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Hardsigmoid())
    rnn = nn.LSTM(4, 2, batch_first=True)
    model = Model(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=head)
    return model.to(device, torch.float64), torch.randn(2, 2, 4, dtype=torch.float64, device=device)


@pytest.fixture
def budget(monkeypatch):
    return lambda size: monkeypatch.setattr(batching, "_budget", lambda device: size)


@pytest.mark.parametrize(
    ("make", "covariance", "split", "draws"),
    [(small, "full", False, 0), (small, "diagonal", True, 4), (recurrent, "full", False, 0)],
)
def test_gradients_equal_finite_differences(make, covariance, split, draws, device, budget):
    model, x = make(device)
    if split:
        budget(40_000)
    stds, input_std = uneven_stds(model, 0.2), torch.full_like(x[0], 0.3)
    weights = [torch.randn_like(t) for t in closed_form(model, x, 0.1, covariance=covariance)]

    def loss():
        moments = wg.propagate(model, x, stds, input_std, covariance=covariance, draws=draws)
        return sum((t * w).sum() for t, w in zip(moments, weights, strict=True))

    groups = [[x], [input_std], list(model.parameters()), list(stds.values())]
    for tensor in itertools.chain(*groups):
        tensor.requires_grad_()
    loss().backward()
    for group in groups:
        steps, values = [1e-6 * torch.randn_like(tensor) for tensor in group], []
        with torch.no_grad():
            for sign in 1, -2, 1:
                for tensor, step in zip(group, steps, strict=True):
                    tensor += sign * step
                values.append(loss())
        predicted = sum((t.grad * step).sum() for t, step in zip(group, steps, strict=True))
        torch.testing.assert_close(predicted, (values[0] - values[1]) / 2, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "last", [torch.clone, lambda y: y + 0.01 * torch.randn_like(y)], ids=["closed", "drawn"]
)
def test_a_tensor_that_outputs_holds_gets_its_gradient(last, device):
    model, x = small(device)
    scale = torch.ones((), dtype=x.dtype, device=device, requires_grad=True)
    M, Q = wg.propagate(model, x, 0.01, outputs=lambda logits: scale * last(logits), draws=4)
    (M.sum() + Q.sum()).backward()
    torch.testing.assert_close(scale.grad, (M.sum() + 2 * Q.sum()).detach())


def test_a_prior_can_be_tuned_through_it(device):
    """The likelihood of a dense layer's outputs peaks at the deviation that made them."""
    model = nn.Linear(3, 4, bias=False).to(device).requires_grad_(False)
    x = torch.randn(400, 3, device=device)
    y = model(x) + 0.5 * x.norm(dim=1, keepdim=True) * torch.randn(400, 4, device=device)
    log_std = torch.zeros((), device=device, requires_grad=True)
    for _ in range(12):
        M, D = closed_form(model, x, log_std.exp(), covariance="diagonal")
        (gradient,) = torch.autograd.grad(F.gaussian_nll_loss(M, y, D), log_std)
        log_std = log_std - 0.4 * gradient
    assert float(log_std.detach().exp()) == pytest.approx(0.5, rel=0.06)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_runs_without_gradients(mode, device):
    model, x = small(device)
    expected = wg.propagate(model, x, 0.1, 0.2)
    with mode():
        found = wg.propagate(model, x.clone(), x.new_tensor(0.1), 0.2)
    assert all(t.requires_grad for t in expected) and not any(t.requires_grad for t in found)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"joint": True, "draws": 4},
        {"covariance": "low_rank", "rank": 1, "draws": 4},
        {"covariance": "low_rank", "rank": 1, "draws": 4, "outputs": lambda y: y.repeat(1, 2)},
        {"method": "linear", "outputs": lambda y: y + 1e4},
    ],
)
def test_the_default_device_and_autocast_change_nothing(options, device):
    model, x = small(device, torch.float32)
    expected = wg.propagate(model, x, 0.1, 0.2, **options)
    with torch.device("meta"), torch.autocast(device.type):
        found = wg.propagate(model, x, 0.1, 0.2, **options)
    torch.testing.assert_close(found, expected)


def test_the_module_is_left_as_it_was(device):
    def forward(m, x):
        m.calls += 1
        m.last = m.rnn(x)[0]
        return m.last[:, -1]

    model = Model(forward, rnn=nn.GRU(2, 3, batch_first=True)).to(device)
    model.alias = model.rnn
    model.register_buffer("calls", torch.zeros((), device=device))
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    x = torch.randn(2, 3, 2, device=device)
    wg.diagnostics.moment_error(model, x, 0.1, draws=4)
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), before, rtol=0, atol=0)
    assert all(
        a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert not hasattr(model, "last") and model.training


WRITES = {
    "in_place": lambda weight: weight.data.clamp_(min=0),
    "out": lambda weight: torch.clamp(weight.data, min=0, out=weight.data),
    "aten": lambda weight: torch.ops.aten.relu_.default(weight.detach()),
    "numpy": lambda weight: weight.detach().numpy().clip(0, out=weight.detach().numpy()),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("draws", [0, 4])
def test_a_model_that_writes_to_a_large_parameter_gets_a_copy(name, draws):
    def forward(m, x):
        WRITES[name](m.layer.weight)
        return m.layer(x)

    layer, x = nn.Linear(256, 256).cpu(), torch.randn(2, 256, device="cpu")
    before, model = layer.weight.detach().clone(), Model(forward, layer=layer)
    M, _ = wg.propagate(model, x, {"layer.bias": 0.1}, covariance="diagonal", draws=draws)
    torch.testing.assert_close(M, F.linear(x, before.relu(), layer.bias))
    assert torch.equal(layer.weight, before)


def test_the_closed_form_alone_copies_no_large_parameter():
    layer, seen = nn.Linear(256, 256), []
    layer.register_forward_pre_hook(lambda m, _: seen.append(m.weight))
    closed_form(layer, torch.randn(2, 256), 0.1, covariance="diagonal")
    assert {weight.data_ptr() for weight in seen} == {layer.weight.data_ptr()}


def test_noise_on_one_of_several_arguments(device):
    model = Model(lambda m, a, b, scale=1: {"logits": scale * (a + 2 * b)})
    a, b = torch.randn(2, 3, 2, device=device)
    by_position = closed_form(model, (a, b, 3), input_std=(None, 0.5), covariance="diagonal")
    keywords = {"b": b, "a": a, "scale": 3}
    by_keyword = closed_form(model, keywords, input_std={"b": 0.5}, covariance="diagonal")
    for found in by_position, by_keyword:
        torch.testing.assert_close(found, (3 * (a + 2 * b), torch.full_like(a, 9.0)))
    with pytest.raises(ValueError, match="input_std must say which"):
        closed_form(model, (a, b), input_std=0.5)


def test_no_noise_and_no_examples(device):
    model, x = small(device)
    torch.testing.assert_close(wg.propagate(model, x), (model(x), x.new_zeros(5, 2, 2)))
    M, Q = wg.propagate(model.dense, x.new_zeros(0, 2), 0.1)
    assert M.shape == (0, 2) and Q.shape == (0, 2, 2)


def test_a_nan_stays_in_its_row(device):
    model, x = small(device)
    expected = wg.propagate(model, x, 0.1)[1]
    x[1, 0, 0] = torch.nan
    Q = wg.propagate(model, x, 0.1)[1]
    assert Q[1].isnan().all()
    torch.testing.assert_close(Q[[0, 2, 3, 4]], expected[[0, 2, 3, 4]])


@torch.no_grad()
def test_a_large_batch_is_taken_in_parts(device, budget):
    model, x = small(device)
    input_std, sizes = torch.rand_like(x), []
    expected = closed_form(model, x, 0.1, input_std)
    model.register_forward_hook(lambda module, args, result: sizes.append(len(result)))
    budget(4000)
    torch.testing.assert_close(closed_form(model, x, 0.1, input_std), expected)
    assert sizes[-2:] == [2, 2]


@torch.no_grad()
def test_the_draws_of_an_input_are_cut_with_it(device, budget):
    model, x = small(device)
    budget(4000)
    assert wg.propagate(model, x, 1e-4, 1e-4, report=True)[2].pairs == 4


@torch.no_grad()
def test_a_batch_that_cannot_be_split_stays_whole(device, budget):
    model, x = small(device)
    labels = torch.tensor([0, 1, 1, 0, 1], device=device)
    M, D = closed_form(model, x, 0.1, covariance="diagonal")
    budget(1)
    found = closed_form(model, x, 0.1, outputs=lambda logits: logits.gather(1, labels[:, None]))
    expected = M.gather(1, labels[:, None]), D.gather(1, labels[:, None])[..., None]
    torch.testing.assert_close(found, expected)


def test_nothing_of_the_size_of_the_jacobian_is_kept_for_the_backward_pass():
    model, x = nn.Sequential(nn.Conv1d(16, 16, 3), nn.Flatten()), torch.randn(8, 16, 4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        _, Q = closed_form(model, x, 0.1)
    assert Q.requires_grad and 0 < sum(saved) < 2 * (x.numel() + model[0].weight.numel())


def test_too_many_outputs_are_refused_before_the_memory_runs_out():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten()).cpu()
    with pytest.raises(MemoryError, match=r"2,000,000 outputs.*diagonal"):
        closed_form(model, torch.zeros(1, 1, 2_000_000, device="cpu"), 0.1)


def test_a_compiled_model_runs_eagerly():
    model, x = small(torch.device("cpu"))
    compiled = torch.compile(model, backend=lambda *_: pytest.fail("it was compiled"))
    torch.testing.assert_close(wg.propagate(compiled, x, 0.1), wg.propagate(model, x, 0.1))


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def ones(*shape):
    return torch.ones(shape, device="cpu")


BAD_ARGUMENTS = [
    ({"weight_std": {"0.wieght": 0.1}}, "names '0.wieght'.*Did you mean '0.weight'"),
    ({"weight_std": {"1.weight": 0.1}}, "tied to '0.weight'"),
    ({"weight_std": -0.1}, "weight_std is -0.1"),
    ({"weight_std": "0.1"}, "weight_std is '0.1', but must be a number"),
    ({"weight_std": ones(2)}, "must be one number, or a dictionary"),
    ({"weight_std": {"0.bias": -ones(2)}}, r"weight_std\['0.bias'\].*negative"),
    ({"weight_std": {"0.bias": ones(2) * torch.nan}}, "NaN"),
    ({"weight_std": {"0.bias": ones(3)}}, r"shape \(3,\).*0.bias's \(2,\)"),
    ({"weight_std": {"0.bias": ones(2).double()}}, "has dtype torch.float64"),
    ({"input_std": ones(3)}, r"input_std has shape \(3,\)"),
    ({"input_std": {"image": 0.1}}, "has the entry 'image'"),
    ({"x": ones(4, 2).long(), "input_std": 0.1}, "x has dtype torch.int64"),
    ({"x": ones(4, 2).to_sparse(), "input_std": 0.1}, "x is sparse"),
    ({"draws": 1}, "draws is 1"),
    ({"draws": -2}, "draws is -2"),
    ({"draws": "many"}, "draws is 'many'"),
    ({"seed": 0.5}, "seed is 0.5"),
    ({"model": nn.Identity(), "outputs": lambda y: (-y).log(), "input_std": 3}, "NaN or infinite"),
    ({"x": [[1.0, 2.0]]}, "x is a list"),
    ({"x": ones(4, 3, 2)}, r"shape \(4, 3, 2\).*pass `outputs`"),
    ({"outputs": lambda logits: (logits,)}, "the outputs are a tuple"),
    ({"outputs": 0}, "outputs is 0"),
    ({"dropout": 0.5}, "dropout is 0.5"),
    ({"dropout": True}, "applies no dropout"),
    ({"covariance": "diag"}, "Did you mean 'diagonal'"),
    ({"method": "linearised"}, "method is 'linearised'"),
    ({"rank": 0}, "rank is 0"),
    ({"joint": "yes"}, "joint is 'yes'"),
    ({"input_std": wg.Factor(ones(1, 4, 2))}, "only for weight_std"),
    ({"model": torch.tanh}, "must be an nn.Module"),
    ({"model": nn.Tanh(), "weight_std": 0.1}, "has no parameters"),
    ({"model": nn.Sequential(nn.BatchNorm1d(2))}, "model.0 is a batch norm.*training mode"),
    ({"model": nn.Dropout()}, "applies dropout.*training mode"),
    ({"model": nn.AlphaDropout()}, "applies dropout"),
    ({"model": nn.LSTM(2, 2, 2, dropout=0.1)}, "pass dropout=True"),
    ({"model": nn.RReLU(), "draws": 0}, "no closed form.*draws random numbers"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_ARGUMENTS, ids=[m for _, m in BAD_ARGUMENTS])
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wg.propagate(**{"model": tied().cpu(), "x": -ones(4, 2), **arguments})


def test_a_value_may_leave_autograd_if_the_outputs_do_not_need_it(device):
    def forward(m, x):
        h = m.a(x)
        m.logged = h.detach().abs().max(), h.argmax(1), repr(h)
        assert h.isfinite().all()
        return h + torch.zeros_like(h) * x.detach().type_as(h)

    model, x = Model(forward, a=nn.Linear(2, 2)).to(device), torch.randn(3, 2, device=device)
    torch.testing.assert_close(closed_form(model, x, 0.1), closed_form(model.a, x, 0.1))
