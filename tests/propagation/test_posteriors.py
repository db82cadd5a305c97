"""`posterior=`, against laplace-torch's own moments."""

import copy

import pytest
import torch
from oracles import Model, relative_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import widegauss as wg

laplace = pytest.importorskip("laplace")  # the test extra has it

FORMS = [(subset, form) for subset in ("all", "last_layer") for form in ("diag", "kron", "full")]
FORMS += [("subnetwork", "diag"), ("subnetwork", "full")]


def fitted(subset, form, likelihood="classification", frozen=False, **options):
    outputs = 3 if likelihood == "classification" else 1
    layers = nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 4), nn.ReLU()
    model, x = nn.Sequential(*layers, nn.Linear(4, outputs)).eval(), torch.randn(24, 1, 3, 3)
    model[0].requires_grad_(not frozen)
    y = torch.randint(3, (24,)) if likelihood == "classification" else torch.randn(24, 1)
    if subset == "subnetwork":
        options["subnetwork_indices"] = torch.tensor([50, 3, 12, 8, 47, 20])
    posterior = laplace.Laplace(
        model, likelihood, subset_of_weights=subset, hessian_structure=form, **options
    )
    posterior.fit(DataLoader(TensorDataset(x, y), 12))
    return model, posterior, x[:4]


def assert_same_moments(model, posterior, x):
    M, Q = posterior._glm_predictive_distribution(x)
    found = wg.propagate(model, x, posterior=posterior)
    torch.testing.assert_close(found[0], M)
    assert relative_error(found[1][None], Q[None]) < 1e-4
    joint = wg.propagate(model, x, posterior=posterior, joint=True)[1]
    expected = posterior._glm_predictive_distribution(x, joint=True)[1]
    assert relative_error(joint[None], expected[None]) < 1e-4


@pytest.mark.parametrize(("subset", "form"), FORMS)
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_each_form_gives_the_librarys_moments_at_the_current_prior(subset, form, likelihood):
    model, posterior, x = fitted(subset, form, likelihood, temperature=2.0)
    assert_same_moments(model, posterior, x)
    posterior.prior_precision = 0.05
    assert_same_moments(model, posterior, x)


@pytest.mark.parametrize("form", ["diag", "kron", "full"])
def test_a_prior_for_each_layer_and_frozen_weights(form):
    model, posterior, x = fitted("all", form, frozen=True)
    posterior.prior_precision = torch.tensor([0.1, 3.0, 0.5, 2.0])
    assert_same_moments(model, posterior, x)


def test_a_damped_kronecker_posterior():
    assert_same_moments(*fitted("all", "kron", damping=True))


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_the_model_may_be_a_copy_or_a_wrapper(subset):
    model, posterior, x = fitted(subset, "kron")
    expected = wg.propagate(model, x, posterior=posterior)
    for other in copy.deepcopy(model), Model(lambda m, x: m.net(x), net=model), posterior.model:
        torch.testing.assert_close(wg.propagate(other, x, posterior=posterior), expected)


@pytest.mark.parametrize(("subset", "form"), [("all", "kron"), ("subnetwork", "full")])
def test_the_real_noisy_model_can_be_asked_for(subset, form):
    model, posterior, x = fitted(subset, form, prior_precision=1e6)
    _, linear = wg.propagate(model, x, posterior=posterior)
    _, Q, report = wg.propagate(model, x, posterior=posterior, method="moments", report=True)
    assert (
        set(report.ways) == {"closed form"}
        and relative_error(Q[None], linear.detach()[None]) < 0.05
    )


@pytest.mark.parametrize("form", ["diag", "kron", "full"])
def test_the_prior_gets_a_gradient(form):
    model, posterior, x = fitted("all", form)

    def trace(precision):
        posterior.prior_precision = precision
        return wg.propagate(model, x, posterior=posterior, covariance="diagonal")[1].sum()

    precision = torch.ones(1, requires_grad=True)
    (slope,) = torch.autograd.grad(trace(precision), precision)
    with torch.no_grad():
        assert float(slope) == pytest.approx(float(trace(1.01) - trace(0.99)) / 0.02, rel=2e-3)


