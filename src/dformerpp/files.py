"""Paths, and writing files so that a crash does not spoil them."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]


def absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - a link's own place counts, and not its target's


@contextmanager
def replacing(path: Path, *, shared: bool = False, synced: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` only once it is whole and, if `synced`, on disk.

    With `shared`, others may write the same path at the same time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unique = f".{uuid.uuid4().hex}" if shared else ""
    partial = path.with_name(f".{path.name}{unique}.partial")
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
