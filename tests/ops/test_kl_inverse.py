import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import torch
from op_cases import assert_near, doubled, every_dtype, leaves, values_and_gradients
from torch.utils._python_dispatch import TorchDispatchMode

import widegauss as wg
from widegauss.ops.kl_inverse import kl_interval

# Gaussian risk, penalty and Gaussian bound, from the paper's two tables.
PAPER = [
    (0.0676, 0.0492, 0.1741), (0.0428, 0.1006, 0.1947), (0.0520, 0.0752, 0.1825),
    (0.0515, 0.0757, 0.1823), (0.1114, 0.0821, 0.2773), (0.3265, 0.0155, 0.4120),
    (0.2717, 0.0216, 0.3699), (0.2716, 0.0217, 0.3698),
]  # fmt: skip
RISKS = [0, 1e-310, 1e-200, 1e-30, 1e-9, 1e-3, 0.1, 0.5, 0.9, 1 - 1e-6, 1 - 2**-52, 1]
BUDGETS = [0, 5e-324, 1e-200, 1e-35, 1e-30, 1e-16, 1e-8, 1e-3, 0.1, 1, 5, 36, 800, 1e300, math.inf]


@functools.cache
def pairs():
    rng = np.random.default_rng(0)
    risks = np.concatenate([10 ** rng.uniform(-12, 0, 600), 1 - 10 ** rng.uniform(-12, 0, 400)])
    scattered = zip(risks.tolist(), (10 ** rng.uniform(-18, 2, 1000)).tolist(), strict=True)
    return torch.tensor([*itertools.product(RISKS, BUDGETS), *scattered], dtype=torch.float64).T


def divergence(p, u):
    """kl(p || u), which rises with u above p: so comparing it to the budget places the root."""
    if p == u:
        return 0
    if u in (0, 1):
        return mp.inf
    with mp.workdps(90):
        p, u = mp.mpf(p), mp.mpf(u)
        return (p * mp.log(p / u) if p else 0) + (
            (1 - p) * mp.log1p((u - p) / (1 - u)) if p < 1 else 0
        )


@pytest.mark.parametrize(("risk", "penalty", "bound"), PAPER)
def test_the_papers_rows(risk, penalty, bound, device):
    assert wg.kl_inverse(risk, penalty) == pytest.approx(bound, abs=2e-4)
    upper = wg.kl_inverse(torch.tensor(risk, device=device), penalty)
    assert upper.item() == pytest.approx(bound, abs=2e-4)


@every_dtype
def test_never_below_the_root_and_tight(dtype, device):
    risk, budget = pairs().to(device, dtype)
    upper = wg.kl_inverse(risk, budget)
    slack, floor = (3e-7, 1e-44) if dtype == torch.float32 else (1e-14, 1e-295)
    for p, b, u in zip(risk.tolist(), budget.tolist(), upper.tolist(), strict=True):
        assert p <= u <= 1
        assert u == 1 or divergence(p, u) >= b, (p, b)
        less = u * (1 - slack) - floor
        assert less <= p or divergence(p, less) < b, (p, b)


def test_the_twin_is_never_below_the_root(device):
    risk, budget = pairs().to(device)
    upper = wg.reference.kl_inverse(risk, budget)
    torch.testing.assert_close(upper, wg.kl_inverse(risk, budget), rtol=1e-14, atol=0)
    for p, b, u in zip(risk.tolist(), budget.tolist(), upper.tolist(), strict=True):
        assert u == 1 or divergence(p, u) >= b, (p, b)


def test_floats_are_never_below_the_root_and_tight():
    for p, b in pairs().T.tolist():
        u = wg.kl_inverse(p, b)
        assert isinstance(u, float) and p <= u <= 1
        assert u == 1 or divergence(p, u) >= b, (p, b)
        less = u * (1 - 1e-14) - 1e-295
        assert less <= p or divergence(p, less) < b, (p, b)


