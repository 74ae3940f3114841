"""The `dformerpp` command: argument parsing and printing only."""

import io
import logging
import os
import signal
import sys
import warnings

from dformerpp.cli.commands import app
from dformerpp.errors import InputError, printable


def main() -> None:
    # Large tensors then come in huge pages, which are far quicker to touch. PyTorch reads this once, on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # a damaged file gets our own message
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # such an image gets our own message
    logging.getLogger("dformerpp").propagate = False  # some libraries give the root logger a handler of their own
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe may have an encoding of one alphabet
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="dformerpp")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        if error.strerror is None:
            raise
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"{where}{error.strerror}. Check the path, its permissions and the free space.")


def _fail(message: str) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(1)
