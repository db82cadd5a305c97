import time

from bench import gpu_check


def test_a_failed_build_is_reported_as_one(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    step = gpu_check.build(time.monotonic() + 300)
    assert step["status"] == "failed" and "CUDA" in step["output"][-1]
