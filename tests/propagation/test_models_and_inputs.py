"""The models, arguments and spellings that `propagate` takes, and that it leaves them alone."""

import copy
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from oracles import Model, assert_linearises, closed_form
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

import widegauss as wg
from widegauss.propagation.covariance import batching, sums
from widegauss.propagation.noise import terms


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def test_threads_share_a_model_with_plain_calls_and_with_random_numbers():
    model, x = mlp(), torch.randn(4, 3)
    jobs = [lambda: wg.propagate(model, x, 0.05), lambda: (torch.rand(9), model(x))[1]] * 4
    expected, parameters = [job() for job in jobs], list(model.parameters())
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda job: job(), jobs)), expected)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_hooks_and_outputs_that_refer_to_the_model_see_the_copy():
    model, x = Model(lambda m, x: m.body(x), body=mlp()), torch.randn(4, 3)
    model.features = {}
    model.body[1].register_forward_hook(lambda _, args, h: model.features.update(hidden=h))
    found = wg.propagate(model, x, 0.05, outputs=lambda _: model.body[2](model.features["hidden"]))
    assert model.features == {}
    torch.testing.assert_close(found, wg.propagate(model, x, 0.05))


def test_a_cache_is_filled_anew_for_each_draw():
    model = Model(lambda m, x: x * m.cache.setdefault("w", 3 * m.w), w=torch.ones(2), cache={})
    _, D = wg.propagate(model, torch.ones(1, 2), 1.0, covariance="diagonal")
    assert model.cache == {} and D.tolist() == [[9, 9]]


class Memory:
    def __init__(self):
        self.value = None

    def keep(self, value):
        self.value = value if self.value is None else self.value
        return self.value


def test_a_cache_in_an_object_is_filled_anew_too():
    model = Model(lambda m, x: x * m.memory.keep(3 * m.w), w=torch.ones(2), memory=Memory())
    _, D = wg.propagate(model, torch.ones(1, 2), 1.0, covariance="diagonal")
    assert model.memory.value is None and D.tolist() == [[9, 9]]


def test_a_change_before_the_backward_pass_is_ignored_or_refused():
    model, x, factor = Model(lambda m, x: m.scale * x, scale=2.0), torch.ones(1, 1), 1.0
    first, second = (
        wg.propagate(model, x.requires_grad_(), None, 0.1, outputs=lambda y: factor * y)[0]
        for _ in range(2)
    )
    model.scale = 7.0
    assert torch.autograd.grad(first, x)[0].item() == 2
    factor = 3.0
    with pytest.raises(RuntimeError, match="has changed since the call"):
        second.backward()


def test_a_batch_is_not_cut_between_rows_that_interact(device, monkeypatch):
    def forward(m, x, group):
        return (group[:, None] == group).to(x) @ m.a(x)

    model = Model(forward, a=nn.Linear(2, 2)).to(device, torch.float64)
    x = torch.randn(4, 2, dtype=torch.float64, device=device)
    monkeypatch.setattr(batching, "_budget", lambda device: 1)
    assert_linearises(model, (x, torch.tensor([0, 1, 1, 2], device=device)), noisy_input=False)


@dataclass
class Cloud:
    points: torch.Tensor
    extras: UserDict