@every_dtype
def test_monotone(dtype, device):
    generator = torch.Generator().manual_seed(0)
    risk = torch.cat([torch.tensor([0.0, 1.0]), torch.rand(200, generator=generator) ** 3])
    budget = torch.cat([torch.tensor([0, math.inf]), torch.logspace(-12, 3, 200)])
    risk, budget = (t.sort().values.to(device, dtype) for t in (risk, budget))
    upper = wg.kl_inverse(risk[:, None], budget)
    assert (upper.diff(dim=0) >= 0).all() and (upper.diff(dim=1) >= 0).all()
    assert torch.equal(upper[:, 0], risk) and (upper[:, -1] == 1).all() and (upper[-1] == 1).all()


@every_dtype
def test_gradients_are_finite_at_the_edges(dtype, device):
    grid = itertools.product([0, 1e-20, 0.5, 1], [0, 1e-12, 0.1, 50, math.inf])
    inputs = leaves(torch.tensor(list(grid), dtype=dtype, device=device).T)
    for gradient in torch.autograd.grad(wg.kl_inverse(*inputs).sum(), inputs):
        assert gradient.isfinite().all() and (gradient >= 0).all()


@pytest.mark.parametrize(
    ("risk", "budget", "named"),
    [(-0.1, 1, "risk"), (1.1, 1, "risk"), (math.nan, 1, "risk"), (0.1, -1, "budget"),
     (0.1, math.nan, "budget"), (1, math.nan, "budget"), (math.nan, 0, "risk")],
)  # fmt: skip
def test_out_of_range(risk, budget, named, device):
    with pytest.raises(ValueError, match=named):
        wg.kl_inverse(risk, budget)
    inputs = leaves(torch.tensor([risk, budget], device=device))
    upper = wg.kl_inverse(*inputs)
    assert upper.isnan() and all(g.isnan() for g in torch.autograd.grad(upper, inputs))


@pytest.mark.parametrize("mean", [0, 1e-9, 0.3, 1])
@pytest.mark.parametrize("budget", [1e-12, 0.01, 3])
def test_the_interval_holds_both_roots(mean, budget):
    lower, upper = kl_interval(mean, budget)
    assert 0 <= lower <= mean <= upper == wg.kl_inverse(mean, budget)
    assert lower == 0 or divergence(mean, lower) >= budget
    assert lower + 1e-12 > mean or divergence(mean, lower + 1e-12) < budget


def test_a_float32_risk_with_a_float_budget_is_rounded_up(device):
    risk = torch.linspace(0, 1, 200, device=device)
    upper = wg.kl_inverse(risk, 0.01)
    assert upper.dtype == torch.float32
    assert (upper >= wg.kl_inverse(risk.double(), 0.01)).all()


def test_floats_need_no_device():
    with torch.device("meta"):
        assert wg.kl_inverse(0.0, 0.5) == pytest.approx(1 - math.exp(-0.5))
        assert wg.Objective(examples=100)(0.1, 3.0).item() < 1


@every_dtype
def test_the_objective_is_a_bound_that_always_has_a_gradient(dtype, device, monkeypatch):
    grid = itertools.product([1e-3, 0.5, 0.9, 0.999, 1, 2.5], [0, 30, 300, 1000, 7000, 1e5])
    inputs = list(torch.tensor(list(grid), dtype=dtype, device=device).T)
    objective = wg.Objective("invkl", examples=2000)
    found = values_and_gradients(lambda *t: (objective(*t),), inputs)
    risk, kl = leaves(doubled(inputs))
    tight = wg.kl_inverse(risk.clamp(max=1), objective.penalty(kl))
    loose = wg.Objective("mcallester", examples=2000)(risk, kl)
    bound = objective(risk, kl)
    assert_near([bound], [torch.where(1 - tight > 0.01 * (1 - risk).clamp(min=0), tight, loose)])
    assert (found[0] >= tight - 1e-15).all()
    grad_risk, grad_kl = torch.autograd.grad(bound.sum(), [risk, kl])
    assert grad_risk.min() > 0.04 and grad_kl.min() * 2000 > 0.01
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    assert_near(found, values_and_gradients(lambda *t: (objective(*t),), doubled(inputs)))


def test_the_objective_is_one_op(device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op.overloadpacket))
            return op(*args, **(kwargs or {}))

    risk, kl = leaves(torch.tensor([0.1, 30.0], device=device))
    with Watch():
        wg.Objective("invkl", examples=2000)(risk, kl)
    assert seen == ["widegauss.invkl_objective_and_slopes"]
