"""The run folder. state.pt is the truth: every other file in it can be written again from that one."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml

from dformerpp.errors import InputError
from dformerpp.files import replacing, write_text
from dformerpp.training.plan import Plan
from dformerpp.weights.format import check_version

FORMAT_VERSION = 2
"""Format 1 is all segmentation, and has no `average`."""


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

    @property
    def state_file(self) -> Path:
        return self.folder / "state.pt"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second job from writing to this run. The system drops the lock if the process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.folder}. Stop it, or use another --out.") from None
        try:
            yield
        finally:
            lock.release()

    def load(self) -> State:
        try:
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
        write_text(self.folder / "settings.yaml", yaml.safe_dump(settings, sort_keys=False, default_flow_style=None))
        if state.plan.val:
            write_text(self.folder / "val.txt", "".join(f"{name}\n" for name in state.plan.val))
        self.write_metrics(state.history)

    def write_metrics(self, history: Sequence[Mapping[str, float]]) -> None:
        # Whole each time, so that steps which a crash made the run repeat do not stand twice.
        text = io.StringIO()
        writer = csv.DictWriter(text, list({key: None for row in history for key in row}), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_text(self.folder / "metrics.csv", text.getvalue())
