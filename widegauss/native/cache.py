"""The build cache: one folder for each set of sources, torch, Python and target.

A library is built in a private folder and renamed into place, beside its checksum, under a lock
that the operating system frees when its holder dies. A failed build leaves a note there, so that
the next process does not pay for it again.
"""

import contextlib
import getpass
import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from widegauss._utils.writing import write_atomically
from widegauss.native import build
from widegauss.native.build import BuildError, CompilerError, Plan

# Through these a compiler finds its helpers, headers and libraries, or gets more flags.
_COMPILER_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "LD_LIBRARY_PATH",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "NVCC_PREPEND_FLAGS",
    "PATH",
)


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def cache_folder() -> Path:
    """Where libraries are looked for first."""
    if chosen := os.environ.get("WIDEGAUSS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "widegauss"


def _user() -> int | str:
    return os.getuid() if hasattr(os, "getuid") else getpass.getuser()


def _spare_path() -> Path:
    return Path(tempfile.gettempdir()) / f"widegauss-{_user()}"


def _spare_folder() -> Path:
    """For a read-only home. Code is loaded from it, so it must be this user's alone."""
    folder = _spare_path()
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if folder.is_symlink() or status.st_uid != _user() or status.st_mode & 0o022:
        raise BuildError(
            f"others can write to {folder}: set WIDEGAUSS_CACHE_DIR to a folder of yours"
        )
    return folder


def _identity(device: str, target: dict[str, str]) -> dict[str, str]:
    """Everything that a library's fitness depends on."""
    digest = hashlib.sha256()
    root = build.source_folder()
    sources = [p for p in root.rglob("*") if p.suffix in {".h", ".cpp", ".cu", ".cuh"}]
    for path in [*sorted(sources), *sorted(Path(__file__).parent.glob("*_plan.py"))]:
        if device == "cpu" and "cuda" in (path.parent.name, path.stem.split("_")[0]):
            continue
        digest.update(path.name.encode() + path.read_bytes())
    return {
        "sources": digest.hexdigest(),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "python": str(sysconfig.get_config_var("SOABI")),
        "system": " ".join([sys.platform, platform.machine(), *platform.libc_ver()]),
        **target,
    }


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _intact(folder: Path) -> bool:
    try:
        return (folder / "library.sha256").read_bytes() == _checksum(
            folder / build.LIBRARY
        ).encode()
    except OSError:
        return False


def _folders() -> list[Path]:
    """Where libraries may be, with nothing made."""
    if os.environ.get("WIDEGAUSS_CACHE_DIR") or not _spare_path().exists():
        return [cache_folder()]
    with contextlib.suppress(BuildError):
        return [cache_folder(), _spare_folder()]
    return [cache_folder()]


def built(device: str) -> list[tuple[Path, dict[str, str]]]:
    """Each intact library for `device` that suits this installation, and its identity."""
    wanted, found = _identity(device, {}).items(), []
    for root in _folders():
        for record in sorted(root.glob(f"{device}-*/identity.json")):
            with contextlib.suppress(OSError, ValueError):
                identity = json.loads(record.read_bytes())
                if wanted <= identity.items() and _intact(record.parent):
                    found.append((record.with_name(build.LIBRARY), identity))
    return found


def forget_failures(device: str) -> None:
    """Lets failed builds and failed self-tests be tried again."""
    for root in _folders():
        verdicts = [path for path in root.glob(f"{device}-*/verdict-*") if path.stat().st_size]
        for note in (*root.glob(f"{device}-*/failure-*"), *verdicts):
            with contextlib.suppress(OSError):
                note.unlink()


def library(device: str, target: dict[str, str], make_plan: Callable[[], Plan]) -> Path:
    """The library for `device` and `target`, built now unless an intact one is cached."""
    identity = json.dumps(_identity(device, target), indent=1, sort_keys=True)
    name = f"{device}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    folder = cache_folder() / name
    if not _intact(folder) and not _writable(folder):
        if os.environ.get("WIDEGAUSS_CACHE_DIR"):
            raise BuildError(f"WIDEGAUSS_CACHE_DIR is {folder.parent}, which cannot be written to")
        folder = _spare_folder() / name
        folder.mkdir(exist_ok=True)
    if not _intact(folder):
        plan = make_plan()
        with FileLock(folder / "lock"):
            if not _intact(folder):
                (folder / "identity.json").write_text(identity)
                _build_unless_it_failed(device, plan, folder)
    return folder / build.LIBRARY


def _circumstances(plan: Plan) -> str:
    """Changes with the commands, the programs and files that they name, and their environment."""
    commands = [list(command) for command in (*plan.objects.values(), plan.link)]
    stamps = {}
    for word in {word for command in commands for word in command}:
        path = word if os.path.isabs(word) else shutil.which(word)
        if path and os.path.isfile(path):
            stamps[path] = (os.path.getsize(path), os.path.getmtime(path))
    variables = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    described = json.dumps([commands, stamps, variables], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _build_unless_it_failed(device: str, plan: Plan, folder: Path) -> None:
    note = folder / f"failure-{_circumstances(plan)}.txt"
    if note.is_file():
        raise BuildError(
            f"{note.read_text('utf-8')}\n"
            f"That was an earlier build: `widegauss build --device {device}` tries again"
        )
    print(
        f"widegauss: compiling the {device.upper()} kernels, once, into {folder}",
        file=sys.stderr,
        flush=True,
    )
    try:
        _build(plan, folder)
    except CompilerError as error:
        write_atomically(note, str(error).encode(errors="replace"))
        raise


def _build(plan: Plan, folder: Path) -> None:
    for abandoned in folder.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    (folder / "build.log").unlink(missing_ok=True)  # a killed build's compiler may still hold it
    with tempfile.TemporaryDirectory(
        prefix="work-", dir=folder, ignore_cleanup_errors=True
    ) as work:
        made = build.run(plan, Path(work), folder / "build.log")
        (folder / "library.sha256").write_text(_checksum(made))
        made.replace(folder / build.LIBRARY)
