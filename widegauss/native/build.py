"""Turns a build plan into a shared library, with ninja."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

LIBRARY = "library.so"


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded. The message says why."""


@dataclass(frozen=True)
class Plan:
    """Commands that run in an empty folder; the last leaves `LIBRARY` there."""

    objects: Mapping[str, Sequence[str]]  # each object file, and the command that makes it
    link: Sequence[str]


def source_folder() -> Path:
    """csrc/, beside the package in a checkout and inside it once installed."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "csrc", package.parent / "csrc"):
        if (folder / "arguments.h").is_file():
            return folder
    return Path(str(resources.files("widegauss.csrc")))


def find_ninja() -> str:
    """The ninja package's program, which is on the PATH only in an activated environment."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    found = (shutil.which("ninja", path=BIN_DIR) if BIN_DIR else None) or shutil.which("ninja")
    if found is None:
        raise BuildError("ninja is missing: run `pip install ninja`")
    return found


def _jobs() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return os.environ.get("MAX_JOBS") or str(min(cores or 1, 12))


def _edge(output: str, inputs: Sequence[str], command: Sequence[str]) -> str:
    line = shlex.join(command).replace("$", "$$")
    return f"build {output}: run {' '.join(inputs)}\n  line = {line}\n"


def run(plan: Plan, folder: Path, log: Path) -> Path:
    """Builds in `folder`, with every command and its output in `log`."""
    edges = [_edge(name, [], command) for name, command in plan.objects.items()]
    edges.append(_edge(LIBRARY, list(plan.objects), plan.link))
    (folder / "build.ninja").write_text("rule run\n  command = $line\n" + "".join(edges), "utf-8")
    with log.open("wb") as output:
        status = subprocess.run(
            [find_ninja(), "-v", "-j", _jobs()],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        ).returncode
    if status != 0:
        lines = log.read_text("utf-8", errors="replace").splitlines()
        errors = [line for line in lines if "error:" in line.lower()] or lines[-8:]
        shown = "\n".join(f"    {line[:300]}" for line in errors[:8])
        raise BuildError(f"the compiler failed:\n{shown}\nThe whole log is {log}")
    return folder / LIBRARY
