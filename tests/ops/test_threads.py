"""Torch's threads, Python's threads and DataLoader workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_cases import CASES, Random, assert_near, assert_same, case, values_and_gradients
from torch.utils.data import DataLoader

import widegauss as wg
from widegauss.ops.sampling import conditional_moments, standard_normal


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_case(name, rows, units, device):
    random = Random(device, torch.float32)
    if name == "error_probability":
        target = random.labels(rows, 10)
        return lambda *t: (wg.error_probability(*t, target, seed=0),), random.gaussians(rows, 10)
    if name == "gaussian_kl":
        return lambda *t: (wg.gaussian_kl(*t, 0.0, 1.0),), random.output(rows, units, 1)[:2]
    if name == "network_moments":
        return (
            lambda *t: wg.network_moments(*t[:5], bias_mean0=t[5], bias_std0=t[6]),
            [*random.network(rows, 5, units, 10), random.normal(units), random.positive(units)],
        )
    inputs = random.output(rows, units, 10)
    return getattr(wg, name), inputs[:2] if name == "activation_moments" else inputs


@pytest.mark.parametrize(("rows", "units"), [(1, 70_001), (1501, 50), (130, 700), (55, 300)])
@pytest.mark.parametrize(
    "name",
    ["activation_moments", "output_moments", "network_moments", "error_probability", "gaussian_kl"],
)
def test_threads_change_rounding_at_most(name, rows, units, device, set_threads):
    function, inputs = large_case(name, rows, units, device)
    set_threads(1)
    alone = values_and_gradients(function, inputs)
    for threads in (2, 5):
        set_threads(threads)
        results = values_and_gradients(function, inputs)
        assert_near(results, alone)
        assert_same(values_and_gradients(function, inputs), results)


def test_draws_are_the_same_on_any_number_of_threads(device, set_threads):
    tensors, seed = (
        Random(device, torch.float32).output(7, 1100, 10),
        torch.tensor(1, device=device),
    )
    found = []
    for threads in (1, 2, 5):
        set_threads(threads)
        normals = standard_normal(seed, [1, 0, 0, 0], 7, 10, 1100, torch.float32)
        found.append([normals, *conditional_moments(*tensors, seed, [2, 0, 0, 0], 10, 0, 0.0)])
        assert_same(found[-1], found[0])


def test_the_callers_subnormals_survive_a_kernel(device):
    values_and_gradients(*case("output_moments", device))
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


def test_python_threads(device):
    jobs = [case(name, device, rows=40, seed=seed) for seed in range(4) for name in CASES]
    jobs += [large_case("output_moments", 130, 700, device)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: values_and_gradients(*job), jobs))
    for job, result in zip(jobs, results, strict=True):
        assert_near(result, values_and_gradients(*job))


class Moments(torch.utils.data.Dataset):
    def __init__(self, device):
        self.device = device

    def __len__(self):
        return 2

    def __getitem__(self, seed):
        inputs = Random(self.device, torch.float32, seed).output(130, 700, 3)
        return [tensor.cpu() for tensor in wg.output_moments(*inputs)]


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(start, device, set_threads):
    if start == "fork" and device.type == "cuda":
        pytest.skip("CUDA does not survive a fork")
    set_threads(2)  # a fork then inherits a thread pool that has run
    expected = [Moments(device)[seed] for seed in range(2)]
    loader = DataLoader(
        Moments(device), batch_size=None, num_workers=1, multiprocessing_context=start, timeout=120
    )
    for result, wanted in zip(loader, expected, strict=True):
        assert_near(result, wanted)
