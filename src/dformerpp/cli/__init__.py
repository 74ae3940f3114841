"""The `dformerpp` command: argument parsing and printing only."""

import io
import os
import signal
import sys
import warnings

from dformerpp.allocator import INFERENCE_MEGABYTES, keep_freed_memory
from dformerpp.cli.commands import app
from dformerpp.console import log_to_terminal
from dformerpp.errors import InputError, printable
from dformerpp.extras import needs_whole_install


def main() -> None:
    _set_up_process()
    try:
        app(prog_name="dformerpp")
    except InputError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        _fail(str(needs_whole_install("This command", str(error.name))))
    except OSError as error:
        if error.strerror is None:
            raise
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"{where}{error.strerror}. Check the path, its permissions and the free space.")


def _set_up_process() -> None:
    """The command has the process to itself. The library does none of this."""
    log_to_terminal()
    keep_freed_memory(INFERENCE_MEGABYTES)
    # Large tensors then come in huge pages, which are far quicker to touch. PyTorch reads this once, on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # a damaged file gets our own message
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # such an image gets our own message
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe may have an encoding of one alphabet
        sys.stdout.reconfigure(errors="backslashreplace")


def _fail(message: str) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(1)
