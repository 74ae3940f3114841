"""Writing files so that neither a crash nor a second job spoils them, and reading many ahead of their use."""

import hashlib
import math
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import filelock

from dformerpp.errors import InputError

StrPath = str | os.PathLike[str]
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
LOCK = ".lock"
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - a link's own place counts, and not its target's


def usable_cores() -> int:
    """Those that SLURM or a container has allotted, which may be far fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        quota, period = map(int, CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


READING_THREADS = min(8, usable_cores())


@contextmanager
def replacing(path: Path, *, shared: bool = False, synced: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` only once it is whole and, if `synced`, on disk.

    With `shared`, others may write the same path at the same time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{'.' + uuid.uuid4().hex if shared else ''}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if synced:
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
        file.write(encoded(text))


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # it may quote a path that is not UTF-8


@contextmanager
def claimed(folder: Path, part: str | None = None) -> Iterator[None]:
    """Keeps other jobs from writing to `folder`. Take it before looking at what the folder holds.

    Jobs that each write their own `part` of it may run side by side. The system drops the claim if the process dies.
    """
    _refuse_file(folder)
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    name = LOCK if part is None else f"{LOCK}-{hashlib.sha256(os.fsencode(part)).hexdigest()[:16]}"
    try:
        with _locked(folder / name):
            for rival in folder.glob(f"{LOCK}-{'[0-9a-f]' * 16}" if part is None else LOCK):
                with _locked(rival):
                    pass
            yield
    finally:
        with suppress(OSError):  # a job that wrote nothing leaves nothing
            for each in created:
                each.rmdir()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    while not (lock.is_locked and path.exists()):  # its last holder may have removed it just as we opened it
        lock.release()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0.25)  # long enough for another job's look at it
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing to {path.parent}. Wait for it to end, or choose another --out."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes no open file, and there filelock does it afterwards
            path.unlink()
        lock.release()


def _refuse_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder to write to.")


def is_vacant(folder: Path) -> bool:
    """Whether `folder` is missing or holds only hidden files."""
    _refuse_file(folder)
    return not folder.exists() or all(entry.name.startswith(".") for entry in folder.iterdir())


def read_ahead(read: Callable[[Item], Outcome], items: Iterable[Item], threads: int = 1) -> Iterator[Future[Outcome]]:
    """`read(item)` for each item in order, with a few under way at any time, so that memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield from _submitted(pool, read, items, threads)
    finally:
        # After an error, the garbage collector ends this generator, in any thread. Waiting there can deadlock.
        pool.shutdown(wait=False)


@contextmanager
def writing_behind(
    write: Callable[[Item], Outcome], items: Iterable[Item], threads: int = 1
) -> Iterator[Iterator[Future[Outcome]]]:
    """As `read_ahead`, but the block ends only once no thread is writing: its claim on the folder ends next."""
    with ThreadPoolExecutor(threads) as pool:
        yield _submitted(pool, write, items, threads)


def _submitted(
    pool: ThreadPoolExecutor, work: Callable[[Item], Outcome], items: Iterable[Item], threads: int
) -> Iterator[Future[Outcome]]:
    waiting = deque[Future[Outcome]]()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > 2 * threads:
            yield waiting.popleft()
    yield from waiting
