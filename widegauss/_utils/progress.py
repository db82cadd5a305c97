"""Progress on standard error: a bar on a terminal, and a few plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

PATIENCE = 5.0  # seconds


@contextmanager
def progress_bar(
    title: str, total: int, shown: bool, done: int = 0
) -> Iterator[Callable[[int, str], None]]:
    """Yields report(steps done, note)."""
    if not shown:
        yield lambda _steps, _note: None
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):

        def log(steps: int, note: str) -> None:
            nonlocal done
            if steps * 10 // total > done * 10 // total:
                print(f"{title} {steps:,}/{total:,}  {note}".rstrip(), file=sys.stderr, flush=True)
            done = steps

        yield log
        return
    with Progress(
        *Progress.get_default_columns(), TextColumn("{task.fields[note]}"), console=console
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda steps, note: bar.update(task, completed=steps, note=note)


@contextmanager
def late_progress(title: str, total: float, shown: bool) -> Iterator[Callable[[float], None]]:
    """Yields advance(work done since the last call). Percentages show once it has taken a while."""
    start, done, report = time.monotonic(), 0.0, None
    with ExitStack() as stack:

        def advance(work: float) -> None:
            nonlocal done, report
            done += work
            if report is None and time.monotonic() - start >= PATIENCE:
                report = stack.enter_context(progress_bar(title, 100, shown, done=-1))
            if report is not None:
                report(min(int(100 * done / total), 99), "")

        yield advance
        if report is not None:
            report(100, "")
