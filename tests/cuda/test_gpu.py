"""What only a GPU can show. The ops' values on a GPU are also tested in tests/ops."""

import warnings

import pytest
import torch
from comparison import Comparison
from kernel_cases import CASES, TOLERANCES, every_case, layer

import widegauss as wg
from widegauss import native
from widegauss.ops.selftest import Inputs, relative_error

pytestmark = pytest.mark.gpu


def to_gpu(tensor):
    """Keeps the strides and the offset, which `Tensor.to` would not."""
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return storage.cuda().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@every_case
def test_matches_the_reference(name, dtype):
    compare = Comparison(native.kernels(torch.device("cuda", torch.cuda.current_device())), to_gpu)
    assert CASES[name](compare, Inputs(dtype)) < TOLERANCES[dtype]


def problem(outputs, seed=0, device="cuda", units=5004):
    draw = Inputs(torch.float32, seed)
    mean, var, weight_mean, weight_std = layer(draw, 70, units, outputs)
    tensors = (mean, var, weight_mean / 70, weight_std / 70, draw.classification(70, outputs)[2])
    return [t.to(device) for t in tensors]


def step(*tensors):
    leaves = [t.detach().requires_grad_() for t in tensors[:4]]
    risk = wg.error_probability(*wg.output_moments(*leaves), tensors[4], seed=1).mean()
    loss = risk + 1e-6 * wg.gaussian_kl(*leaves[2:], 0.0, 0.02)
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]


def same_bits(first, second):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("units", [5003, 5004])
@pytest.mark.parametrize("outputs", [2, 10, 40])
def test_the_same_input_gives_the_same_bits(outputs, units):
    tensors = problem(outputs, units=units)
    first = step(*tensors)
    assert all(same_bits(first, step(*tensors)) for _ in range(5))


def test_long_sums_keep_the_accuracy_of_float32():
    mean, var, weight_mean, weight_std = layer(Inputs(torch.float32), 2048, 2**15, 10)
    tensors = [t.cuda() for t in (mean, var, weight_mean.abs(), weight_std)]

    def run(tensors):
        leaves = [t.requires_grad_() for t in tensors]
        M, Q = wg.output_moments(*leaves)
        return [M, Q, *torch.autograd.grad(M.sum() + Q.sum(), leaves)]

    expected = [t.cpu() for t in run([t.double() for t in tensors])]
    assert relative_error(run(tensors), expected) < 3e-6


def test_a_step_never_waits_for_the_gpu():
    tensors = problem(10)
    step(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("classes", [2, 10])
def test_fit_waits_no_more_often_for_more_steps(classes):
    x, _, y = Inputs(torch.float32).classification(240, classes)

    def waits(batch_size):
        net = wg.WideNet(classes, 300, classes, seed=0).cuda()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                wg.fit(net, x.cuda(), y.cuda(), epochs=2, batch_size=batch_size, progress=False)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    waits(120)  # loads the kernels
    assert 0 < waits(120) == waits(10)


def test_kernels_run_on_the_current_stream():
    tensors = problem(10)
    expected, late = step(*tensors), torch.zeros_like(tensors[0])
    busy = torch.rand(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):  # a kernel on any other stream would read `late` too soon
            busy @ busy
        found = step(late.copy_(tensors[0]), *tensors[1:])
    torch.cuda.synchronize()
    assert same_bits(found, expected)


@pytest.mark.parametrize("outputs", [2, 10, 40])
def test_a_captured_step_replays_on_new_input(outputs):
    static, fresh, graph = problem(outputs), problem(outputs, seed=1), torch.cuda.CUDAGraph()
    expected = step(*fresh)
    with torch.cuda.graph(graph):
        found = step(*static)
    for old, new in zip(static, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    assert same_bits(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_may_be_on_another_gpu_than_the_current():
    with torch.cuda.device(0):
        found, expected = step(*problem(10, device="cuda:1")), step(*problem(10))
    assert relative_error(found, [t.cpu().double() for t in expected]) < TOLERANCES[torch.float32]


def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    rows, units = 2**11 + 3, 2**20
    last, var, *weights = layer(Inputs(torch.float32), 1, units, 2)
    mean = torch.zeros(rows, units, dtype=torch.bfloat16, device="cuda")
    mean[-1] = last[0].cuda()

    def run(module, mean, var, *weights):
        M, Q = module.output_moments(mean.requires_grad_(), var, *weights)
        return [t[-1] for t in (M, Q, *torch.autograd.grad(M.sum() + Q.sum(), mean))]

    narrow = [last.bfloat16(), var.bfloat16()]
    found = run(wg, mean, narrow[1].cuda(), *[w.cuda() for w in weights])
    expected = run(wg.reference, *[t.double() for t in (*narrow, *weights)])
    assert relative_error(found, expected) < TOLERANCES[torch.float32]
