"""Writing a dataset folder whole or not at all. Until then its files lie in a hidden folder that only we write."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from dformerpp.claims import is_vacant
from dformerpp.console import progress
from dformerpp.data.datasets.description import DESCRIPTION, Description
from dformerpp.data.findings import Findings
from dformerpp.errors import InputError
from dformerpp.files import encoded, replacing, write_text
from dformerpp.threads import READING_THREADS, Item, writing_behind

STAGING, JOB = ".preparing", ".job"


class DatasetWriter:
    def __init__(self, root: Path, job: str) -> None:
        """`root` must be claimed and empty. `job` names the conversion. Only the same one may resume another."""
        self.root, self._staging, self._job = root, root / STAGING, job

    def begin(self, inputs: Iterable[Path], *, resume: bool) -> None:
        """Without `resume`, an unfinished attempt is dropped: its source may have been corrected since."""
        if self._staging.exists():
            staging = self._staging.resolve()
            if inside := next((path for path in inputs if path.resolve().is_relative_to(staging)), None):
                raise InputError(f"{inside} lies in {self._staging}, which is about to be written. Move it out.")
            marker = self._staging / JOB
            if not (resume and marker.is_file() and marker.read_bytes() == encoded(self._job)):
                shutil.rmtree(self._staging)
        write_text(self._staging / JOB, self._job)

    def convert(self, items: Sequence[Item], write: Callable[[Item], None], files: Callable[[Item], Any]) -> None:
        """Calls `write` on every item, and then refuses all that failed. `files` gives an item's source files."""
        findings = Findings()
        with (
            progress("Converting frames", len(items)) as advance,
            writing_behind(write, items, READING_THREADS) as writings,
        ):
            for item, writing in zip(items, writings, strict=True):
                try:
                    writing.result()
                except InputError as error:
                    findings.frame_fault(error, files(item))
                advance()
        findings.require_none()

    def save(self, role: str, name: str, pixels: np.ndarray) -> None:
        with replacing(self._staging / role / f"{name}.png") as file:
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)

    def write(self, role: str, file_name: str, content: bytes) -> Path:
        with replacing(path := self._staging / role / file_name) as file:
            file.write(content)
        return path

    def copy(self, role: str, name: str, source: Path) -> None:
        self.write(role, name + source.suffix, source.read_bytes())

    def link(self, role: str, name: str, source: Path) -> None:
        """A hard link outlives its source. Across file systems it is a symbolic one, and failing that a copy."""
        target = self._staging / role / (name + source.suffix)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        for create in target.hardlink_to, target.symlink_to:
            with suppress(OSError):
                return create(source.resolve())
        return self.copy(role, name, source)

    def has(self, role: str, name: str) -> bool:
        return (self._staging / role / f"{name}.png").exists()

    def finish(self, description: Mapping[str, Any], splits: Mapping[str, Sequence[str]]) -> None:
        Description.parse(description, self.root / DESCRIPTION)
        for split, names in splits.items():
            write_text(self._staging / f"{split}.txt", "".join(f"{name}\n" for name in names))
        text = yaml.safe_dump(dict(description), sort_keys=False, allow_unicode=True, default_flow_style=False)
        write_text(self._staging / DESCRIPTION, text)
        if not is_vacant(self.root):
            raise InputError(f"Files have been put into {self.root} meanwhile. Move them out, and run this again.")
        # dataset.yaml goes last, because it marks the folder whole.
        for entry in sorted(self._staging.glob("[!.]*"), key=lambda entry: entry.name == DESCRIPTION):
            entry.rename(self.root / entry.name)
        shutil.rmtree(self._staging)
