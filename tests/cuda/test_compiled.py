"""With no GPU, pip's nvcc builds the library that a GPU would get, and a later run loads it."""

import json
import re
from pathlib import Path

import pytest
from processes import python
from toolchain import missing

from widegauss.native import build, cuda_plan

pytestmark = pytest.mark.toolchain

ARCHITECTURES = (80, 90)
DIFFERENTIABLE = ["activation_moments", "layer_moments", "output_moments"]
DIFFERENTIABLE += ["weighted_gram", "gaussian_kl", "total_gaussian_kl", "max_pool_moments"]
DIFFERENTIABLE += ["independent_probabilities", "correlated_softmax"]
OPS = [*DIFFERENTIABLE, *(f"{op}_backward" for op in DIFFERENTIABLE)]
OPS += ["adam", "error_probability", "standard_normal", "conditional_moments"]
OPS += ["factored_error_probability", "diagonal_error_probability", "kl_inverse", "invkl_objective"]
OPS += ["independent_cross_entropy", "correlated_cross_entropy"]
LOAD = """
import json, sys, torch
from widegauss.native import architectures, loader
architectures.visible = lambda: [86, 90]
assert str(loader._cuda_library().path) == sys.argv[1]
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("widegauss")]
print(json.dumps([name for name in names if has_kernel(name, "CUDA")]))
"""


@pytest.fixture(scope="module")
def library():
    if cuda_plan.pip_nvcc() is None:
        missing(f"there is no nvcc from {cuda_plan.INSTALL}")
    gpus = ";".join(f"{number / 10:.1f}" for number in ARCHITECTURES) + "+PTX"
    variables = {"TORCH_CUDA_ARCH_LIST": gpus, "CUDA_HOME": "", "CUDA_PATH": ""}
    output = python("-m", "widegauss", "build", "--device", "cuda", **variables)
    return Path(output.splitlines()[0].partition(" are in ")[2])


@pytest.fixture(scope="module")
def log(library):
    return library.with_name("build.log").read_text()


def spills(log, architecture):
    """Bytes spilled by each kernel and the functions that it calls, by its mangled name."""
    found = {}
    for section in log.split("Compiling entry function ")[1:]:
        name, target = re.match(r"'(\w+)' for 'sm_(\d+)'", section).groups()
        if int(target) == architecture:
            counts = re.findall(r"(\d+) bytes spill (?:stores|loads)", section)
            assert counts, section
            found[name] = sum(map(int, counts))
    return found


def test_the_extra_alone_builds_it(log):
    commands = re.findall(r"^\[\d+/\d+\] '?(.*?nvcc)", log, re.MULTILINE)
    assert {Path(nvcc).resolve() for nvcc in commands} == {Path(cuda_plan.pip_nvcc()).resolve()}
    assert str(cuda_plan.USUAL_FOLDER / "cuda") not in log


def test_it_loads_with_no_compiler_and_registers_every_op(library, tmp_path):
    output = python("-c", LOAD, library, CUDA_HOME=str(tmp_path), PATH=str(tmp_path))
    assert sorted(json.loads(output)) == sorted(f"widegauss_cuda::{op}" for op in OPS)


def test_nvcc_has_no_warning(log):
    """A host function called from a kernel's template is only a warning, and then a crash."""
    assert re.findall(r".*warning (?:#|:).*", log) == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_is_built_and_none_spills_in_float32(log, architecture):
    sources = "".join(path.read_text() for path in (build.source_folder() / "cuda").glob("*.cu"))
    kernels = set(re.findall(r"\b(\w+_kernel)\(Grid", sources))
    assert len(kernels) == sources.count("__global__")
    found = spills(log, architecture)
    for kernel in kernels:
        assert any(f"{kernel}Id" in name for name in found), f"no float64 {kernel}"
        single = {name: size for name, size in found.items() if f"{kernel}If" in name}
        assert set(single.values()) == {0}, single
    assert sum("_few_kernelIfLi16E" in name for name in found) == 6  # three inputs, both ways
