"""The ops under autocast, torch.func, checkpointing and higher derivatives."""

import pytest
import torch
from op_cases import (
    CASES,
    Random,
    assert_near,
    assert_same,
    case,
    every_case,
    leaves,
    scalar,
    values_and_gradients,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import widegauss as wg

every_half = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(params=["native", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", request.param)


@every_case
@every_half
def test_autocast_leaves_small_products_alone(name, half, device, backend):
    function, inputs = case(name, device, torch.float32)

    def cast(*tensors):
        with torch.autocast(device.type, dtype=half):
            return function(*tensors)

    expected = values_and_gradients(function, inputs)
    assert_same(values_and_gradients(cast, inputs), expected)


@every_case
def test_autocast_leaves_their_backward_pass_alone(name, device, backend):
    function, inputs = case(name, device, torch.float32)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        found = values_and_gradients(function, inputs)
    assert_same(found, values_and_gradients(function, inputs))


@every_case
@every_half
def test_sixteen_bit_input_is_computed_in_float32(name, half, device):
    function, inputs = case(name, device, torch.float32)
    inputs = [tensor.to(half) for tensor in inputs]
    results = values_and_gradients(function, inputs)
    expected = values_and_gradients(function, [tensor.float() for tensor in inputs])
    outputs = len(results) - len(inputs)
    assert [t.dtype for t in results] == [torch.float32] * outputs + [half] * len(inputs)
    assert_near(results[:outputs], expected[:outputs])
    assert_near(results[outputs:], expected[outputs:], torch.finfo(half).eps)


@every_case
def test_inference_mode_leaves_nothing_behind(name, device, backend):
    function, inputs = case(name, device)
    with torch.inference_mode():
        results = function(*[tensor.clone() for tensor in inputs])
    assert_same(results, values_and_gradients(function, inputs)[: len(results)])


@every_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant, device):
    function, inputs = case(name, device)
    tensors = leaves(inputs)
    scalar(checkpoint(function, *tensors, use_reentrant=reentrant)).backward()
    assert_same([t.grad for t in tensors], values_and_gradients(function, inputs)[-len(inputs) :])


def test_checkpointing_replays_a_drawn_seed(device):
    random = Random(device)
    inputs, target = random.gaussians(3, 4), random.labels(3, 4)

    def risk(M, Q):
        return (wg.error_probability(M, Q, target, points=2),)

    torch.manual_seed(0)
    expected = values_and_gradients(risk, inputs)
    torch.manual_seed(0)
    saved = values_and_gradients(lambda *t: checkpoint(risk, *t, use_reentrant=False), inputs)
    assert_same(saved, expected)


@every_case
@pytest.mark.parametrize("mapped", ["first", "last", "all"])
def test_vmap_of_values_and_gradients(name, mapped, device):
    function, shared = case(name, device)
    chosen = {"first": [0], "last": [len(shared) - 1], "all": range(len(shared))}[mapped]
    members = [
        [t if i in chosen else shared[i] for i, t in enumerate(case(name, device, seed=seed)[1])]
        for seed in range(3)
    ]
    expected = [
        torch.stack(parts)
        for parts in zip(*[values_and_gradients(function, m) for m in members], strict=True)
    ]
    dims = tuple(1 if i in chosen else None for i in range(len(shared)))
    stacked = [
        torch.stack([m[i] for m in members], 1) if i in chosen else t for i, t in enumerate(shared)
    ]
    gradient = torch.func.grad(lambda *t: scalar(function(*t)), tuple(range(len(shared))))
    results = [*torch.vmap(function, dims)(*stacked), *torch.vmap(gradient, dims)(*stacked)]
    assert_near(results, expected)


def test_backward_through_vmap(device):
    x, *weights = Random(device).network(6, 4, 9, 3)
    per_row = torch.vmap(wg.network_moments, (0, None, None, None, None))
    expected = values_and_gradients(wg.network_moments, [x, *weights])
    assert_near(values_and_gradients(per_row, [x, *weights]), expected)
    assert per_row(x[:0], *weights)[1].shape == (0, 3, 3)


@every_case
def test_func_grad_and_jacrev(name, device, backend):
    function, inputs = case(name, device, rows=2)
    expected = values_and_gradients(function, inputs)[-len(inputs) :]
    for transform in (torch.func.grad, torch.func.jacrev):
        gradient = transform(lambda *t: scalar(function(*t)), tuple(range(len(inputs))))
        assert_near(gradient(*inputs), expected)


@every_case
def test_vectorised_jacobians_and_hessians(name, device, backend):
    function, inputs = case(name, device, rows=2)
    jacobian, hessian = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
    found, expected = (jacobian(function, tuple(inputs), vectorize=on) for on in (True, False))
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs)

    def total(first):
        return scalar(function(first, *inputs[1:]))

    if inputs[0].numel() < 30:
        assert_near([hessian(total, inputs[0], vectorize=True)], [hessian(total, inputs[0])], 1e-10)


# On points, derivatives estimate the true ones: test_correlated_softmax.py compares with those.
@pytest.mark.parametrize("name", [name for name in CASES if name != "correlated_softmax"])
def test_second_derivatives(name, device, backend):
    function, inputs = case(name, device, rows=2)
    assert torch.autograd.gradgradcheck(function, leaves(inputs), fast_mode=True)


@every_case
def test_func_grad_of_grad(name, device):
    found = []
    for ops in (wg, wg.reference):
        function, (first, *rest) = case(name, device, rows=2, ops=ops)
        slope = torch.func.grad(lambda t, f=function, rest=rest: scalar(f(t, *rest)))
        found.append(torch.func.grad(lambda t, slope=slope: slope(t).square().sum())(first))
    assert_near(found[:1], found[1:], 1e-10)


@every_case
def test_forward_mode_raises(name, device):
    function, (first, *rest) = case(name, device)
    tangent = torch.ones_like(first)

    def by_func():
        return torch.func.jvp(lambda t: scalar(function(t, *rest)), (first,), (tangent,))[1]

    def by_duals():
        with forward_ad.dual_level(), torch.no_grad():
            dual = forward_ad.make_dual(first, tangent)
            return forward_ad.unpack_dual(scalar(function(dual, *rest))).tangent

    for derivative in (by_func, by_duals):
        with pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
            derivative()


@every_case
def test_an_input_changed_before_backward_is_noticed(name, device):
    function, inputs = case(name, device)
    tensors = [tensor.clone() for tensor in leaves(inputs)]
    total = scalar(function(*tensors))
    tensors[0].mul_(0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
