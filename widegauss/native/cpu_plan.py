"""Finding the C++ toolchain, and the commands that build the CPU library."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from widegauss.native.build import LIBRARY, BuildError, Plan, source_folder

# In rising order. NEON is part of 64-bit Arm's baseline.
INSTRUCTION_FLAGS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
}
COMMON_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
KERNEL_FLAGS = ["-O2", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]


def instructions() -> str:
    """The widest instruction set that torch found, which ATEN_CPU_CAPABILITY can lower."""
    found = torch.backends.cpu.get_cpu_capability().lower()
    return found if platform.machine() == "x86_64" and found in INSTRUCTION_FLAGS else "baseline"


def target() -> dict[str, str]:
    """The compiler's version is left out, so that a machine with none can use a shared cache."""
    return {"instructions": instructions(), "CXX": os.environ.get("CXX", "")}


def find_compiler() -> list[str]:
    if sys.platform == "win32":
        raise BuildError("the kernels need gcc or clang on Linux or macOS; on Windows, use WSL")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if found := shutil.which(chosen[0]):
            return [os.path.abspath(found), *chosen[1:]]
        raise BuildError(f"the C++ compiler is missing: CXX names {chosen[0]}, which was not found")
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [os.path.abspath(found)]
    raise BuildError("the C++ compiler is missing: install g++ or clang++, or name one in CXX")


def torch_flags() -> list[str]:
    """For a file that includes torch's headers."""
    abi = int(torch.compiled_with_cxx11_abi())
    return [
        "-isystem",
        str(Path(torch.__file__).parent / "include"),
        f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
    ]


def link_flags() -> list[str]:
    """Torch is loaded before the library is, so its libraries need no search path."""
    lazy = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return [
        "-shared",
        *lazy,
        "-L",
        str(Path(torch.__file__).parent / "lib"),
        "-lc10",
        "-ltorch_cpu",
    ]


def _python_flags() -> list[str]:
    """Empty if Python's headers or pybind11 are missing. Only the module of facts needs them."""
    try:
        import pybind11
    except ImportError:
        return []
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        return []
    return ["-isystem", str(include), "-isystem", pybind11.get_include()]


def kernel_commands(compiler: list[str], instruction_set: str) -> dict[str, list[str]]:
    """A file that names WG_REAL is slow to compile, so each precision is a job of its own."""
    flags = [*COMMON_FLAGS, *KERNEL_FLAGS, *INSTRUCTION_FLAGS[instruction_set]]
    common, commands = [*compiler, *flags, "-I", str(source_folder())], {}
    for source in sorted((source_folder() / "cpu").glob("*.cpp")):
        jobs: dict[str, list[str]] = {f"{source.stem}.o": []}
        if b"WG_REAL" in source.read_bytes():
            jobs = {
                f"{source.stem}_{real}.o": [f"-DWG_REAL={real}"] for real in ("float", "double")
            }
        for name, precision in jobs.items():
            commands[name] = [*common, *precision, "-c", str(source), "-o", name]
    return commands


def plan() -> Plan:
    compiler, root = find_compiler(), source_folder()

    def binding(name: str, flags: list[str]) -> list[str]:
        source = str(root / "bindings" / f"{name}.cpp")
        return [*compiler, *COMMON_FLAGS, *flags, "-I", str(root), "-c", source, "-o", f"{name}.o"]

    objects = {"cpu.o": binding("cpu", ["-O1", *torch_flags()])}
    if python := _python_flags():
        objects["facts.o"] = binding("facts", ["-O0", *INSTRUCTION_FLAGS[instructions()], *python])
    objects |= kernel_commands(compiler, instructions())
    return Plan(objects, [*compiler, *objects, *link_flags(), "-o", LIBRARY])
