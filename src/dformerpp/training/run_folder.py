"""The run folder. state.pt is the truth: every other file in it can be written again from that one."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml

from dformerpp.claims import is_vacant
from dformerpp.console import log
from dformerpp.errors import InputError
from dformerpp.files import replacing, write_text
from dformerpp.training.plan import Plan
from dformerpp.weights.checksums import verify_archive
from dformerpp.weights.config import check_version

RUN_FORMAT_VERSION = 3
"""Format 1 is all segmentation, and has no `average`. Formats 1 and 2 hold the weights' description of their time."""


@dataclass
class Checkpoint:
    """The content of state.pt."""

    plan: Plan
    step: int = 0
    best: float | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    unlogged_losses: list[float] = field(default_factory=list)
    model: Mapping[str, torch.Tensor] = field(default_factory=dict)
    average: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The running average of `model`, with the setting `ema`."""
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunFolder:
    path: Path
    _unwritten: set[str] = field(default_factory=set, compare=False)

    @property
    def state_file(self) -> Path:
        return self.path / "state.pt"

    def checkpoint_to_resume(self, resume: bool) -> Checkpoint | None:
        """None for a new run. Refuses a folder whose content a new run would replace."""
        if not self.state_file.exists():
            if not is_vacant(self.path):
                raise InputError(f"{self.path} holds files and no run. Choose an empty or new folder as --out.")
            return None
        if not resume:
            raise InputError(f"{self.path} already holds a run. Continue it with --resume, or choose another --out.")
        return self.load()

    def load(self) -> Checkpoint:
        try:
            verify_archive(self.state_file)
            stored = torch.load(self.state_file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive fails in many ways
            raise InputError(
                f"{self.state_file} is damaged. Start a new run from this one's weights: --init {self.path}."
            ) from error
        check_version(stored, RUN_FORMAT_VERSION, self.state_file)
        del stored["format_version"]
        return Checkpoint(**stored | {"plan": Plan.parse(stored["plan"], self.state_file)})

    def save(self, checkpoint: Checkpoint) -> None:
        plan = checkpoint.plan.model_dump(mode="json")
        packed = io.BytesIO()  # PyTorch would report a full disk as an internal error
        torch.save(vars(checkpoint) | {"format_version": RUN_FORMAT_VERSION, "plan": plan}, packed)
        with replacing(self.state_file) as file:
            file.write(packed.getbuffer())
        settings = checkpoint.plan.settings.as_recipe(checkpoint.plan.objective)
        self.write_derived("settings.yaml", yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))
        if checkpoint.plan.val:
            self.write_derived("val.txt", "".join(f"{name}\n" for name in checkpoint.plan.val))
        self.write_metrics(checkpoint.history)

    def write_metrics(self, history: Sequence[Mapping[str, float]]) -> None:
        # Whole each time, so that steps which a crash made the run repeat do not stand twice.
        text = io.StringIO()
        writer = csv.DictWriter(text, list({key: None for row in history for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self.write_derived("metrics.csv", text.getvalue())

    def write_derived(self, name: str, text: str) -> None:
        """A failure does not stop the run: on Windows, a file that a spreadsheet has open cannot be replaced."""
        try:
            write_text(self.path / name, text)
        except OSError as error:
            if name not in self._unwritten:
                log.warning(f"{self.path / name} is not up to date: {error.strerror}. Close it, if it is open.")
            self._unwritten.add(name)
