"""Finding nvcc, and what the loader does when it or the library is of no use."""

import re

import pytest
import torch

from widegauss.cli import kernels as commands
from widegauss.native import (
    BuildError,
    FallbackWarning,
    architectures,
    cuda_library,
    cuda_plan,
    loader,
    trial,
)

GPU = torch.device("cuda", 0)


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def toolkit(folder, version, compiling='for last; do :; done; echo "$@" > "$last"'):
    """Each file that this nvcc makes holds the command that made it."""
    return script(
        folder / "bin" / "nvcc",
        f'case "$1" in --version) echo "Cuda compilation tools, release {version}, V{version}.1";;'
        f" --list-gpu-code) printf 'sm_75\\nsm_80\\nsm_90\\n';; *) {compiling};; esac",
    )


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda_plan, "USUAL_FOLDER", tmp_path / "local")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(cuda_plan, "pip_nvcc", lambda: None)
    monkeypatch.setenv("WIDEGAUSS_CACHE_DIR", str(tmp_path / "cache"))
    script(tmp_path / "bin" / "c++", "")
    for variable in ("CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN", "CXX", "TORCH_CUDA_ARCH_LIST"):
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


def test_only_a_named_home_goes_before_the_extra(tmp_path, monkeypatch):
    on_the_path, extra = toolkit(tmp_path, "13.0"), toolkit(tmp_path / "nvidia" / "cu13", "13.0")
    monkeypatch.setattr(cuda_plan, "pip_nvcc", lambda: str(extra))
    assert cuda_plan.find_toolkit().nvcc == str(extra)
    monkeypatch.setenv("CUDA_PATH", str(tmp_path))
    assert cuda_plan.find_toolkit().nvcc == str(on_the_path)


