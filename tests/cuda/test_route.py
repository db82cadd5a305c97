"""The Python that a GPU would take: whole runs on the emulated kernels, and the cost of a step."""

from collections import Counter
from contextlib import closing

import pytest
import torch
from emulator import Emulator
from pretend_gpu import GPU, PretendGpu
from sklearn.datasets import load_digits

import widegauss as wg
from widegauss import native
from widegauss.cli import runs
from widegauss.cli.recipes import read_recipe
from widegauss.ops import products
from widegauss.ops.selftest import Inputs, relative_error
from widegauss.reference import lattice

pytestmark = pytest.mark.filterwarnings(
    "ignore::widegauss.RedrawWarning", "ignore::widegauss.TrainingWarning"
)

RECIPE = """\
prior_bits = 8
[data]
name = "digits"
[model]
width = 48
prior_std = 0.1
prior_mean_scale = [1.0, 0.0]
[learned_prior]
standardize = true
epochs = 4
lr = 0.05
batch_size = 64
[fit]
epochs = 2
warmup_epochs = 1
batch_size = 64
[certify]
passes = 8
"""


@pytest.fixture(scope="module")
def digits():
    images, labels = load_digits(return_X_y=True)
    return torch.from_numpy(images).float() / 8, torch.from_numpy(labels)


@pytest.fixture
def cpu_kernels():
    """They stand in for the GPU's where only the Python around them is on test."""
    return native.kernels(torch.device("cpu"))


@pytest.mark.toolchain
def test_a_recipe_trains_and_certifies_on_the_emulated_kernels(plain_program, tmp_path):
    (tmp_path / "small.toml").write_text(RECIPE)
    recipe = read_recipe(tmp_path / "small.toml")
    on_cpu = runs.train_run(recipe, out=tmp_path / "cpu", progress=False)
    with closing(Emulator(plain_program)) as library, PretendGpu(library) as gpu:
        on_gpu = runs.train_run(recipe, out=tmp_path / "gpu", device="cuda", progress=False)
        runs.verify_run(on_cpu.folder, device="cuda")
    runs.verify_run(on_gpu.folder)

    launches = Counter(gpu.launches)
    steps = launches["output_moments_backward"]
    assert steps >= 50 and launches["error_probability"] >= steps
    assert launches["conditional_moments"] > 0 and any("kl" in name for name in launches)

    nets = [wg.load(run.folder / "model.safetensors") for run in (on_gpu, on_cpu)]
    torch.testing.assert_close(nets[0].weights(), nets[1].weights(), rtol=0, atol=1e-3)
    assert on_gpu.certificate.kl == pytest.approx(on_cpu.certificate.kl, rel=1e-3)
    # Each certificate makes its own draws: five deviations of the gap between two.
    assert on_gpu.certificate.bound == pytest.approx(on_cpu.certificate.bound, abs=0.03)
    assert on_gpu.certificate.bound < 0.5

    x, y = load_digits(return_X_y=True)
    with closing(Emulator(plain_program)) as library, PretendGpu(library):
        error = wg.evaluate(nets[1].to(GPU), x, y, passes=4, seed=1)
    same_net = wg.load(on_cpu.folder / "model.safetensors")
    assert error == pytest.approx(wg.evaluate(same_net, x, y, passes=4, seed=1), abs=3e-4)


@pytest.mark.toolchain
def test_a_deep_network_trains_and_certifies_on_the_emulated_kernels(plain_program, digits):
    def run(device):
        net = wg.WideNet(64, [24, 20, 16], 2, prior_std=0.3, seed=0).to(device)
        x, y = digits[0][:300], (digits[1][:300] > 4).long()
        wg.fit(net, x, y, epochs=6, lr=0.05, batch_size=60, progress=False)
        certificate = wg.certify(net, x, y, passes=8)
        wg.verify(certificate, net, x, y)
        return [t.detach().cpu() for t in net.weights()], certificate

    with closing(Emulator(plain_program)) as library, PretendGpu(library) as gpu:
        weights, certificate = run(GPU)
    launches, (on_cpu, expected) = Counter(gpu.launches), run(torch.device("cpu"))
    assert launches["weighted_gram_backward"] == 3 * launches["adam"] == 90
    torch.testing.assert_close(weights, on_cpu, rtol=0, atol=1e-3)
    assert certificate.kl == pytest.approx(expected.kl, rel=1e-3)
    assert certificate.bound == pytest.approx(expected.bound, abs=0.05)
    assert certificate.bound < 0.6


