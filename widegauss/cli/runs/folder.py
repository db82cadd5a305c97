"""A run's folder, which is made as RUN.partial and renamed once it is complete."""

import itertools
import os
import shutil
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from widegauss._utils.writing import StrPath, keep_permissions
from widegauss.certificates import Certificate
from widegauss.certificates.certify import METHODS
from widegauss.saving import MODEL_FILE

CERTIFICATE_FILE, RECIPE_FILE = "certificate.json", "recipe.toml"
SINGLE_FILE, REPORT_FILE = "single.safetensors", "report.html"
RUN_FILES = (CERTIFICATE_FILE, RECIPE_FILE, MODEL_FILE, SINGLE_FILE, REPORT_FILE)
PLOT_FILE, HISTORY_FILE = "history.png", "history.json"
PRIOR_CHECKPOINT, POSTERIOR_CHECKPOINT = "prior.checkpoint", "posterior.checkpoint"
_CHECKPOINTS, _LOCK = (PRIOR_CHECKPOINT, POSTERIOR_CHECKPOINT), "lock"


def _partial(run: Path) -> Path:
    return run.with_name(f"{run.name}.partial")


def require(run: StrPath, *names: str) -> None:
    for name in names:
        if not Path(run, name).is_file():
            raise FileNotFoundError(f"{run} is not a run folder: it has no {name}")


def default_folder(name: str, resume: bool, overwrite: bool) -> Path:
    """runs/NAME, runs/NAME-2, ...: the first that is free, or to resume, the last unfinished."""
    if overwrite and not resume:
        return Path("runs", name)
    unfinished = None
    for number in itertools.count(1):
        run = Path("runs", name if number == 1 else f"{name}-{number}")
        if _partial(run).exists():
            unfinished = run
        elif not run.exists():
            break
    return unfinished if resume and unfinished else run


def _check_replaceable(run: Path, overwrite: bool) -> None:
    if not run.exists() or (run.is_dir() and not any(run.iterdir())):
        return
    if not all((run / name).is_file() for name in (CERTIFICATE_FILE, RECIPE_FILE)):
        raise FileExistsError(
            f"{run} exists and is not a run folder, so it is never replaced: choose another --out"
        )
    if not overwrite:
        raise FileExistsError(
            f"{run} already holds a run: choose another --out, or pass --overwrite"
        )


def _written_by(run: Path) -> set[str]:
    """The names of the files that a finished run wrote. Any others are the user's."""
    names = {*RUN_FILES, PLOT_FILE, HISTORY_FILE}
    with suppress(OSError, ValueError):
        if Certificate.load(run / CERTIFICATE_FILE).method in METHODS:
            names.remove(SINGLE_FILE)
    return names


def _move_in(work: Path, run: Path) -> None:
    """A rename fails unless `run` is free or an empty folder."""
    work.rename(run)
    for name in (*_CHECKPOINTS, _LOCK):
        (run / name).unlink(missing_ok=True)


def _replace(work: Path, run: Path) -> None:
    """The earlier run is kept until the new one is in place, and the user's own files stay."""
    written = _written_by(run)
    for new in (work / name for name in (*written, SINGLE_FILE) if (work / name).exists()):
        earlier = run / new.name
        keep_permissions(earlier if earlier.exists() else run / MODEL_FILE, new)
    aside = Path(tempfile.mkdtemp(prefix=f"{run.name}.replaced-", dir=run.parent))
    old = aside / run.name
    try:
        run.rename(old)
        _move_in(work, run)
    finally:
        if not run.exists():
            old.rename(run)
        _merge_back(old, run, written)


def _merge_back(old: Path, run: Path, written: set[str]) -> None:
    for path in list(old.iterdir()) if old.exists() else []:
        if path.name in written:
            path.unlink()
        elif not os.path.lexists(run / path.name):
            path.rename(run / path.name)
        else:
            warnings.warn(f"the new run has a {path.name} too, so yours is in {old}", stacklevel=1)
    with suppress(OSError):  # unless a file is left
        if old.exists():
            old.rmdir()
        old.parent.rmdir()


def _make_working_folder(work: Path, run: Path) -> None:
    """Where `run` exists, nobody else may look in until the run has its permissions."""
    work.parent.mkdir(parents=True, exist_ok=True)
    work.mkdir(0o700 if run.exists() else 0o777, exist_ok=True)
    if run.exists():
        keep_permissions(run, work)  # for the group that new files inherit
        with suppress(PermissionError):
            work.chmod(stat.S_IRWXU | (work.stat().st_mode & stat.S_ISGID))


@contextmanager
def working_folder(run: Path, *, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Yields the folder to write in. It becomes `run` on success; a failure keeps its work."""
    run = run.resolve()
    work = _partial(run)
    _check_replaceable(run, overwrite)
    if (
        work.exists()
        and not (work / RECIPE_FILE).exists()
        and {path.name for path in work.glob("[!.]*")} - {_LOCK}
    ):
        raise FileExistsError(f"{work} exists and is not an unfinished run: choose another --out")
    _make_working_folder(work, run)
    try:
        lock = FileLock(work / _LOCK).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is training in {work}") from None
    with lock:
        checkpoints = [work / name for name in _CHECKPOINTS if (work / name).exists()]
        if checkpoints and not resume and not overwrite:
            raise FileExistsError(
                f"{work} holds an unfinished run: pass --resume, or --overwrite to start again"
            )
        for stale in (work / SINGLE_FILE, *([] if resume else checkpoints)):
            stale.unlink(missing_ok=True)
        try:
            yield work
        except BaseException:
            if {path.name for path in work.iterdir()} <= {_LOCK, RECIPE_FILE}:
                shutil.rmtree(work)
            raise
        _check_replaceable(run, overwrite)
        keep_permissions(run, work)
        (_replace if overwrite and run.exists() else _move_in)(work, run)
