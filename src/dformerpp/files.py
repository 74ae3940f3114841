"""Writing files so that a crash never leaves half of one, and reading many of them ahead of their use."""

import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from dformerpp.errors import InputError

StrPath = str | os.PathLike[str]
READING_THREADS = min(8, os.cpu_count() or 1)
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@contextmanager
def replacing(path: Path, *, shared: bool = False) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` only once it is whole and on disk.

    With `shared`, others may write the same path at the same time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{'.' + uuid.uuid4().hex if shared else ''}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is missing or holds only hidden files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to write to.")
    return not folder.exists() or all(entry.name.startswith(".") for entry in folder.iterdir())


def read_ahead(read: Callable[[Item], Outcome], items: Iterable[Item], threads: int = 1) -> Iterator[Future[Outcome]]:
    """`read(item)` for each item in order, with a few under way at any time, so that memory stays flat."""
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[Outcome]]()
    try:
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft()
        yield from waiting
    finally:
        # After an error, the garbage collector ends this generator, in any thread. Waiting there can deadlock.
        pool.shutdown(wait=False)
