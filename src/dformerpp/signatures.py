"""One rule for results written among other people's files: only what we wrote, and nobody has edited, is replaced.

Each such file holds the CRC-32 of the rest of its bytes, in a place where its format allows a comment.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from dformerpp.errors import InputError, listing
from dformerpp.files import replacing

PNG_HEADER_BYTES = 33
JPEG_HEADER_BYTES = 20  # the start marker and the JFIF segment, which must come first
PLY_HEADER = b"ply\nformat binary_little_endian 1.0\n"
_CHECKSUM = re.compile(rb"written by dformerpp, crc32 ([0-9a-f]{8})")


def checksum_of(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def _comment(suffix: str, checksum: int) -> tuple[int, bytes]:
    """Where the signature goes in a file of this kind, and its bytes."""
    text = b"written by dformerpp, crc32 %08x" % checksum
    if suffix == ".png":
        chunk = b"tEXtComment\0" + text
        return PNG_HEADER_BYTES, struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    if suffix == ".jpg":
        return JPEG_HEADER_BYTES, b"\xff\xfe" + struct.pack(">H", len(text) + 2) + text
    return len(PLY_HEADER), b"comment " + text + b"\n"


def write_signed(path: Path, suffix: str, start: bytes, rest: bytes | memoryview = b"") -> None:
    """Writes a PNG, JPEG or PLY file, as `suffix` says. `start` has its header, and `rest` is never copied."""
    position, comment = _comment(suffix, zlib.crc32(rest, zlib.crc32(start)))
    with replacing(path, shared=True) as file:
        file.writelines([start[:position], comment, start[position:], rest])


def write_picture(path: Path, image: Image.Image, **options: Any) -> None:
    encoded = io.BytesIO()
    image.save(encoded, "PNG" if path.suffix == ".png" else "JPEG", **options)
    write_signed(path, path.suffix, encoded.getvalue())


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    position, blank = _comment(path.suffix, 0)
    with path.open("rb") as file:
        before, comment = file.read(position), file.read(len(blank))
        found = _CHECKSUM.search(comment)
        return found is not None and int(found[1], 16) == zlib.crc32(file.read(), zlib.crc32(before))


def refuse_foreign(paths: Iterable[Path], advice: str = "Write to another folder.") -> None:
    if foreign := [path for path in paths if path.exists() and not is_ours(path)]:
        raise InputError(
            f"The output would replace {listing(foreign)}, which dformerpp did not write or someone has edited. "
            + advice
        )