@pytest.mark.parametrize("inputs_in", [torch.float32, torch.bfloat16], ids=str)
def test_under_autocast_cublas_gives_float32(inputs_in, cpu_kernels, monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16", lambda _: True)
    layer = list(Inputs(torch.float32).layer(96, 160, 160))
    layer[:2] = [t.to(inputs_in) for t in layer[:2]]

    def run(device):
        leaves = [t.detach().to(device).requires_grad_() for t in layer]
        with torch.autocast(device.type, torch.bfloat16):
            M, D = wg.output_moments(*leaves, covariance="diagonal")
        return [t.cpu() for t in (M, D, *torch.autograd.grad([M, D], leaves[2:], [M, D]))]

    with PretendGpu(cpu_kernels):
        found = run(GPU)
    assert {t.dtype for t in found} == {torch.float32}
    assert relative_error(found, [t.double() for t in run(torch.device("cpu"))]) < 1e-4


def log_of_fit(library, x, y, steps, model, options):
    with PretendGpu(library) as gpu:
        net = wg.WideNet(64, 32, int(y.max()) + 1, seed=0, **model).to(GPU)
        wg.fit(net, x, y, epochs=1, batch_size=len(x) // steps, progress=False, **options)
    return Counter(gpu.ops), Counter(gpu.waits)


def cost_of_a_step(library, x, y, model=None, **options):
    """The ops and the waits that one more step adds."""
    logs = [log_of_fit(library, x[:48], y[:48], steps, model or {}, options) for steps in (2, 2, 3)]
    (ops, waits), (more_ops, more_waits) = logs[1:]  # the first run fills caches
    return more_ops - ops, more_waits - waits


STEPS = {
    "default": {},
    "warm-up": {"warmup_epochs": 1},
    "diagonal": {"covariance": "diagonal"},
    "biases and learned deviations": {"model": {"bias": True, "learn_std": True}},
    "augment": {"augment": lambda x: x.flip(0)},
    "jitter": {"augment": lambda x: wg.Jitter(0.1)(x.view(-1, 8, 8)).flatten(1)},
    "surrogate": {"risk": "surrogate"},
}


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("case", ["default", "warm-up", "diagonal", "augment"])
def test_a_step_is_at_most_40_ops(case, classes, digits, cpu_kernels):
    ops, _ = cost_of_a_step(cpu_kernels, digits[0], digits[1] % classes, **STEPS[case])
    assert any(name.startswith("widegauss.") for name in ops)
    assert ops.total() <= 40, ops


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("case", STEPS)
def test_a_step_never_waits_for_the_gpu(case, backend, digits, cpu_kernels, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", backend)
    ops, waits = cost_of_a_step(cpu_kernels, digits[0], digits[1] % 3, **STEPS[case])
    assert ops and not waits


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x * x.max().item(),
        lambda x: x * torch.ones(64).to(x.device),
        lambda x: x * torch.tensor([1.0], device=x.device),
        lambda x: x + x[x > 0].sum(),
    ],
    ids=["item", "copy", "tensor", "mask"],
)
def test_a_planted_wait_is_seen(wait, digits, cpu_kernels):
    assert cost_of_a_step(cpu_kernels, *digits, augment=wait)[1].total() == 1


def test_tensors_from_both_devices_are_refused():
    with PretendGpu(), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=GPU) + torch.ones(2)


@pytest.mark.parametrize("data_on", ["cpu", "cuda"])
def test_the_gpu_may_be_the_default_device(data_on, digits, cpu_kernels):
    def run(device):
        x, y = (t[:400].to(data_on if device == GPU else device) for t in digits)
        with torch.device(device):  # what torch.set_default_device enters for good
            net = wg.WideNet(64, 32, 10, prior_std=0.1, seed=0)
            rest = wg.learn_prior(net, x, y, standardize=True, epochs=2, lr=0.05, progress=False)
            wg.fit(net, rest, epochs=1, progress=False)
            certificate = wg.certify(net, rest, passes=4)
            wg.verify(certificate, net, rest)
        assert net.device == device
        return certificate.kl

    with PretendGpu(cpu_kernels):
        kl = run(GPU)
    assert kl == pytest.approx(run(torch.device("cpu")), rel=1e-2)


def test_the_lattice_is_pinned_inside_a_transform(monkeypatch):
    """The fallback first asks for it inside a vjp, where a new tensor cannot be read."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    pinned = []

    def function(x):
        pinned.append(lattice._host_steps.__wrapped__(16, 3, True))
        return x

    torch.func.vjp(function, torch.ones(1))
    assert tuple(pinned[0]) == lattice.lattice_steps(16, 3)
