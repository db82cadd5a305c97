"""Real builds: other compilers, instruction sets and processors."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import widegauss as wg
from widegauss.activations import ACTIVATIONS, Activation
from widegauss.formulas import deep
from widegauss.formulas import sampling as plain_sampling
from widegauss.formulas.activation import layer_moments
from widegauss.native import build, cpu_plan
from widegauss.native.build import LIBRARY, Plan

pytestmark = pytest.mark.toolchain
ROOT = Path(__file__).resolve().parents[2]
KERNEL_TESTS = (
    "not cuda and "
    "(mpmath or awkward or match or every_activation or nan or tails or against_torch or batch)"
)
FIRST_CALL_IS_COMPILED = """
import json, torch, widegauss as wg
compiled = torch.compile(wg.activation_moments, fullgraph=True, backend="aot_eager")
second = compiled(torch.zeros(1), 4.0)[1].item()
print(json.dumps({**wg.backend_info(), "second": second, "package": wg.__file__}))
"""


def tool(name):
    if found := shutil.which(name):
        return found
    if os.environ.get("CI"):
        pytest.fail(f"{name} is missing")
    pytest.skip(f"{name} is missing")


def run(command, folder=ROOT, **variables):
    environment = {**os.environ, **{key: str(value) for key, value in variables.items()}}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, (done.stdout[-3000:] + done.stderr[-3000:]).decode(
        errors="replace"
    )
    return done


def build_and_test(folder, **variables):
    """Builds on a cold cache inside torch.compile, then runs the kernels' numerical tests."""
    first = run([sys.executable, "-c", FIRST_CALL_IS_COMPILED], folder, **variables)
    info = json.loads(first.stdout)
    assert first.stderr.count(b"compiling the CPU kernels") == 1
    assert info["backend"] == "native" and info["second"] == pytest.approx(2)
    assert "warning:" not in Path(info["library"]).with_name("build.log").read_text()
    names = ["activation_moments", "output_moments", "error_probability", "gaussian_kl", "draws"]
    names += ["products", "independent_softmax", "correlated_softmax", "windows"]
    files = [f"tests/ops/test_{name}.py" for name in names]
    options = ["-q", "-x", "-s", "-p", "no:cacheprovider", "-k", KERNEL_TESTS]
    tests = run([sys.executable, "-m", "pytest", *options, *files], **variables)
    assert b"compiling" not in tests.stderr  # so they ran on that library
    return info


def test_clang_with_spaces_in_paths_and_no_ninja_on_the_path(tmp_path):
    site, tools = tmp_path / "site packages", tmp_path / "bin"
    shutil.copytree(Path(wg.__file__).parent, site / "widegauss")
    shutil.copytree(build.source_folder(), site / "widegauss" / "csrc", dirs_exist_ok=True)
    tools.mkdir()
    (tools / "ld").symlink_to(tool("ld"))
    info = build_and_test(
        site, CXX=tool("clang++"), PATH=tools, WIDEGAUSS_CACHE_DIR=tmp_path / "the cache"
    )
    assert info["compiler"].startswith("clang") and Path(info["package"]).is_relative_to(site)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize("instructions", cpu_plan.INSTRUCTION_FLAGS)
def test_instruction_sets(instructions, tmp_path):
    order = list(cpu_plan.INSTRUCTION_FLAGS)
    wanted, own = order.index(instructions), order.index(cpu_plan.instructions())
    if wanted == own:  # the rest of the suite runs on this one
        assert wg.backend_info()["instructions"] == instructions
    elif wanted < own:
        capability = {"baseline": "default"}.get(instructions, instructions)
        info = build_and_test(ROOT, ATEN_CPU_CAPABILITY=capability, WIDEGAUSS_CACHE_DIR=tmp_path)
        assert info["instructions"] == instructions
    else:
        build_driver(cpu_plan.find_compiler(), instructions, tmp_path)


def build_driver(compiler, instructions, folder, *link_flags):
    objects = cpu_plan.kernel_commands(compiler, instructions)
    source = str(Path(__file__).with_name("kernel_driver.cpp"))
    flags = [*cpu_plan.COMMON_FLAGS, "-I", str(build.source_folder())]
    objects["driver.o"] = [*compiler, *flags, "-c", source, "-o", "driver.o"]
    link = [*compiler, *objects, *link_flags, "-o", LIBRARY]
    program = build.run(Plan(objects, link), folder, folder / "build.log")
    assert "warning:" not in (folder / "build.log").read_text()
    return program


def driver_results(activation, q):
    """What Driver::run in kernel_driver.cpp computes."""
    rows, units, inputs, seed = 29, 301, 5, torch.tensor(7)
    shapes = [(rows, units)] * 2 + [(q, units)] * 2 + [(rows, inputs)] + [(units, inputs)] * 2
    normals = [
        plain_sampling.standard_normal(
            seed, [1 + i, 0, 0, 0], shape[0], 1, shape[1], torch.float64
        )[:, 0]
        for i, shape in enumerate(shapes)
    ]
    mean, var, mean1, std1, x, mean0, std0 = (
        (0.5 + z * z if i in (1, 3, 6) else z).requires_grad_() for i, z in enumerate(normals)
    )
    layer, ops = [mean, var, mean1, std1], wg.reference
    M, Q = ops.output_moments(*layer, activation=activation)
    target = torch.zeros(rows, dtype=torch.long)
    log_correct = ops.log_correct_probability(M, Q, target, points=32, seed=seed)
    independent = [t.flatten()[: 3 * rows].view(rows, 3) for t in (mean, var)]
    log_diagonal = ops.log_correct_probability(*independent, target)
    return [
        M,
        Q,
        *torch.autograd.grad([M, Q], layer, [M, Q / 2]),
        *ops.network_moments(
            x, mean0, std0, mean1, std1, activation=activation, covariance="diagonal"
        ),
        *plain_sampling.conditional_moments(*layer, seed, [0, 0, 0, 0], 6, activation),
        *torch.autograd.grad(log_correct.sum(), [M, Q]),
        log_correct,
        ops.gaussian_kl(mean1, std1, mean[:q], var[:q]),
        *torch.autograd.grad(log_diagonal.sum(), independent),
        log_diagonal,
        ops.total_gaussian_kl([mean1], [mean[:q]], [std1], [var[0, 0]]),
        *layer_moments(mean, var, activation),
        deep.weighted_gram(var, mean1, diagonal=False),
    ]


def test_neon_under_an_emulator(tmp_path):
    emulator = tool("qemu-aarch64")
    program = build_driver([tool("aarch64-linux-gnu-g++")], "baseline", tmp_path, "-static")
    output, offset = run([emulator, program]).stdout, 0
    for dtype, tolerance in [(np.float32, 5e-5), (np.float64, 1e-12)]:
        for kind, activation in enumerate(ACTIVATIONS):
            phi = Activation.from_kind(kind, 0.5)
            for i, tensor in enumerate(driver_results(phi, 2 + kind % 2)):
                expected = tensor.detach().numpy().ravel()
                found = np.frombuffer(output, dtype, expected.size, offset)
                offset += found.nbytes
                error = np.abs(found - expected).max() / np.abs(expected).max()
                assert error < tolerance, f"{activation} in {dtype.__name__}, result {i}"
    assert offset == len(output)
