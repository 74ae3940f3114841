"""Notes, warnings and progress. All obey the level of the `dformerpp` logger."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING

from dformerpp.errors import printable

if TYPE_CHECKING:
    from rich.console import Console

SECONDS_TO_ESTIMATE, SECONDS_BETWEEN_LINES = 8, 30
TIMED_STEPS = 1000


@cache
def _console() -> "Console":
    from rich.console import Console  # only if something is shown: importing it draws from Python's generator

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


log = logging.getLogger("dformerpp")
log.addFilter(_make_printable)


class _TerminalHandler(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        _console().print(prefix + record.getMessage())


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
    shows_bar = log.isEnabledFor(logging.INFO) and _console().is_terminal
    estimate = _TimeEstimate(title, total, followed_by, repeats=not shows_bar)
    with _bar(title, total, done) if shows_bar else nullcontext() as update_bar:

        def advance(detail: str = "") -> None:
            nonlocal done
            done += 1
            estimate.step_ended(done, detail)
            if update_bar:
                update_bar(completed=done, detail=detail)

        yield advance


@contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Callable[..., None]]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.fields[detail]}")
    with Progress(TextColumn(title), *columns, console=_console(), transient=True, redirect_stdout=False) as bar:
        yield partial(bar.update, bar.add_task(title, total=total, completed=done, detail=""))


class _TimeEstimate:
    """Logs how long the work will take: once, or if it `repeats`, also now and then."""

    def __init__(self, title: str, total: int, followed_by: float, *, repeats: bool) -> None:
        self.title, self.total, self.followed_by, self.repeats = title, total, followed_by, repeats
        self._step_ends = deque[float](maxlen=TIMED_STEPS)
        self._first_end: float | None = None
        self._logged_at: float | None = None

    def step_ended(self, done: int, detail: str) -> None:
        now = time.monotonic()
        self._step_ends.append(now)
        if self._first_end is None:
            self._first_end = now
        # Only the later half counts: the first steps pay for what happens once, such as compiling kernels.
        timed = (len(self._step_ends) - 1) // 2
        if not timed:
            return
        left = (now - self._step_ends[-1 - timed]) / timed * (self.total - done)
        if self._logged_at is None:
            if now - self._first_end > SECONDS_TO_ESTIMATE:
                self._logged_at = now
                self._log_first(left)
        elif self.repeats and now - self._logged_at > SECONDS_BETWEEN_LINES:
            self._logged_at = now
            line = f"{self.title}: {done}/{self.total}, {duration(left)} left"
            log.info(f"{line}, {detail}" if detail else line)

    def _log_first(self, left: float) -> None:
        whole = left + self.followed_by
        if whole > SECONDS_BETWEEN_LINES:
            ending = f", and the whole job about {duration(whole)}" if self.followed_by else ""
            log.info(f"{self.title} will take about {duration(left)}{ending}.")
