"""Finding the CUDA toolkit, and the commands that build the CUDA library.

Every command goes through nvcc, which knows where its own headers and libraries are. So it may be
a link or a wrapper script. Only pip's nvcc has to be told where its libraries are.
"""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from widegauss.native import cpu_plan
from widegauss.native.build import LIBRARY, BuildError, Plan, source_folder

USUAL_FOLDER = Path("/usr/local")
# What the `cuda` extra holds. Naming torch too keeps the toolkit at the version that torch pins.
INSTALL = 'pip install torch "cuda-toolkit[nvcc,cccl]"'


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    version: str  # "13.0"

    def architectures(self) -> list[int]:
        """Those that it can compile for: 90 stands for sm_90."""
        listed = _ask(self.nvcc, "--list-gpu-code")
        return sorted(int(number) for number in re.findall(r"\bsm_(\d+)\b", listed))


def _ask(nvcc: str, option: str) -> str:
    try:
        done = subprocess.run(
            [nvcc, option], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError:
        return ""
    return done.stdout


def pip_nvcc() -> str | None:
    """The compiler that the `cuda` extra installs."""
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.match("bin/nvcc")), None)


def _named_home() -> str | None:
    """The variable that names the only toolkit to try, if one is set."""
    return next((name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)), None)


def _candidates() -> tuple[list[str], str]:
    """The compilers to try, and where they were looked for."""
    if variable := _named_home():
        home = os.environ[variable]
        paths = [os.path.join(home, "bin", "nvcc")]
        where = f"in {variable}, which is {home}"
    else:
        paths = ["nvcc", *map(str, sorted(USUAL_FOLDER.glob("cuda*/bin/nvcc")))]
        if installed := pip_nvcc():
            paths.insert(0, installed)
        where = f"among pip's packages, on the PATH or in {USUAL_FOLDER}/cuda*"
    return [os.path.abspath(found) for found in map(shutil.which, paths) if found], where


def _remedy(major: int) -> str:
    if major < 13:
        return (
            f"pip has no nvcc for CUDA {major}, so install a CUDA {major} toolkit and name it in "
            f"CUDA_HOME, or move to a torch for CUDA 13 and run `{INSTALL}`"
        )
    if variable := _named_home():
        return f"name a CUDA {major} toolkit there, or unset {variable} and run `{INSTALL}`"
    return f"run `{INSTALL}`, or name a CUDA {major} toolkit in CUDA_HOME"


def find_toolkit() -> Toolkit:
    """The first toolkit with the major version that torch was built with."""
    wanted = torch.version.cuda
    if wanted is None:
        raise BuildError(f"torch {torch.__version__} was built without CUDA")
    major = wanted.split(".")[0]
    candidates, where = _candidates()
    found = []
    for nvcc in candidates:
        release = re.search(r"release ((\d+)\.\d+)", _ask(nvcc, "--version"))
        if release and release[2] == major:
            return Toolkit(nvcc, release[1])
        found.append(f"{nvcc} is CUDA {release[1]}" if release else f"{nvcc} does not run")
    problem = " and ".join(found) or f"there is no nvcc {where}"
    raise BuildError(f"torch was built with CUDA {wanted}, but {problem}: {_remedy(int(major))}")


def _host_compiler() -> str:
    """nvcc takes one program, so of CXX="ccache g++ -g" it gets g++."""
    return [word for word in cpu_plan.find_compiler() if shutil.which(word)][-1]


def _runtime_flags(toolkit: Toolkit) -> list[str]:
    """pip puts the runtime in lib/, and its nvcc looks in lib64/."""
    folder = Path(toolkit.nvcc).resolve().parents[1] / "lib"
    return ["-L", str(folder)] if (folder / "libcudart_static.a").is_file() else []


def _glibc_clash(toolkit: Toolkit) -> dict[str, str]:
    """Newer glibc declares functions of mathematics that CUDA's headers declare otherwise."""
    return {
        r"mathcalls\.h.*exception specification": (
            f"CUDA {toolkit.version}'s headers clash with those of this system's glibc "
            f"{platform.libc_ver()[1]} (CUDA 13.0 needs a glibc before 2.42): name a later toolkit "
            "in CUDA_HOME, or work in a container with an older glibc"
        )
    }


def plan(toolkit: Toolkit, codes: Sequence[str]) -> Plan:
    """`codes` are as `architectures.codes_for` gives them. The log gets registers and spills."""
    root = source_folder()
    nvcc = [toolkit.nvcc]
    nvcc += [f"-gencode=arch=compute_{code.split('_')[1]},code={code}" for code in codes]
    if "NVCC_CCBIN" not in os.environ:  # nvcc's own way to name its host compiler
        nvcc += ["-ccbin", _host_compiler()]
    common = [*nvcc, "-std=c++20", "-DNDEBUG", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    flags = {root / "bindings" / "cuda.cpp": ["-O1", *cpu_plan.torch_flags()]}
    flags |= {source: ["-O2", "-Xptxas=-v"] for source in sorted((root / "cuda").glob("*.cu"))}
    objects = {
        f"{source.stem}.o": [
            *common, *extra, "-I", str(root), "-c", str(source), "-o", f"{source.stem}.o",
        ]
        for source, extra in flags.items()
    }  # fmt: skip
    # The runtime is linked in and kept private, so its minor version need not be torch's.
    libraries = [*cpu_plan.link_flags(), "-lc10_cuda", "-Xlinker=--exclude-libs=ALL"]
    link = [*nvcc, "-cudart=static", *_runtime_flags(toolkit), *objects, *libraries, "-o", LIBRARY]
    return Plan(objects, link, _glibc_clash(toolkit))
