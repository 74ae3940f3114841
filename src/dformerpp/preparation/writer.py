"""Writing a dataset folder that is either whole or plainly unfinished."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from dformerpp.console import progress
from dformerpp.data.dataset import DESCRIPTION, FOLDER_NAMES, Description
from dformerpp.data.findings import Findings
from dformerpp.errors import InputError
from dformerpp.files import READING_THREADS, Item, is_vacant, read_ahead, replacing, write_text

UNFINISHED = ".unfinished"


class DatasetWriter:
    def __init__(self, root: Path, job: str) -> None:
        """`job` says what is converted, and how. Only the same job may go on with an unfinished folder."""
        self.root, self._job, marker = root, job, root / UNFINISHED
        if not is_vacant(root) and not (marker.is_file() and marker.read_text("utf-8") == job):
            raise InputError(f"{root} is not empty, and not an unfinished result of this command. Use another --out.")

    def start_afresh(self) -> None:
        """Removes what an unfinished attempt wrote. Its source may have been corrected since."""
        for role in FOLDER_NAMES:
            if (self.root / role).exists():
                shutil.rmtree(self.root / role)

    def convert(self, items: Sequence[Item], write: Callable[[Item], None], files: Callable[[Item], Any]) -> None:
        """Calls `write` on every item, and then refuses all that failed. `files` gives an item's source files."""
        write_text(self.root / UNFINISHED, self._job)
        findings = Findings()
        with progress("Converting frames", len(items)) as advance:
            for item, writing in zip(items, read_ahead(write, items, READING_THREADS), strict=True):
                try:
                    writing.result()
                except InputError as error:
                    findings.frame_fault(error, files(item))
                advance()
        findings.require_none()

    def save(self, role: str, name: str, pixels: np.ndarray) -> None:
        with replacing(self.root / role / f"{name}.png") as file:
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)

    def write(self, role: str, file_name: str, content: bytes) -> Path:
        with replacing(path := self.root / role / file_name) as file:
            file.write(content)
        return path

    def copy(self, role: str, name: str, source: Path) -> None:
        self.write(role, name + source.suffix, source.read_bytes())

    def link(self, role: str, name: str, source: Path) -> None:
        """A hard link outlives its source. Across file systems it is a symbolic one, and failing that a copy."""
        target = self.root / role / (name + source.suffix)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        for create in target.hardlink_to, target.symlink_to:
            with suppress(OSError):
                return create(source.resolve())
        return self.copy(role, name, source)

    def has(self, role: str, name: str) -> bool:
        return (self.root / role / f"{name}.png").exists()

    def finish(self, description: Mapping[str, Any], splits: Mapping[str, Sequence[str]]) -> None:
        Description.parse(description, self.root / DESCRIPTION)
        for split, names in splits.items():
            write_text(self.root / f"{split}.txt", "".join(f"{name}\n" for name in names))
        text = yaml.safe_dump(dict(description), sort_keys=False, allow_unicode=True, default_flow_style=False)
        write_text(self.root / DESCRIPTION, text)
        (self.root / UNFINISHED).unlink()
