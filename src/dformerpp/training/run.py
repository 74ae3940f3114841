"""The run folder. state.pt is the truth: every other file in it can be written again from that one."""

import csv
import io
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml

from dformerpp.console import log
from dformerpp.errors import InputError
from dformerpp.files import replacing, write_text
from dformerpp.processes import claimed_by_main_process
from dformerpp.training.plan import Plan
from dformerpp.weights.checksums import verify_archive
from dformerpp.weights.format import check_version

FORMAT_VERSION = 3
"""Format 1 is all segmentation, and has no `average`. Formats 1 and 2 hold the weights' description of their time."""


@dataclass
class State:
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
class Run:
    folder: Path
    _unwritten: set[str] = field(default_factory=set, compare=False)

    @property
    def state_file(self) -> Path:
        return self.folder / "state.pt"

    def claimed(self) -> AbstractContextManager[None]:
        return claimed_by_main_process(self.folder)

    def load(self) -> State:
        try:
            verify_archive(self.state_file)
            stored = torch.load(self.state_file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged archive fails in many ways
            raise InputError(
                f"{self.state_file} is damaged. Start a new run from this one's weights: --init {self.folder}."
            ) from error
        check_version(stored, FORMAT_VERSION, self.state_file)
        del stored["format_version"]
        return State(**stored | {"plan": Plan.parse(stored["plan"], self.state_file)})

    def save(self, state: State) -> None:
        plan = state.plan.model_dump(mode="json")
        packed = io.BytesIO()  # PyTorch would report a full disk as an internal error
        torch.save(vars(state) | {"format_version": FORMAT_VERSION, "plan": plan}, packed)
        with replacing(self.state_file) as file:
            file.write(packed.getbuffer())
        settings = state.plan.settings.as_recipe(state.plan.objective)
        self.write_derived("settings.yaml", yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))
        if state.plan.val:
            self.write_derived("val.txt", "".join(f"{name}\n" for name in state.plan.val))
        self.write_metrics(state.history)

    def write_metrics(self, history: Sequence[Mapping[str, float]]) -> None:
        # Whole each time, so that steps which a crash made the run repeat do not stand twice.
        text = io.StringIO()
        writer = csv.DictWriter(text, list({key: None for row in history for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self.write_derived("metrics.csv", text.getvalue())

    def write_derived(self, name: str, text: str) -> None:
        """Such a file never ends a run. On Windows, none can be replaced while a spreadsheet has it open."""
        try:
            write_text(self.folder / name, text)
        except OSError as error:
            if name not in self._unwritten:
                log.warning(f"{self.folder / name} is not up to date: {error.strerror}. Close it, if it is open.")
            self._unwritten.add(name)