def test_what_is_refused():
    model, posterior, x = fitted("last_layer", "diag")
    moved = copy.deepcopy(model)
    moved[-1].bias.data += 0.01
    new_body = copy.deepcopy(model)
    new_body[0].bias.data += 0.01
    improper = fitted("all", "diag", prior_precision=0.0)
    improper[1].H[0] = 0
    functional = laplace.FunctionalLaplace(model, "classification", n_subset=4)
    for other, given, message in [
        (model, functional, "is a FunctionalLaplace, but propagate takes only"),
        (model, {"0.weight": 0.1}, "is a dict, but must be laplace-torch's"),
        (model, laplace.DiagLaplace(model, "classification"), "has not been fitted"),
        (model, laplace.KronLLLaplace(model, "classification"), "has not been fitted"),
        (moved, posterior, "not those at which the posterior was fitted"),
        (new_body, posterior, "not those at which the posterior was fitted"),
        (*improper[:2], "raise its prior_precision"),
        (model[:4], posterior, "over 5.weight of shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            wg.propagate(other, x, posterior=given)
    with pytest.raises(ValueError, match="weight_std and posterior both"):
        wg.propagate(model, x, 0.1, posterior=posterior)


TIED = {
    "by a module": lambda m, x: m.head(m.table(x).sum(1).tanh()),
    "by indexing": lambda m, x: m.head(m.head.weight[x].sum(1).tanh()),
    "by a product": lambda m, x: m.head((torch.eye(6)[x].sum(1) @ m.head.weight).tanh()),
}


def fitted_on_tokens(model, form):
    x = torch.randint(6, (24, 2))
    posterior = laplace.Laplace(model, "classification", "last_layer", form)
    posterior.fit(DataLoader(TensorDataset(x, x[:, 0]), 12))
    return model, posterior, x


def tied(name, form):
    layers = {"table": nn.Embedding(6, 4), "head": nn.Linear(4, 6, bias=False)}
    layers["head"].weight = layers["table"].weight
    return fitted_on_tokens(Model(TIED[name], **layers), form)


@pytest.mark.parametrize("form", ["diag", "kron", "full"])
@pytest.mark.parametrize("name", TIED)
def test_a_last_layer_holds_tied_features_fixed(name, form):
    model, posterior, x = tied(name, form)
    assert_same_moments(model, posterior, x[:4])
    (found,) = torch.autograd.grad(
        wg.propagate(model, x, posterior=posterior)[0].sum(), model.table.weight
    )
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), model.table.weight)[0])
    assert model.head.weight is model.table.weight and not model.head._forward_pre_hooks


class TiedHead(nn.Module):
    """TorchScript can compile this one."""

    def __init__(self, by_indexing):
        super().__init__()
        self.table, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.head.weight, self.by_indexing = self.table.weight, by_indexing

    def forward(self, x):
        rows = self.head.weight.t()[:, x].movedim(0, -1) if self.by_indexing else self.table(x)
        return self.head(rows.sum(1).tanh())


def _tied_without_a_call(m, x):
    return m.head.weight[x].sum(1).tanh() @ m.head.weight.T


