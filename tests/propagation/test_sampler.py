"""Draws under vmap are those of the model, and suit any device."""

import random
from functools import partial

import pytest
import torch
from oracles import Model
from torch import nn
from torch.nn import functional as F

import widegauss as wg
from widegauss.propagation.model import generators, modes, sampler


def test_a_small_model_takes_its_draws_together(monkeypatch):
    model, calls = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), []
    model.register_forward_hook(lambda *_, add=calls.append: add(None))
    arguments = model, torch.randn(2, 3), 0.3, 0.3
    options = {"outputs": lambda y: (9 * y).round(), "draws": 100}
    together = wg.propagate(*arguments, **options)
    assert len(calls) < 15
    monkeypatch.setattr(sampler, "_AT_ONCE", 1)
    torch.testing.assert_close(wg.propagate(*arguments, **options), together, rtol=0.01, atol=0.01)
    assert len(calls) > 200


def test_pythons_own_random_numbers_are_not_shared_by_the_draws():
    numbers = random.Random(0)
    model = Model(lambda m, x: x + numbers.gauss(0, 1))
    D = wg.propagate(model, torch.zeros(1, 1), None, 0.1, covariance="diagonal", draws=300)[1]
    assert float(D) == pytest.approx(1.01, rel=0.25)


def test_the_normals_are_independent(device):
    like = torch.zeros((), device=device)
    streams = [generators.normals(0, stream, range(20_000), (5,), like) for stream in (1, 2)]
    found = torch.cat(streams, 1).T.cov()
    torch.testing.assert_close(found, torch.eye(10, device=device), rtol=0, atol=0.04)
    assert torch.equal(generators.normals(0, 1, range(7, 9), (5,), like), streams[0][7:9])


def test_a_device_has_one_generator_under_both_its_names(device):
    of = generators.seeded(0)
    assert of(torch.device(device.type)) is of(torch.device(device.type, 0))


def test_draws_run_at_full_precision(request):
    switch = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    seen = []

    def forward(m, x, note=seen.append):
        note(switch.fp32_precision)
        return x

    wg.propagate(Model(forward), torch.ones(1, 1), input_std=0.1)
    assert seen[:2] == ["tf32"] * 2 and set(seen[2:]) == {"ieee"}


def test_a_saved_attention_mask_keeps_its_strides():
    query = torch.randn(2, 2, 5, 8, requires_grad=True)
    mask = torch.randn(1, 1, 5, 8)[..., :5].expand(2, 2, 5, 5)
    with modes.SavingCopies():
        result = F.scaled_dot_product_attention(query, query, query, mask)
    saved = result.grad_fn._saved_attn_mask
    assert saved.stride() == mask.stride() and saved.data_ptr() != mask.data_ptr()
    assert torch.equal(saved, mask)


@pytest.mark.parametrize("options", [{"covariance": "low_rank", "rank": 2}, {"draws": 0}])
def test_it_calls_nothing_that_a_gpu_cannot_do_deterministically(options):
    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    layers = {"table": nn.Embedding(50, 4), "head": nn.Linear(4, 20)}
    model, called = Model(lambda m, x: m.head(m.table(x).mean(1)), **layers), set()
    stds = {n: torch.full_like(p, 1e-3, requires_grad=True) for n, p in model.named_parameters()}
    with Watching():
        Q = wg.propagate(model, torch.tensor([[1, 1, 3]]), stds, **options)[1]
        Q[0].sum().backward()
    assert "mm" in called and not called & {
        "take",
        "put",
        "put_",
        "median",
        "nanmedian",
        "kthvalue",
    }


@pytest.mark.parametrize("method", ["moments", "linear"])
def test_with_no_noise_any_model_has_its_plain_outputs(method):
    model, x = Model(lambda m, x: torch.func.vmap(torch.sin)(x)), torch.randn(2, 3)
    found = wg.propagate(model, x, method=method)
    torch.testing.assert_close(found, (x.sin(), x.new_zeros(2, 3, 3)))
