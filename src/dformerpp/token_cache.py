"""A frozen encoder's tokens on disk, so that training on a CPU pays for each view of a frame once."""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from dformerpp.files import replacing
from dformerpp.weights.checksums import pack_tensors, read_tensors

FOLDER = "DFORMERPP_CACHE"
DEFAULT_GIGABYTES = 20
DISK_RESERVE_BYTES = 2 << 30
RESERVATIONS_TO_FILL = 100


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(FOLDER) or home / "dformerpp") / "tokens"


def digest(label: str, tensors: Iterable[Tensor]) -> str:
    summary = hashlib.sha256(label.encode())
    for tensor in tensors:
        summary.update(str(tensor.shape).encode())
        summary.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return summary.hexdigest()


class TokenCache:
    """Keyed by the very pixels that the encoder would see, and by its weights and precision.

    So no change to a frame or a setting can leave an entry stale, and deleting the cache changes no result.
    """

    def __init__(self, most_bytes: int) -> None:
        self.folder, self.most_bytes = cache_folder(), most_bytes
        self._opened_at = time.time() - 1  # file times are coarser than the clock
        self._room, self.full = 0, False
        self._lock = threading.Lock()

    def tokens(self, encoder: str, rgb: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        """`encode(rgb)` for one (1, 3, H, W) image. `encoder` stands for all that `encode` depends on."""
        path = self.folder / f"{digest(encoder, [rgb.permute(0, 2, 3, 1)])}.safetensors"
        with suppress(OSError, ValueError):
            os.utime(path)
            return read_tensors(path, needs_checksum=True)["tokens"].to(rgb.device)
        tokens = encode(rgb)
        with suppress(OSError):  # a cache that cannot be written only costs time
            if self._make_room(tokens.nbytes + 256):
                with replacing(path, shared=True) as file:
                    file.write(pack_tensors({"tokens": tokens}))
        return tokens

    def _make_room(self, needed: int) -> bool:
        with self._lock:
            if self._room < needed and not self.full:
                # Room is reserved a little at a time, because other processes fill the same folder.
                self._room = self._evict(max(needed, self.most_bytes // RESERVATIONS_TO_FILL))
                self.full = self._room < needed
            self._room -= needed
            return self._room >= 0

    def _evict(self, wanted: int) -> int:
        """Frees up to `wanted` bytes, longest unused first. What this run has used stays: it will be used again."""
        self.folder.mkdir(parents=True, exist_ok=True)
        entries = []
        for path in self.folder.glob(f"*{'[0-9a-f]' * 64}.safetensors*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        on_disk = shutil.disk_usage(self.folder).free - DISK_RESERVE_BYTES
        free = min(self.most_bytes - sum(size for _, size, _ in entries), on_disk)
        for used_at, size, path in sorted(entries):
            if free >= wanted or used_at >= self._opened_at:
                break
            path.unlink(missing_ok=True)
            free += size
        return min(free, wanted)
