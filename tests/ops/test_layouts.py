"""Strides, and offsets beyond 32 bits."""

import mmap

import pytest
import torch
from op_cases import (
    Random,
    assert_near,
    assert_same,
    case,
    every_case,
    leaves,
    values_and_gradients,
)

import widegauss as wg


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(tensor):
    """Every other entry of a tensor of NaN, from an odd address."""
    room = tensor.new_full([2 * size + 1 for size in tensor.shape], float("nan"))
    return room[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def inset(tensor):
    """Whole rows, between columns of NaN."""
    return torch.nn.functional.pad(tensor, (1, 2), value=float("nan"))[..., 1:-2]


@every_case
@pytest.mark.parametrize("layout", [transposed, sliced, inset])
def test_strided_inputs(name, layout, device):
    function, inputs = case(name, device)
    results = values_and_gradients(function, [layout(tensor) for tensor in inputs])
    assert_near(results, values_and_gradients(function, inputs))


@pytest.mark.parametrize("layout", [transposed, sliced, inset])
def test_strided_inputs_of_many_tiles(layout, device):
    inputs = Random(device, torch.float32).output(29, 1088, 3)
    results = values_and_gradients(wg.output_moments, [layout(tensor) for tensor in inputs])
    assert_near(results, values_and_gradients(wg.output_moments, inputs))


@every_case
@pytest.mark.parametrize("dim", [0, 1])
def test_expanded_inputs(name, dim, device):
    function, inputs = case(name, device)
    inputs = [t.narrow(dim, 0, 1).expand_as(t) if t.dim() == 2 else t for t in inputs]
    expected = values_and_gradients(function, [tensor.contiguous() for tensor in inputs])
    assert_near(values_and_gradients(function, inputs), expected)


@every_case
def test_incoming_gradients_may_be_expanded_strided_or_absent(name, device):
    function, inputs = case(name, device)
    tensors = leaves(inputs)
    results = function(*tensors)

    def gradients(outputs, incoming):
        return torch.autograd.grad(outputs, tensors, incoming, True, materialize_grads=True)

    for kept in results:
        dense = [torch.full_like(result, result is kept) for result in results]
        assert_near(gradients(kept.sum(), None), gradients(results, dense))
    dense = [Random(device).normal(*result.shape) for result in results]
    strided = [sliced(tensor) for tensor in dense]
    assert_near(gradients(results, strided), gradients(results, dense))
    assert_same(strided, dense)


@pytest.fixture
def huge(device):
    """Over 2^31 floats, of which only the pages that a test touches take memory."""
    size = 2**31 + 2**20
    if device.type == "cuda":
        if torch.cuda.mem_get_info(device)[0] < 5 * size:
            pytest.skip("needs 10 GiB of free GPU memory")
        return torch.empty(size, device=device)
    try:
        pages = mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0))
    except OSError:
        pytest.skip("the system will not map 8 GiB")
    return torch.frombuffer(pages, dtype=torch.float32)


@pytest.mark.parametrize("name", ["activation_moments", "output_moments", "network_moments"])
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_beyond_32_bits(name, dim, huge, device):
    function, inputs = case(name, device, torch.float32)
    spread = []
    for i, tensor in enumerate(inputs):
        strides = [1, 1]
        strides[dim] = 2**31 // (tensor.shape[dim] - 1) + 1
        spread.append(huge.as_strided(tensor.shape, strides, 1000 * i).copy_(tensor))
    assert_near(values_and_gradients(function, spread), values_and_gradients(function, inputs))


def test_more_than_2_to_the_31_elements(device):
    rows, units = 2**15 + 1, 2**16
    mean = torch.linspace(-1, 1, rows, device=device)[:, None]
    weight = torch.full((1, 1), 1 / units, device=device).expand(1, units)
    M, Q = wg.output_moments(mean.expand(rows, units), 1.0, weight, 0.0, activation="sin")
    first, variance = wg.reference.activation_moments(mean, 1.0, activation="sin", central=True)
    assert_near([M, Q[:, 0] * units], [first, variance])