def test_input_std_reaches_inside_an_argument(device):
    a, b = torch.randn(2, 3, 2, device=device)
    model = Model(lambda m, cloud: cloud.points.mul_(2) + 3 * cloud.extras["colours"])
    cloud, before = Cloud(a, UserDict(colours=b)), a.clone()
    for x, input_std, variance in [
        (cloud, {"points": 1.0}, 4.0),
        ((cloud,), ({"extras": 1.0},), 9.0),
        ({"cloud": cloud}, {"cloud": {"points": 0.5, "extras": {"colours": 1.0}}}, 10.0),
    ]:
        found = wg.propagate(model, x, input_std=input_std, covariance="diagonal")
        torch.testing.assert_close(found, (2 * before + 3 * b, torch.full_like(a, variance)))
    with pytest.raises(ValueError, match=r"x.points, x.extras\['colours'\].*must say which"):
        wg.propagate(model, cloud, input_std=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_model_gives_the_results_of_its_float32_copy(dtype, device):
    model = Model(lambda m, x: m.body(x.to(dtype)), body=mlp()).to(device, dtype)
    x = torch.randn(4, 3, device=device).to(dtype)
    M, Q = wg.propagate(model, x, 0.01, 0.01)
    wide = copy.deepcopy(model.body).float()
    torch.testing.assert_close((M, Q), wg.propagate(wide, x.float(), 0.01, 0.01))
    Q.sum().backward()
    assert model.body[0].weight.grad.dtype == dtype


def test_wrappers_and_sparse_inputs_change_nothing(device):
    model, x = mlp().to(device), torch.randn(4, 3, device=device).relu()
    expected = wg.propagate(model, x, 0.05)
    exported = torch.export.export(model, (x,)).module()
    for each in (nn.DataParallel(model), x), (model, x.to_sparse()), (exported, x):
        torch.testing.assert_close(wg.propagate(*each, 0.05), expected)


def attend(x, *args, **kwargs):
    return F.scaled_dot_product_attention(x[:, :, 1:], x, x.tanh(), *args, **kwargs)


def hinted(x):
    """Torch believes `is_causal`, whatever the mask."""
    eye = torch.eye(3, dtype=x.dtype)
    layers = (3, 1, eye.repeat(3, 1), None, None, None, False, 0.0, eye, None)
    options = {"need_weights": False, "attn_mask": eye, "is_causal": True}
    return F.multi_head_attention_forward(x, x, x, *layers, **options)[0]


SPELLINGS = {
    "causal_bias": lambda x: attend(x, causal_lower_right(2, 3)),
    "causal_hint": lambda x: hinted(x[:, 0].transpose(0, 1)).transpose(0, 1),
    "numpy_keywords": lambda x: x.sum(axis=1, keepdims=True) + x.softmax(axis=np.int64(2)),
    "keywords": lambda x: torch.baddbmm(x[:, 0], batch2=x[:, 1], batch1=x[:, 0].tanh()),
    "window": lambda x: F.avg_pool2d(x, [2], [1]),
    "numpy_padding": lambda x: F.conv2d(x, x.new_ones(1, 2, 2, 2), padding=np.int32(1)),
    "integers": lambda x: torch.cat([x, torch.ones_like(x).long()], 1).square(),
    "distances": lambda x: torch.cdist(x[:, 0], x[:, 1]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_has_the_right_closed_form(name):
    model = Model(lambda m, x: SPELLINGS[name](x * m.scale).flatten(1), scale=torch.randn(3))
    assert_linearises(model.double(), torch.randn(2, 2, 3, 3, dtype=torch.float64))


def test_a_jacobian_in_many_blocks(device, monkeypatch):
    monkeypatch.setattr(terms, "_CPU_TILE", 30)
    monkeypatch.setattr(terms, "_GPU_TILE", 30)
    model = nn.Sequential(nn.Conv1d(2, 5, 2), nn.Tanh(), nn.Linear(3, 7), nn.Flatten())
    model = model.append(nn.Linear(35, 2)).to(device, torch.float64)
    x = torch.randn(3, 2, 4, dtype=torch.float64, device=device)
    assert_linearises(model, x)
    assert wg.propagate(model, x, 1e-4, report=True)[2].pairs == 4


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_guess_at_the_batch_dimension_is_checked(batch_first, monkeypatch):
    """As on a GPU."""
    model = Model(lambda m, x: m.a(x).sum(1) if batch_first else m.a(x.transpose(0, 1)).sum(0))
    model.a, x = mlp(), torch.randn(2, 2, 3)
    expected = closed_form(model, x, 0.1)
    monkeypatch.setattr(sums, "_reads_are_slow", lambda M: True)
    torch.testing.assert_close(closed_form(model, x, 0.1), expected)