WITHOUT_HOOKS = {
    "scripted": lambda model, x: torch.jit.script(model),
    "traced": torch.jit.trace,
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
    "never called": lambda model, x: Model(_tied_without_a_call, head=model.head),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("by_indexing", [False, True])
@pytest.mark.parametrize("name", WITHOUT_HOOKS)
def test_a_tied_last_layer_that_no_hook_marks_is_refused(name, by_indexing):
    model, posterior, x = fitted_on_tokens(TiedHead(by_indexing), "diag")
    assert_same_moments(model, posterior, x[:4])
    other = WITHOUT_HOOKS[name](model, x)
    for _ in range(3):  # TorchScript optimises after its first runs
        with pytest.raises(ValueError, match="cannot tell which is the posterior's last layer"):
            wg.propagate(other, x, posterior=posterior)


def _tied_by_two_names(m, x):
    return nn.functional.linear(m.table(x).sum(1).tanh(), m.head.weight)


def test_a_tied_last_layer_that_is_read_once_by_its_own_name_is_answered():
    model, posterior, x = tied("by a module", "diag")
    other = Model(_tied_by_two_names, table=model.table, head=model.head)
    found = wg.propagate(other, x, posterior=posterior)
    torch.testing.assert_close(found, posterior._glm_predictive_distribution(x))


def _without_calling_the_last_layer(m, x):
    return nn.functional.linear(m.net[:-1](x), m.net[-1].weight, m.net[-1].bias)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_last_layer_has_its_noise_in_a_model_that_never_calls_it():
    model, posterior, x = fitted("last_layer", "kron")
    others = [WITHOUT_HOOKS[name](model, x) for name in ("scripted", "traced", "exported")]
    for other in [*others, Model(_without_calling_the_last_layer, net=model)]:
        found = wg.propagate(other, x, posterior=posterior)
        torch.testing.assert_close(found, posterior._glm_predictive_distribution(x))


def test_a_last_layer_may_have_another_name():
    model, posterior, x = fitted("last_layer", "diag")
    for other in Model(lambda m, x: m.net(x), last=model[-1], net=model), torch.compile(model):
        found = wg.propagate(other, x, posterior=posterior)
        torch.testing.assert_close(found, posterior._glm_predictive_distribution(x))


@pytest.mark.parametrize("form", ["diag", "kron", "full"])
@pytest.mark.parametrize("covariance", ["full", "diagonal", "low_rank"])
def test_a_last_layer_takes_one_pass_and_agrees_with_the_trace(form, covariance):
    model, posterior, x = fitted("last_layer", form)
    passes, x = [], x.clone().requires_grad_()
    precision = posterior.prior_precision = torch.ones(1, requires_grad=True)
    model[0].register_forward_hook(lambda *_: passes.append(1))

    def results(**options):
        passes.clear()
        M, Q = wg.propagate(model, x, covariance=covariance, posterior=posterior, **options)
        count, Q = len(passes), Q.dense() if covariance == "low_rank" else Q
        loss = M.sin().sum() + Q.square().sum()
        return count, (M, Q, *torch.autograd.grad(loss, [x, precision, model[0].weight]))

    (one, direct), (many, traced) = results(), results(outputs=lambda y: y * 1)
    assert one == 1 < many
    torch.testing.assert_close(direct, traced, rtol=1e-4, atol=1e-5)
    assert len(wg.propagate(model, x[:0], covariance=covariance, posterior=posterior)[0]) == 0


CHANGED_OUTPUTS = {
    "a temperature": lambda m, x: m.net(x) / 2,
    "in place": lambda m, x: m.net(x).mul_(0.5),
    "through a view": lambda m, x: (y := m.net(x), y[:, 0].zero_())[0],
    "two calls": lambda m, x: m.net[-1](nn.functional.pad(m.net(x), (0, 1))),
}


@pytest.mark.parametrize("name", CHANGED_OUTPUTS)
@pytest.mark.parametrize("input_std", [None, 0.1])
def test_outputs_that_are_not_the_last_layers_own(name, input_std):
    net, posterior, x = fitted("last_layer", "diag")
    model = Model(CHANGED_OUTPUTS[name], net=net)
    weight, bias = posterior.posterior_precision.rsqrt().split([12, 3])
    stds = {"net.5.weight": weight.view(3, 4), "net.5.bias": bias}
    expected = wg.propagate(model, x, stds, input_std, method="linear")
    torch.testing.assert_close(
        wg.propagate(model, x, None, input_std, posterior=posterior), expected
    )


def test_a_last_layer_adds_to_noise_on_the_input():
    model, posterior, x = fitted("last_layer", "kron")
    both = wg.propagate(model, x, input_std=0.5, posterior=posterior)[1]
    of_input = wg.propagate(model, x, input_std=0.5, method="linear")[1]
    torch.testing.assert_close(both, of_input + posterior._glm_predictive_distribution(x)[1])


def test_a_buffer_that_changed_since_the_fit_is_refused():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    x, posterior = torch.randn(12, 2), laplace.Laplace(model, "classification")
    posterior.fit(DataLoader(TensorDataset(x, torch.randint(3, (12,))), 12))
    assert_same_moments(model, posterior, x)
    model[1].running_var += 0.1
    with pytest.raises(ValueError, match="buffers are not those at which the posterior was fitted"):
        wg.propagate(model, x, posterior=posterior)


@pytest.mark.parametrize(
    "options", [{}, {"joint": True}, {"covariance": "diagonal"}, {"covariance": "low_rank"}]
)
def test_moment_error_takes_a_posterior(options):
    """The outputs are linear in the last layer, so only the draws' own error is left."""
    model, posterior, x = fitted("last_layer", "kron")
    error = wg.diagnostics.moment_error(model, x, posterior=posterior, draws=4000, **options)
    assert 0.3 * error.floor < error.covariance < 2 * error.floor < 0.15 and error.mean < 0.05


def test_moment_error_shows_what_linearising_loses():
    model, posterior, x = fitted("all", "diag")
    linear, real = (
        wg.diagnostics.moment_error(model, x, posterior=posterior, method=method, draws=4000)
        for method in (None, "moments")
    )
    assert linear.variance_ratio < 0.7 and real.variance_ratio == pytest.approx(1, abs=0.15)
