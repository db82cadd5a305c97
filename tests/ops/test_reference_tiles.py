"""The reference gives the same in tiles as whole, and its memory does not grow with the width."""

import pytest
import torch
from peak_bytes import PeakBytes

import widegauss as wg
from widegauss import reference
from widegauss.activations import resolve
from widegauss.formulas import sampling as plain_sampling
from widegauss.formulas import tiles
from widegauss.ops.selftest import Inputs


def tiles_of(monkeypatch, units):
    monkeypatch.setattr(tiles, "LEAST_UNITS", units)
    monkeypatch.setattr(tiles, "CPU_ELEMENTS", 1)


def output(module, std_shape=None, **options):
    mean, var, weight_mean, weight_std = Inputs(torch.float64).layer(4, 11, 3)
    if std_shape is not None:
        var, weight_std = var[:, :1], weight_std[std_shape]
    tensors = [mean, var, weight_mean, weight_std]
    return lambda *t: module.output_moments(*t, bias_std=0.3, **options), tensors


def network(module, std_shape=..., **options):
    draw = Inputs(torch.float64)
    (mean0, std0), (bias_mean, bias_std) = draw.gaussians(11, 11), draw.gaussians(11)
    layers = [mean0, std0[std_shape], *draw.gaussians(3, 11)]

    def function(x, bias_mean, bias_std, *layers):
        biases = {"bias_mean0": bias_mean, "bias_std0": bias_std, "bias_mean1": 0.5}
        return module.network_moments(x, *layers, **biases, **options)

    return function, [draw.normal(2, 2, 11), bias_mean, bias_std[0], *layers]


def everything(function, tensors):
    """Results, first and second derivatives, and gradients for each of a batch of first tensors."""

    def loss(*tensors):
        return sum(result.sin().sum() for result in function(*tensors))

    leaves = [t.clone().requires_grad_() for t in tensors]
    first = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), leaves)
    each = torch.vmap(lambda x: torch.func.grad(loss, 3)(x, *tensors[1:]))
    return function(*tensors), first, second, each(torch.stack([tensors[0], -tensors[0]]))


@pytest.mark.parametrize("module", [reference, wg], ids=["reference", "fallback"])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (output, {}),
        (output, {"std_shape": (0, 0), "covariance": "diagonal"}),
        (network, {}),
        (network, {"std_shape": 0, "activation": "sin"}),  # one for each input, as many as units
    ],
)
def test_tiles_give_what_the_whole_gives(module, make, options, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    whole = everything(*make(reference, **options))
    tiles_of(monkeypatch, 5)  # the last tile has one unit
    torch.testing.assert_close(everything(*make(module, **options)), whole, rtol=1e-9, atol=1e-9)


def test_forward_mode_works_in_tiles(monkeypatch):
    function, tensors = output(reference)
    whole = torch.func.jvp(function, tuple(tensors), tuple(tensors))
    tiles_of(monkeypatch, 5)
    torch.testing.assert_close(torch.func.jvp(function, tuple(tensors), tuple(tensors)), whole)


def test_tiles_draw_what_the_whole_draws(monkeypatch):
    args = (*Inputs(torch.float64).layer(3, 11, 2), torch.tensor(7), [2, 5, 9, 4], 6)
    whole = plain_sampling.conditional_moments(*args, resolve("relu"))
    tiles_of(monkeypatch, 5)
    torch.testing.assert_close(plain_sampling.conditional_moments(*args, resolve("relu")), whole)


def test_memory_is_flat_forward_and_backward(monkeypatch):
    def peak(width):
        draw = Inputs(torch.float32)
        weights = [
            t.requires_grad_() for t in (*draw.gaussians(width, 2), *draw.gaussians(2, width))
        ]
        x = draw.normal(256, 2)
        with PeakBytes() as memory:
            M, Q = reference.network_moments(x, *weights)
            (M.sum() + Q.sum()).backward()
        return memory.peak

    whole = peak(512)
    tiles_of(monkeypatch, 32)
    assert peak(512) < 1.2 * peak(64) < whole / 4
