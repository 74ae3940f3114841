"""The `dformerpp` command: argument parsing and printing only."""

import os
import sys
import warnings

from dformerpp.cli.commands import app
from dformerpp.errors import InputError


def main() -> None:
    # Large tensors then come in huge pages, which are far quicker to touch. PyTorch reads this once, on Linux.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # such an image gets our own message
    try:
        app(prog_name="dformerpp")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        if error.filename is None:
            raise
        _fail(f"{error.filename}: {error.strerror}. Check the path, its permissions and the free space.")


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)
