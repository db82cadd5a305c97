"""Turns a build plan into a shared library, with ninja."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

LIBRARY = "library.so"
# A build that ends with one of these may well succeed next time.
_BAD_LUCK = r"killed|(to|by) signal|interrupted by|out of memory|exhausted|no space left|quota"


class BuildError(RuntimeError):
    """The kernels cannot be built or loaded. The message says why."""


class CompilerError(BuildError):
    """The compiler ran and failed, as it would again if nothing changed."""


@dataclass(frozen=True)
class Plan:
    """Commands that run in an empty folder; the last leaves `LIBRARY` there."""

    objects: Mapping[str, Sequence[str]]  # each object file, and the command that makes it
    link: Sequence[str]
    causes: Mapping[str, str] = field(default_factory=dict)  # a pattern in the log, and its meaning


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


def _failure(plan: Plan, log: Path, killed: bool) -> BuildError:
    text = log.read_text("utf-8", errors="replace")
    lines = text.splitlines()
    errors = [line for line in lines if "error:" in line.lower()] or lines[-8:]
    shown = "\n".join(f"    {line[:300]}" for line in errors[:8])
    known = [meaning for pattern, meaning in plan.causes.items() if re.search(pattern, text)]
    message = "\n".join([*known, "the compiler failed:", shown, f"The whole log is {log}"])
    unlucky = killed or re.search(_BAD_LUCK, text, re.IGNORECASE)
    return BuildError(message) if unlucky else CompilerError(message)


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
        raise _failure(plan, log, killed=status < 0)
    return folder / LIBRARY
