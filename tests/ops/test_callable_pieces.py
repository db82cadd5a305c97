"""A callable gives the same in pieces as whole, and its memory is that of the inputs."""

import pytest
import torch
from op_cases import Random, leaves
from peak_bytes import PeakBytes
from torch import nn

import widegauss as wg
from widegauss.activations.quadrature import VALUES_PER_ELEMENT
from widegauss.formulas import tiles

UNITS = 6


class Snake(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = nn.Parameter(rate)

    def forward(self, y):
        return y + torch.sin(self.rate * y) ** 2


class Scaled(torch.autograd.Function):
    """Its arguments pass through none of torch's functions, and it fails under torch.func."""

    @staticmethod
    def forward(ctx, y, rate):
        ctx.save_for_backward(y, rate)
        return y * rate

    @staticmethod
    def backward(ctx, grad):
        y, rate = ctx.saved_tensors
        return grad * rate, (grad * y).sum(0)


def two_rates(rate):
    """One is made from the other."""
    other = rate.sum()
    return lambda y: (rate * y).tanh() * other


def by_place(_):
    """It holds no tensor, and takes any shape."""
    return lambda y: torch.cat([y[..., :1].sin(), y[..., 1:].tanh()], -1)


ACTIVATIONS = {
    "no tensors": lambda rate: nn.Mish(inplace=True),
    "one rate": lambda rate: lambda y: (rate[0] * y).tanh(),
    "a rate for each unit": lambda rate: lambda y: (rate * y).tanh(),
    "two rates": two_rates,
    "a hidden rate": lambda rate: lambda y: Scaled.apply(y, rate).tanh(),
    "a function for each unit": by_place,
    "a slope for each unit": wg.LeakyReLU,
    "a slope for each row": lambda rate: wg.LeakyReLU(rate[:3, None]),
}
OPS = {
    "activation": lambda phi, x, *_: wg.activation_moments(x, x.exp(), activation=phi),
    "output": lambda phi, x, *w: wg.output_moments(x, 0.5, *w[2:], activation=phi),
    "network": lambda phi, *tensors: wg.network_moments(*tensors, activation=phi),
    "deep": lambda phi, x, *w: wg.deep_moments(x, [w[:2], w[:2], w[2:]], phi),
}


@pytest.mark.parametrize(
    ("op", "name"),
    [
        *((op, name) for op in ("activation", "network") for name in ACTIVATIONS),
        ("output", "one rate"),
        ("deep", "a rate for each unit"),
    ],
)
def test_pieces_give_what_the_whole_gives(op, name, monkeypatch):
    def everything():
        random = Random("cpu")
        log_rate, *tensors = leaves([random.normal(UNITS) / 4, *random.network(3, UNITS, UNITS, 2)])
        rate = log_rate.exp()  # so that the activation reads a tensor that is no leaf
        results = OPS[op](ACTIVATIONS[name](rate), *tensors)
        options = {"inputs": [rate, *tensors], "materialize_grads": True}
        first = torch.autograd.grad(
            sum(t.sin().sum() for t in results), create_graph=True, **options
        )
        return results, first, torch.autograd.grad(sum(g.square().sum() for g in first), **options)

    whole = everything()
    # A network's rows go two at a time, and the quadrature of each pair in smaller pieces.
    monkeypatch.setattr(
        tiles, "CPU_ELEMENTS", 2 * UNITS if op == "network" else 4 * VALUES_PER_ELEMENT
    )
    torch.testing.assert_close(everything(), whole, rtol=1e-9, atol=1e-9)


def test_transforms_work_in_pieces(monkeypatch):
    def function(x):
        return wg.reference.activation_moments(x, 0.5, activation=nn.Softsign())[1].sum()

    def everything():
        x = Random("cpu").normal(2, 3, UNITS)
        batched = torch.autograd.functional.jacobian(function, x, vectorize=True)
        mapped = torch.vmap(torch.func.grad(function))(x)
        return batched, mapped, torch.func.jvp(function, (x,), (x,))

    whole = everything()
    monkeypatch.setattr(tiles, "CPU_ELEMENTS", 1)
    torch.testing.assert_close(everything(), whole)


def test_backward_sees_the_activation_that_forward_saw(monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.snake = Snake(torch.ones(UNITS, dtype=torch.float64))

        def forward(self, *tensors):
            return wg.network_moments(*tensors, activation=self.snake)[1].sum()

    def gradient():
        (rate,) = leaves([Random("cpu").positive(UNITS)])
        tensors = tuple(Random("cpu").network(3, 2, UNITS, 2))
        loss = torch.func.functional_call(Model(), {"snake.rate": rate}, tensors)
        return torch.autograd.grad(loss, rate)

    whole = gradient()
    monkeypatch.setattr(tiles, "CPU_ELEMENTS", 1)
    torch.testing.assert_close(gradient(), whole)

    rate, (x,) = 1.0, leaves([torch.ones(3, 2)])
    mean, _ = wg.activation_moments(x, 1.0, activation=lambda y: (rate * y).tanh())
    rate = 2.0
    with pytest.raises(RuntimeError, match="changed between the forward and the backward pass"):
        mean.sum().backward()


@pytest.mark.parametrize(("op", "rows"), [("activation", 1), *((op, 64) for op in OPS)])
def test_memory_is_that_of_the_inputs(op, rows, monkeypatch):
    """Whole, quadrature alone would hold over a thousand times the hidden units."""
    random, width = Random("cpu", torch.float32), 64 * 64 // rows
    x, weights = random.normal(rows, width), (*random.layer(64, 64), *random.layer(2, 64))
    monkeypatch.setattr(tiles, "CPU_ELEMENTS", 128 * VALUES_PER_ELEMENT)
    with PeakBytes() as memory:
        results = OPS[op](Snake(torch.tensor(0.5)), *leaves([x, *weights]))
        sum(result.sum() for result in results).backward()
    a_piece = 45 * 4 * tiles.CPU_ELEMENTS
    assert memory.peak < a_piece + 40 * x.nbytes < 300 * x.nbytes


def test_a_network_keeps_no_hidden_units(monkeypatch):
    def peak(rows):
        tensors = leaves(Random("cpu", torch.float32).network(rows, 2, 256, 2))
        with PeakBytes() as memory:
            wg.network_moments(*tensors, activation=nn.PReLU())[1].sum().backward()
        return memory.peak

    whole = peak(256)
    monkeypatch.setattr(tiles, "CPU_ELEMENTS", 16 * 256)
    assert peak(256) < 1.2 * peak(32) < whole / 4
