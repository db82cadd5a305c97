"""Finding the CUDA toolkit, and the commands that build the CUDA library.

Every command goes through nvcc, which knows where its own headers and libraries are. So nothing
is guessed from its path, and it may be a link or a wrapper script.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from widegauss.native import cpu_plan
from widegauss.native.build import LIBRARY, BuildError, Plan, source_folder

USUAL_FOLDER = Path("/usr/local")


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


def _candidates() -> tuple[list[str], str]:
    """The compilers to try, and where they were looked for."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            paths = [os.path.join(home, "bin", "nvcc")]
            where = f"in {variable}, which is {home}"
            break
    else:
        paths = ["nvcc", *map(str, sorted(USUAL_FOLDER.glob("cuda*/bin/nvcc")))]
        where = f"on the PATH or in {USUAL_FOLDER}/cuda*"
    return [os.path.abspath(found) for found in map(shutil.which, paths) if found], where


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
    raise BuildError(
        f"torch was built with CUDA {wanted}, but {problem}: "
        f"install a CUDA {major} toolkit, or name one in CUDA_HOME"
    )


def cards() -> list[int]:
    """The architectures of all visible cards, since a process can load only one library."""
    found = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    return sorted(10 * major + minor for major, minor in found)


def target(architectures: Sequence[int]) -> dict[str, str]:
    """nvcc's version is left out, so that a machine with none can use a shared cache."""
    return {"architectures": " ".join(f"sm_{number}" for number in architectures)}


def code_flags(toolkit: Toolkit, architectures: Sequence[int]) -> list[str]:
    """Machine code for each card. One that nvcc does not know gets PTX, for its driver."""
    known, flags = toolkit.architectures(), []
    for card in architectures:
        nearest = max((number for number in known if number <= card), default=None)
        if nearest is None:
            raise BuildError(f"CUDA {toolkit.version} cannot compile for this card's sm_{card}")
        code = "sm" if nearest == card else "compute"
        flags.append(f"-gencode=arch=compute_{nearest},code={code}_{nearest}")
    return list(dict.fromkeys(flags))


def _host_compiler() -> str:
    """nvcc takes one program, so of CXX="ccache g++ -g" it gets g++."""
    return [word for word in cpu_plan.find_compiler() if shutil.which(word)][-1]


def plan(architectures: Sequence[int]) -> Plan:
    """The log gets each kernel's registers and spills."""
    toolkit, root = find_toolkit(), source_folder()
    nvcc = [toolkit.nvcc, *code_flags(toolkit, architectures)]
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
    return Plan(objects, [*nvcc, "-cudart=static", *objects, *libraries, "-o", LIBRARY])
