"""A run's folder, which is made as RUN.partial and renamed once it is complete."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from widegauss._utils.files import StrPath
from widegauss.saving import MODEL_FILE

CERTIFICATE_FILE, RECIPE_FILE = "certificate.json", "recipe.toml"
SINGLE_FILE, REPORT_FILE = "single.safetensors", "report.html"
RUN_FILES = (CERTIFICATE_FILE, RECIPE_FILE, MODEL_FILE, SINGLE_FILE, REPORT_FILE)
_LOCK = "lock"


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
    if not (run / CERTIFICATE_FILE).is_file():
        raise FileExistsError(
            f"{run} exists and is not a run folder, so it is never replaced: choose another --out"
        )
    if not overwrite:
        raise FileExistsError(
            f"{run} already holds a run: choose another --out, or pass --overwrite"
        )


def _publish(work: Path, run: Path) -> None:
    if not run.exists():
        work.rename(run)
        return
    old = Path(tempfile.mkdtemp(prefix=f"{run.name}.replaced-", dir=run.parent))
    run.rename(old / run.name)  # kept until the new run is in place
    work.rename(run)
    for path in (old / run.name).iterdir():  # the user's own files stay
        if path.name != SINGLE_FILE and not (run / path.name).exists():
            path.rename(run / path.name)
    shutil.rmtree(old)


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
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / _LOCK).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another process is training in {work}") from None
    with lock:
        checkpoints = list(work.glob("*.checkpoint"))
        if checkpoints and not resume and not overwrite:
            raise FileExistsError(
                f"{work} holds an unfinished run: pass --resume, or --overwrite to start again"
            )
        for stale in (*work.glob(".*.tmp"), work / SINGLE_FILE, *([] if resume else checkpoints)):
            stale.unlink(missing_ok=True)
        try:
            yield work
        except BaseException:
            if {path.name for path in work.iterdir()} <= {_LOCK, RECIPE_FILE}:
                shutil.rmtree(work)
            raise
        _check_replaceable(run, overwrite)
        _publish(work, run)
        for spent in (*run.glob("*.checkpoint"), run / _LOCK):
            spent.unlink(missing_ok=True)
