"""What runs, and what is said, when the kernels cannot be built."""

import sys
import warnings

import pytest
import torch

import widegauss as wg
from widegauss.native import loader


@pytest.fixture(autouse=True)
def nothing_built(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_backends", {})
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "auto")
    monkeypatch.delenv("CXX", raising=False)


@pytest.fixture(params=["compiler", "CXX", "ninja", "failing compiler"])
def cause(request, tmp_path, monkeypatch):
    """Breaks the toolchain, and gives what the message must say."""
    if request.param == "compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
        return r"compiler is missing: install g\+\+"
    if request.param == "CXX":
        monkeypatch.setenv("CXX", "no-such-compiler -O2")
        return "CXX names no-such-compiler"
    compiler = tmp_path / "broken++"
    compiler.write_text("#!/bin/sh\necho 'fatal error: out of cheese' >&2\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    if request.param == "ninja":
        monkeypatch.setitem(sys.modules, "ninja", None)
        monkeypatch.setenv("PATH", str(tmp_path))
        return "pip install ninja"
    return r"(?s)out of cheese.*build\.log"


def test_the_reference_runs_after_one_warning(cause):
    mean = torch.zeros(3, requires_grad=True)
    with pytest.warns(wg.FallbackWarning, match=cause) as seen:
        first, second = wg.activation_moments(mean, 4.0)
        (first.sum() + wg.gaussian_kl(mean, 1.0, 1.0, 1.0)).backward()
    assert len(seen) == 1
    torch.testing.assert_close(second, torch.full((3,), 2.0))
    torch.testing.assert_close(mean.grad, torch.full((3,), -0.5))
    info = wg.backend_info()
    assert info["backend"] == "reference" and info["reason"] in str(seen[0].message)


def test_native_fails_rather_than_fall_back(cause, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "native")
    with pytest.raises(wg.BuildError, match=cause):
        wg.activation_moments(torch.zeros(3), 1.0)


def test_asking_for_the_reference_builds_nothing_and_warns_of_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "reference")
    with warnings.catch_warnings(action="error"):
        wg.activation_moments(torch.zeros(3), 1.0)
    assert wg.backend_info()["backend"] == "reference" and not (tmp_path / "cache").exists()
