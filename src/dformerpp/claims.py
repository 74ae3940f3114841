"""Keeping two jobs from writing to the same folder."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from dformerpp.errors import InputError

LOCK = ".lock"
PART_LOCKS = f"{LOCK}-" + "[0-9a-f]" * 16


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
            # A claim on the whole folder conflicts with those on its parts, and the other way round.
            for rival in folder.glob(PART_LOCKS if part is None else LOCK):
                with _locked(rival):
                    pass
            yield
    finally:
        with suppress(OSError):  # a job that wrote nothing leaves nothing
            for each in created:
                each.rmdir()


@contextmanager
def claimed_empty(folder: Path) -> Iterator[None]:
    """For a job that writes a new folder."""
    with claimed(folder):
        if not is_vacant(folder):
            raise InputError(f"{folder} is not empty. Delete it, or choose another --out.")
        yield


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
