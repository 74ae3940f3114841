"""Notes, warnings and progress. All obey the level of the `dformerpp` logger."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dformerpp.errors import printable

SECONDS_TO_ESTIMATE, SECONDS_BETWEEN_LINES = 8, 30
TIMED_STEPS = 1000

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


log = logging.getLogger("dformerpp")
log.addFilter(_make_printable)


class _TerminalHandler(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        _console.print(prefix + record.getMessage())


def log_to_terminal(level: int = logging.INFO) -> None:
    """Only for a process that is ours. In any other, the program around us decides where messages go."""
    log.handlers = [_TerminalHandler()]
    log.setLevel(level)
    log.propagate = False  # some libraries give the root logger a handler of their own


@contextmanager
def quiet_loggers(*names: str, level: int = logging.ERROR) -> Iterator[None]:
    """Within the block, those loggers pass on nothing below `level`."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(max(level, logger.level))
    try:
        yield
    finally:
        for logger, before in levels.items():
            logger.setLevel(before)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, total: int, done: int = 0, followed_by: float = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(detail="")`. Long work gets an early estimate, then a bar, or in a log a line now and then.

    `followed_by` is the seconds of work that will come after this.
    """
    ends = deque[float](maxlen=TIMED_STEPS)
    first_end: float | None = None
    spoke: float | None = None
    shows_bar = _console.is_terminal and log.isEnabledFor(logging.INFO)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.fields[detail]}")
    bar = Progress(TextColumn(title), *columns, console=_console, transient=True, redirect_stdout=False)
    task = bar.add_task(title, total=total, completed=done, detail="")

    def advance(detail: str = "") -> None:
        nonlocal done, spoke, first_end
        done += 1
        bar.update(task, completed=done, detail=detail)
        ends.append(now := time.monotonic())
        if first_end is None:
            first_end = now
        # Only the later half counts: the first steps pay for what happens once, such as compiling kernels.
        if not (timed := (len(ends) - 1) // 2):
            return
        left = (now - ends[-1 - timed]) / timed * (total - done)
        if spoke is None and now - first_end > SECONDS_TO_ESTIMATE:
            spoke = now
            whole = f", and the whole job about {duration(left + followed_by)}" if followed_by else ""
            if left + followed_by > SECONDS_BETWEEN_LINES:
                log.info(f"{title} will take about {duration(left)}{whole}.")
        elif spoke and now - spoke > SECONDS_BETWEEN_LINES and not shows_bar:
            spoke = now
            log.info(", ".join(filter(None, [f"{title}: {done}/{total}", f"{duration(left)} left", detail])))

    with bar if shows_bar else nullcontext():
        yield advance
