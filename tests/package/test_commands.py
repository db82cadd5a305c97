"""Each command that the README and the manual show runs once, small, with nothing mocked.

Those of the `console` blocks run with their pages, in test_docs.py.
"""

import os
import re
import shlex
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from loans import loans
from manual import PAGES, commands, console_commands
from processes import ROOT, python

# The arguments that are added to a documented command to make it small. A benchmark is known by its
# module alone, and also runs with BENCH_SMOKE=1. Capitals stand for the folders of `inputs`.
SMALL = {
    "python -m bench.coverage": "--samples 2",
    "python -m bench.depth": "",
    "python -m bench.many_outputs": "--models unet28",
    "python -m bench.ops": "",
    "python -m bench.paper.histograms": "",
    "python -m bench.paper.tables": "--epochs 1",
    "python -m bench.paper.width": "--widest 6",
    "python -m bench.posteriors": "",
    "python -m bench.propagate": "",
    "python -m bench.sampled_layers": "--data MNIST",
    "python -m bench.scaling": "",
    "python -m bench.softmax": "",
    "python -m bench.tabular": "--splits 1 --table loans state",
    "python -m bench.targets": "",
    "python -m bench.thresholds": "--splits 1 --table loans state",
    "python -m bench.training": "",
    "widegauss COMMAND --help": "",
    "widegauss bench --inputs 64 --width 1024,65536 --classes 2,100 --activation sin": (
        "--width 64 --classes 2 --batch 8"
    ),
    "widegauss build": "",
    "widegauss train RECIPE [--single] [--data DIR]": "",
}
_INSTALL = "tests/package/test_install.py::test_installs_and_runs"
_BENCH = "tests/package/test_install.py::test_a_quick_benchmark_draws_its_plots"
_NVCC = "tests/cuda/test_compiled.py::test_the_extra_alone_builds_it"
_GPU_CHECK = "tests/package/test_commands.py::test_the_gpu_check_says_that_there_is_no_gpu"
# The test that runs each of the others. The script .ci/run holds the commands that run tests.
ELSEWHERE = {
    "python3 -m venv .venv && .venv/bin/pip install -e . && .venv/bin/widegauss train digits": (
        _INSTALL
    ),
    'python3 -m venv .venv && .venv/bin/pip install -e ".[test]" && OMP_NUM_THREADS=1 '
    ".venv/bin/pytest -n auto --dist loadfile": ".ci/run::.venv/bin/pytest -n auto --dist loadfile",
    'pip install ".[cuda]"': '.ci/run::pip install -q -e ".[dev]"',
    'pip install "widegauss[cuda] @ git+URL"': _INSTALL,
    "pytest --toolchain tests/cuda": ".ci/run::--toolchain",
    "pytest -m gpu": "tests/cuda/test_gpu_check.py::test_without_a_gpu_its_tests_are_deselected",
    "python -m bench.gpu_check": _GPU_CHECK,
    "python examples/pretrained_backbone.py": (
        "tests/package/test_docs.py::test_pretrained_backbone_example"
    ),
    "widegauss bench": _BENCH,
    "widegauss bench --quick": _BENCH,
    "widegauss build --device cuda": _NVCC,
    'TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX" widegauss build --device cuda': _NVCC,
}


def name_of(command):
    module = re.match(r"python -m [\w.]+", command)
    return command if module is None else module[0]


# Where the pages show a benchmark twice, the first counts.
DOCUMENTED = {name_of(each): each for page in PAGES[::-1] for each in commands(page)[::-1]}


def test_each_documented_command_has_a_test():
    in_consoles = {command for page in PAGES for command in console_commands(page.read_text())}
    assert set(DOCUMENTED) - in_consoles == {*SMALL, *ELSEWHERE}
    for place in ELSEWHERE.values():
        path, text = place.split("::")
        assert text in (ROOT / path).read_text(), place


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """What stands in for each word in capitals: 100 random images, and a table."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, rows in ("train", 100), ("t10k", 40):
        images, labels = random.integers(256, size=(rows, 28, 28)), np.arange(rows) % 10
        for name, array in ("images-idx3", images), ("labels-idx1", random.permutation(labels)):
            header = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape)
            (folder / f"{split}-{name}-ubyte").write_bytes(header + array.astype("u1").tobytes())
    loans(200).to_csv(folder / "loans.csv", index=False)
    folders = dict.fromkeys(["MNIST", "MNIST_FOLDER", "DIR", "FOLDER"], str(folder))
    return folders | {"RECIPE": "mnist", "COMMAND": "train"}


@pytest.mark.toolchain
@pytest.mark.parametrize("name", SMALL)
def test_it_runs(name, inputs, tmp_path):
    with_options = re.sub(r"[][]", "", DOCUMENTED[name])
    program, *words = (inputs.get(w, w) for w in shlex.split(f"{with_options} {SMALL[name]}"))
    start = ["-m", "widegauss"] if program == "widegauss" else []
    results = {path: path.stat().st_mtime_ns for path in (ROOT / "bench" / "results").iterdir()}
    output = python(*start, *words, cwd=tmp_path, BENCH_SMOKE="1")
    assert output.strip() and "cannot run" not in output
    assert results == {path: path.stat().st_mtime_ns for path in results}


@pytest.mark.toolchain
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU it runs these tests itself")
def test_the_gpu_check_says_that_there_is_no_gpu(tmp_path):
    words = shlex.split(DOCUMENTED["python -m bench.gpu_check"].partition("[")[0])[1:]
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=variables, capture_output=True
    )
    assert done.returncode == 2 and b"there is no CUDA device" in done.stderr
