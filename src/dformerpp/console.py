"""Notes, warnings and progress. All go to stderr, and all obey the level of the `dformerpp` logger."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _console.print(("Warning: " if record.levelno == logging.WARNING else "") + record.getMessage())


log = logging.getLogger("dformerpp")
log.addHandler(_Handler())
log.setLevel(log.level or logging.INFO)
log.propagate = False


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(detail="")`. A terminal gets a bar; a log file gets a line now and then."""
    if _console.is_terminal and log.isEnabledFor(logging.INFO):
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[detail]}"),
        )
        with Progress(TextColumn(title), *columns, console=_console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, completed=done, detail="")
            yield lambda detail="": bar.update(task, advance=1, detail=detail)
        return

    first, started = done, time.monotonic()
    spoke = started

    def advance(detail: str = "") -> None:
        nonlocal done, spoke
        done += 1
        if (now := time.monotonic()) - spoke > SECONDS_BETWEEN_LINES:
            spoke = now
            left = duration((now - started) / (done - first) * (total - done))
            log.info(", ".join(filter(None, [f"{title}: {done}/{total}", f"{left} left", detail])))

    yield advance
