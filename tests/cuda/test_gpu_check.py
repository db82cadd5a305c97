import time

import pytest
from processes import python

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


@pytest.mark.toolchain  # the CPU kernels compile again, into an empty cache
def test_a_failed_build_is_reported_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    step = gpu_check.build(time.monotonic() + 300)
    assert step["status"] == "failed" and "CUDA" in step["output"][-1]
