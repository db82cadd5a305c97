"""Finding nvcc, and what the loader does when it or the library is of no use."""

import pytest
import torch

from widegauss.native import BuildError, FallbackWarning, cuda_plan, loader

CARD = torch.device("cuda", 0)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def toolkit(folder, version):
    return script(
        folder / "bin" / "nvcc",
        f'case "$1" in --version) echo "Cuda compilation tools, release {version}, V{version}.1";;'
        " --list-gpu-code) printf 'sm_75\\nsm_80\\nsm_90\\n';; esac",
    )


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda_plan, "USUAL_FOLDER", tmp_path / "local")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for variable in ("CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN", "CXX"):
        monkeypatch.delenv(variable, raising=False)


def test_a_wrapper_script_will_do(tmp_path):
    wrapper = script(tmp_path / "bin" / "nvcc", f'exec {toolkit(tmp_path / "far", "13.1")} "$@"')
    assert cuda_plan.find_toolkit() == cuda_plan.Toolkit(str(wrapper), "13.1")


def test_a_matching_toolkit_is_preferred_to_the_one_on_the_path(tmp_path):
    toolkit(tmp_path, "12.8")
    matching = toolkit(tmp_path / "local" / "cuda-13.0", "13.0")
    assert cuda_plan.find_toolkit().nvcc == str(matching)


def test_a_named_home_is_the_only_place_looked_in(tmp_path, monkeypatch):
    toolkit(tmp_path, "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    with pytest.raises(BuildError, match=r"CUDA 13\.0, but there is no nvcc in CUDA_HOME"):
        cuda_plan.find_toolkit()


def test_a_mismatch_names_both_versions(tmp_path):
    toolkit(tmp_path, "12.4")
    with pytest.raises(BuildError, match=r"built with CUDA 13\.0, but .*nvcc is CUDA 12\.4"):
        cuda_plan.find_toolkit()


def test_an_unknown_card_gets_ptx_and_an_old_one_an_error(tmp_path):
    found = cuda_plan.Toolkit(str(toolkit(tmp_path, "13.0")), "13.0")
    assert cuda_plan.code_flags(found, [80, 120]) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=compute_90",
    ]
    with pytest.raises(BuildError, match="cannot compile for this card's sm_70"):
        cuda_plan.code_flags(found, [70])


def test_nvcc_gets_the_compiler_behind_a_launcher(tmp_path, monkeypatch):
    toolkit(tmp_path, "13.0")
    script(tmp_path / "bin" / "ccache", "")
    script(tmp_path / "bin" / "g++-12", "")
    monkeypatch.setenv("CXX", "ccache g++-12 -g")
    link = cuda_plan.plan([90]).link
    assert link[link.index("-ccbin") + 1] == "g++-12"


@pytest.fixture
def a_card(monkeypatch, tmp_path):
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(loader, "_backends", {})
    monkeypatch.setattr(loader, "_cuda_library", loader._cuda_library.__wrapped__)
    monkeypatch.setattr(cuda_plan, "cards", lambda: [90])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def falls_back_or_raises(monkeypatch, reason):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "auto")
    with pytest.warns(FallbackWarning, match=reason):
        assert loader.kernels(CARD) is None
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "native")
    with pytest.raises(BuildError, match=reason):
        loader.kernels(CARD)


def test_no_toolkit_falls_back_or_raises(a_card, monkeypatch):
    falls_back_or_raises(monkeypatch, "there is no nvcc on the PATH")


def test_a_failed_self_check_falls_back_or_raises(a_card, monkeypatch, tmp_path):
    library = tmp_path / "library.so"
    library.write_bytes(b"a build")
    monkeypatch.setattr(loader, "_cuda_library", lambda architectures: library)
    monkeypatch.setattr(loader.cuda_trial, "_errors", lambda *_: {"gaussian_kl": float("inf")})
    falls_back_or_raises(monkeypatch, "self-check on a card: gaussian_kl is off by inf")
    assert not list(tmp_path.glob("passed-*"))


def test_a_first_call_under_capture_raises_and_settles_nothing(a_card, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "auto")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="run the step once before capturing"):
        loader.kernels(CARD)
    assert CARD not in loader._backends