def test_the_extra_is_not_offered_to_a_torch_that_it_cannot_serve(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(BuildError, match="pip has no nvcc for CUDA 12, so install a CUDA 12"):
        cuda_plan.find_toolkit()


def test_an_unknown_gpu_gets_ptx_and_an_old_one_nothing(tmp_path):
    toolkit(tmp_path, "13.0")
    library = cuda_library.built_for([70, 80, 120])
    assert re.findall(r"-gencode=(\S+)", library.path.read_text()) == [
        "arch=compute_80,code=sm_80",
        "arch=compute_90,code=compute_90",
    ]
    assert [gpu for gpu in (70, 75, 80, 86, 90, 120) if library.runs_on(gpu)] == [
        80,
        86,
        90,
        120,
    ]
    with pytest.raises(BuildError, match=r"CUDA 13\.0 cannot compile for sm_70"):
        cuda_library.built_for([70])


@pytest.mark.parametrize(
    ("given", "gpus", "with_ptx"),
    [
        ("8.0;9.0", [80, 90], []),
        (" 7.5 9.0a, 12.0+PTX;", [75, 90, 120], [120]),
        ("Ampere;9.0", [80, 86, 90], [86]),
    ],
)
def test_the_list_of_architectures(given, gpus, with_ptx, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", given)
    assert architectures.listed() == (gpus, with_ptx)


def test_the_glibc_clash_is_named(tmp_path):
    error = "/usr/include/bits/mathcalls.h(206): error: exception specification is incompatible"
    toolkit(tmp_path, "13.0", f"echo '{error}'; exit 1")
    with pytest.raises(BuildError, match=r"CUDA 13\.0's headers clash with .* glibc"):
        cuda_library.built_for([90])


def test_nvcc_gets_the_compiler_behind_a_launcher(tmp_path, monkeypatch):
    toolkit(tmp_path, "13.0")
    script(tmp_path / "bin" / "ccache", "")
    script(tmp_path / "bin" / "g++-12", "")
    monkeypatch.setenv("CXX", "ccache g++-12 -g")
    link = cuda_plan.plan(cuda_plan.find_toolkit(), ["sm_90"]).link
    assert link[link.index("-ccbin") + 1] == "g++-12"


@pytest.fixture
def gpus(monkeypatch):
    """The capability of each GPU. Any file loads as a library, and passes its self-test."""
    capabilities = [(9, 0)]
    monkeypatch.setattr(loader, "_backends", {})
    monkeypatch.setattr(loader, "_cuda_library", loader._cuda_library.__wrapped__)
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    monkeypatch.setattr(trial, "_find_faults", lambda device: [])
    for name, stand_in in {
        "device_count": lambda: len(capabilities),
        "get_device_capability": lambda device: capabilities[getattr(device, "index", device)],
        "get_device_name": lambda device: "a GPU",
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return capabilities


@pytest.fixture
def build_with_no_gpu(monkeypatch):
    """Runs `widegauss build --device cuda`, and lists the devices that it went on to load."""

    def run(listed):
        loaded = []
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(commands, "_build_and_load", loaded.append)
            patch.setenv("TORCH_CUDA_ARCH_LIST", listed)
            commands.build("cuda")
        return loaded

    return run


def falls_back_or_raises(monkeypatch, reason):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "auto")
    with pytest.warns(FallbackWarning, match=reason):
        assert loader.kernels(GPU) is None
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "native")
    with pytest.raises(BuildError, match=reason):
        loader.kernels(GPU)


def test_with_no_toolkit_the_warning_gives_the_command(gpus, monkeypatch):
    falls_back_or_raises(monkeypatch, r'there is no nvcc .* `pip install torch "cuda-toolkit\[')


def test_a_failed_self_test_falls_back_or_raises(gpus, monkeypatch, tmp_path):
    toolkit(tmp_path, "13.0")
    monkeypatch.setattr(trial, "_find_faults", lambda device: ["gaussian_kl is off by inf"])
    falls_back_or_raises(monkeypatch, "self-test on a GPU: gaussian_kl is off by inf")


@pytest.mark.parametrize("built_ahead", [False, True])
def test_an_old_gpu_does_not_disable_the_others(built_ahead, gpus, monkeypatch, tmp_path):
    nvcc = toolkit(tmp_path, "13.0")
    gpus[:] = [(6, 1), (9, 0)]
    if built_ahead:
        cuda_library.built_for([90])
        nvcc.unlink()
    falls_back_or_raises(monkeypatch, "no nvcc" if built_ahead else "cannot compile for sm_61")
    assert loader.kernels(torch.device("cuda", 1)) is torch.ops.widegauss_cuda


@pytest.mark.parametrize(("gpu", "served"), [((8, 6), True), ((12, 0), True), ((7, 5), False)])
def test_a_build_with_no_gpu_serves_a_run_with_no_compiler(
    gpu, served, gpus, build_with_no_gpu, monkeypatch, tmp_path, capsys
):
    nvcc = toolkit(tmp_path, "13.0")
    assert build_with_no_gpu("6.1;8.0;9.0+PTX") == [torch.device("cpu")]
    output = capsys.readouterr()
    assert "for sm_80, sm_90, compute_90" in output.out and "sm_61, so that is left" in output.err
    nvcc.unlink()
    gpus[:] = [gpu]
    if served:
        assert loader.kernels(GPU) is torch.ops.widegauss_cuda
    else:
        falls_back_or_raises(monkeypatch, "there is no nvcc")


def test_build_tries_again_after_a_failure(build_with_no_gpu, tmp_path):
    toolkit(tmp_path, "13.0", "echo 'error: out of cheese'; exit 1")
    for _ in range(2):
        with pytest.raises(BuildError, match=r"build\.log$"):
            build_with_no_gpu("9.0")
    with pytest.raises(BuildError, match="That was an earlier build"):
        cuda_library.for_gpus([90])


@pytest.mark.parametrize(("listed", "message"), [("", "no GPU is visible"), ("sm_90", "'sm_90'")])
def test_build_needs_a_gpu_or_a_list(listed, message, build_with_no_gpu):
    with pytest.raises(BuildError, match=f"(?=.*TORCH_CUDA_ARCH_LIST).*{message}"):
        build_with_no_gpu(listed)


def test_a_first_call_under_capture_raises_and_settles_nothing(gpus, monkeypatch):
    monkeypatch.setenv("WIDEGAUSS_BACKEND", "auto")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="run the step once before capturing"):
        loader.kernels(GPU)
    assert GPU not in loader._backends
