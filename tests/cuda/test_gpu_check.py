import re
import shutil
import time
from pathlib import Path

import pytest
import torch
from processes import python

import widegauss as wg
from bench import gpu_check

# A stock image for GPUs has torch and the scientific packages, but not these two.
BARE = """
import sys
sys.modules.update(pydantic=None)
from bench import gpu, gpu_check, scaling, training
from widegauss.cli import commands, kernels
kernels.build()
commands.train("digits", out="run")
commands.verify("run")
"""


def test_its_steps_need_no_pydantic(tmp_path):
    assert "ok: " in python("-c", BARE, cwd=tmp_path)


@pytest.mark.toolchain
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU they are all selected")
def test_without_a_gpu_its_tests_are_deselected(monkeypatch):
    """They are then deselected for want of a GPU, so pytest ends by saying that none ran."""
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)  # a second -q would hide that
    command = [*gpu_check.PYTEST, "-m", "gpu", gpu_check.KERNEL_TESTS]
    step = gpu_check.run(command, time.monotonic() + 300)
    assert re.match(r"[1-9]\d* deselected", step["output"][-1])


@pytest.mark.toolchain
def test_a_failed_build_is_reported_as_one(tmp_path, monkeypatch):
    built = Path(wg.backend_info()["library"]).parent  # so the CPU kernels do not compile again
    shutil.copytree(built, tmp_path / built.name)
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    step = gpu_check.build(time.monotonic() + 300)
    assert step["status"] == "failed" and "CUDA" in step["output"][-1]
