"""The commands that build and test the kernels."""

import sys
from typing import Annotated

import torch
import typer

from widegauss import native
from widegauss.cli.runs.run import usable_device
from widegauss.native import architectures, cache, cpu_plan, cuda_library, cuda_plan
from widegauss.native.build import find_ninja
from widegauss.ops import selftest


def _show_tools() -> None:
    tools = {"C++ compiler": lambda: " ".join(cpu_plan.find_compiler()), "ninja": find_ninja}
    if torch.version.cuda is not None:
        tools["nvcc, for a GPU only"] = lambda: cuda_plan.find_toolkit().nvcc
    for name, find in tools.items():
        try:
            print(f"{name}: {find()}")
        except native.BuildError as error:
            print(f"{name}: {error}")


def _passes_self_test(device: str) -> bool:
    healthy = True
    for dtype, tolerance in selftest.TOLERANCES.items():
        for op, error in selftest.compare(device, dtype).items():
            passed = error <= tolerance
            healthy &= passed
            label = f"{op}, {str(dtype).removeprefix('torch.')}"
            print(f"  self-test {label}: {'ok' if passed else 'FAILED'} (error {error:.1e})")
    return healthy


def doctor() -> None:
    """Show the toolchain, the cache and the back ends, and test the kernels."""
    _show_tools()
    healthy, gpus = True, range(torch.cuda.device_count())
    for device in ("cpu", *(f"cuda:{gpu}" for gpu in gpus)):
        info = native.backend_info(device)
        print(device, *(f"  {key}: {value}" for key, value in info.items()), sep="\n")
        healthy &= info["backend"] == "native" and _passes_self_test(device)
    if not gpus:
        print("cuda: no GPU is visible")
    raise typer.Exit(0 if healthy else 1)


def _build_and_load(device: torch.device) -> None:
    info = native.backend_info(device)
    if info["backend"] != "native":
        raise native.BuildError(info["reason"])
    print(f"The {device.type.upper()} kernels are in {info['library']}")


def _build_for_gpus(device: str) -> None:
    gpus, with_ptx = architectures.listed()
    if gpus:
        library = cuda_library.built_for(gpus, with_ptx)
        if library.gap:
            print(f"widegauss: {library.gap}, so that is left out", file=sys.stderr)
        print(f"The CUDA kernels for {', '.join(library.codes)} are in {library.path}")
    if torch.cuda.is_available():
        _build_and_load(usable_device(device))
    elif not gpus:
        raise native.BuildError(
            "no GPU is visible: list the GPUs to build for in TORCH_CUDA_ARCH_LIST, "
            "such as '8.0;9.0'"
        )


def build(
    device: Annotated[
        str, typer.Option(help="cpu, or cuda: for TORCH_CUDA_ARCH_LIST and the visible GPUs.")
    ] = "cpu",
) -> None:
    """Compile the kernels ahead of their first use, even if an earlier build failed."""
    if device.partition(":")[0] == "cuda":
        cache.forget_failures("cuda")
        _build_for_gpus(device)
        device = "cpu"  # a run on a GPU uses these too, and may have no compiler
    cache.forget_failures("cpu")
    _build_and_load(usable_device(device))
