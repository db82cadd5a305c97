"""The packed matrix product, the rule that picks it, and the kernel of the downward pass."""

import itertools
import random
from unittest import mock

import pytest
import torch
from op_cases import Random, assert_near, every_dtype, native_calls, values_and_gradients

import widegauss as wg
from widegauss import native
from widegauss.formulas import deep
from widegauss.ops import descent, products
from widegauss.ops.dense import dense

CPU = torch.device("cpu")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def packed(left, right, square=False, scale=1.0, times=None, out=None, add=False, rounds=False):
    out = torch.full((len(left), right.shape[1]), torch.nan) if out is None else out
    native.kernels(CPU).matrix_product.default(left, right, square, scale, times, out, add, rounds)
    return out


def through_mkl(left, right, square, scale, times, out, add, rounds):
    assert rounds
    with (
        mock.patch.object(products, "_processor", lambda _: (True, True)),
        mock.patch.multiple(products, _LARGE=1, _THINNEST=1),
    ):
        options = {"square": square, "scale": scale, "times": times, "out": out, "add": add}
        products.product(products._RoundingKernels(native.kernels(CPU)), left, right, **options)


def matrix(rows, columns, layout):
    if layout == "expanded":
        return torch.randn(rows, 1).expand(rows, columns)
    if layout == "strided":
        return torch.randn(2 * rows, 3 * columns)[::2, 1::3]
    return torch.randn(columns, rows).T if layout == "columns" else torch.randn(rows, columns)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("route", "rounds"), [(packed, False), (packed, True), (through_mkl, True)]
)
def test_a_product_matches_float64_at_every_edge_and_layout(route, rounds, seed, threads):
    if route is through_mkl and not native.kernels(CPU).has_mkl():
        pytest.skip("this torch has no MKL")
    torch.manual_seed(seed), threads(1 + seed % 4)
    pick, layouts = random.Random(seed).choice, ["rows", "columns", "strided", "expanded"]
    for left_layout, right_layout in itertools.product(layouts, repeat=2):
        rows, depth = pick([1, 5, 6, 7, 49, 131]), pick([1, 3, 8, 513, 1030, 2051])
        columns, scale = pick([1, 9, 16, 33, 64, 79, 601]), pick([1.0, -2.0])
        left, right = matrix(rows, depth, left_layout), matrix(depth, columns, right_layout)
        times = pick([None, matrix(rows, columns, pick(layouts))])
        square, add = pick([False, True]), pick([False, True])
        frame = torch.randn(rows + 2, columns + 2)
        expected = frame.double()
        factors = [left, right * right if square else right]
        first, second = (t.bfloat16().double() if rounds else t.double() for t in factors)
        wanted = scale * first @ second
        wanted = wanted if times is None else wanted * times
        expected[1:-1, 1:-1] = wanted + add * expected[1:-1, 1:-1]
        if not add:
            frame[1:-1, 1:-1] = torch.nan
        route(left, right, square, scale, times, frame[1:-1, 1:-1], add, rounds)
        assert (frame - expected).abs().max() < 5e-6 * expected.abs().max()


def test_a_rows_bits_depend_on_neither_the_threads_nor_its_place_in_the_batch(threads):
    left, right, times = torch.randn(131, 700), torch.randn(700, 333), torch.randn(131, 333)
    threads(1)
    alone = packed(left, right, True, 0.3, times)
    for count in (2, 3, 8):
        threads(count)
        assert torch.equal(packed(left, right, True, 0.3, times), alone)
    assert torch.equal(packed(left[7:12], right, True, 0.3, times[7:12]), alone[7:12])


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("rows", [3, 13])
def test_a_nan_reaches_only_its_row_or_its_column(rows, layout, rounds):
    left, right = matrix(rows, 21, layout), matrix(21, 37, layout)
    left[-1, 20] = torch.nan
    right.view(torch.int32)[0, 36] = -1  # a NaN that rounding up would turn into zero
    assert torch.equal(packed(left, right, rounds=rounds).isnan(), (left @ right).isnan())


def test_operands_that_do_not_fit_are_refused():
    left, right = torch.ones(3, 4), torch.ones(4, 5)
    for name, call in {
        "right": lambda: packed(left, right.T),
        "left": lambda: packed(left.double(), right.double()),
        "times": lambda: packed(left, right, times=right),
        "out": lambda: packed(left, right, out=torch.ones(5, 3).T),
    }.items():
        with pytest.raises((ValueError, TypeError), match=name):
            call()


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(
    ("wide_vectors", "intel", "dtype", "size", "expected"),
    [
        (True, False, torch.float32, 128, True),
        (True, True, torch.float32, 128, True),
        (False, False, torch.float32, 128, False),
        (True, False, torch.float64, 128, False),
        (True, True, torch.float32, 5, True),
    ],
)
def test_the_route_follows_from_the_processor_and_the_shape(
    wide_vectors, intel, dtype, size, expected, squared, monkeypatch
):
    monkeypatch.setattr(products, "_processor", lambda _: (wide_vectors, intel))
    inputs, found = list(Random(CPU, dtype).normal(2, size, size)), []
    calls = native_calls(
        lambda: found.extend(values_and_gradients(lambda *t: [dense(*t, squared)], inputs)), CPU
    )
    assert ("matrix_product" in calls) == expected
    plain = values_and_gradients(lambda x, w: [x @ (w ** (1 + squared)).T], inputs)
    assert_near(found, plain)


def test_certifying_takes_the_same_route(monkeypatch):
    monkeypatch.setattr(products, "_processor", lambda _: (True, False))
    net, x, y = wg.WideNet(4, [128, 128], 2), torch.randn(128, 4), torch.arange(128) % 2
    assert "matrix_product" in native_calls(lambda: wg.certify(net, x, y, passes=2), CPU)


@every_dtype
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("rows", "q", "units"), [(1, 1, 1), (5, 10, 37), (37, 7, 1100)])
def test_the_downward_pass_matches_the_reference(
    rows, q, units, shared, diagonal, dtype, device, threads, monkeypatch
):
    threads(3), monkeypatch.setattr(descent, "_TILE", 1)
    draw = Random(device, dtype)
    G = draw.normal(units, q).T if shared else draw.normal(q, rows, units).transpose(0, 1)
    inputs = [draw.positive(rows, units), draw.normal(units, rows).T, G, draw.normal(units, 9)]

    def both(module):
        def function(variance, slope, G, weight):
            gram = module.weighted_gram(variance, G, diagonal)
            return [gram, *module.descend(variance, slope, G, weight, diagonal)]

        return values_and_gradients(function, inputs)

    found = []
    calls = native_calls(lambda: found.extend(both(descent)), device)
    assert {"weighted_gram", "weighted_gram_backward"} <= calls
    assert_near(found, both(deep))
