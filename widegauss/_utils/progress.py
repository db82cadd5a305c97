"""Progress on standard error: a bar on a terminal, and a few plain lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
