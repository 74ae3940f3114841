"""Tensor files that show when they are damaged. A failed copy or a crash can leave a file's length and lose its end."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dformerpp.schema import parse_json

CHECKSUM = "dformerpp.crc32"
LENGTH_BYTES = 8


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    plain = {key: value.detach().cpu().contiguous() for key, value in tensors.items()}
    return safetensors.torch.save(plain, {CHECKSUM: _checksum(plain)})


def read_tensors(path: Path, *, needs_checksum: bool = False) -> dict[str, Tensor]:
    """Raises `ValueError` for a damaged file. It is read and not mapped, because Windows replaces no mapped file."""
    content = path.read_bytes()
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error
    header = parse_json(content[LENGTH_BYTES : LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")])
    stored = (header.get("__metadata__") or {}).get(CHECKSUM)
    if (stored or needs_checksum) and stored != _checksum(tensors):
        raise ValueError("its checksum is wrong")
    return tensors


def verify_archive(path: Path) -> None:
    """Raises `ValueError` for a damaged file of `torch.save`. PyTorch writes checksums, and does not read them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise ValueError(f"the checksum of {damaged} is wrong")
