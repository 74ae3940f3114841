"""Reading every frame of a dataset once: its faults, what looks suspect, and its statistics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from dformerpp.console import progress
from dformerpp.data.checks.registration import MEASURED_FRAMES, Registration
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.findings import Findings
from dformerpp.data.frames import Frame
from dformerpp.data.readers.colour import read_colour
from dformerpp.data.readers.depth import UNITLESS, Depth, DepthStorage, DepthUnit, default_unit, read_depth
from dformerpp.data.readers.labels import Mask, format_value, read_mask, stray_message
from dformerpp.errors import InputError, listing
from dformerpp.schema import Size
from dformerpp.threads import READING_THREADS, read_ahead

MOST_COUNTED_VALUES = 5000
NEAREST_METRES, FARTHEST_METRES = 0.03, 150
Read = TypeVar("Read")


@dataclass
class DepthSummary:
    """In metres for metric depth, else from 0 to 255."""

    nearest: float = np.inf
    farthest: float = -np.inf
    medians: list[float] = field(default_factory=list)
    hole_shares: list[float] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    stored_types: Counter[str] = field(default_factory=Counter)

    @property
    def typical(self) -> float:
        return float(np.median(self.medians)) if self.medians else np.nan

    def storage(self, unit: DepthUnit | None) -> DepthStorage | None:
        """What weights should record, where the dataset gives `unit`."""
        types = [name for name, _ in self.stored_types.most_common()]
        if unit is None and types:
            unit = default_unit(types[0])
            types = [name for name in types if default_unit(name) == unit]
        return None if unit is None else DepthStorage(unit=unit, types=tuple(sorted(types)))

    def add(self, depth: Depth) -> None:
        self.kinds[depth.kind] += 1
        self.stored_types[depth.stored_type] += 1
        self.hole_shares.append(np.count_nonzero(np.isnan(depth.values)) / depth.values.size)
        self.nearest = float(np.fmin(self.nearest, np.fmin.reduce(depth.values, None)))
        self.farthest = float(np.fmax(self.farthest, np.fmax.reduce(depth.values, None)))
        sample = depth.values.ravel()[:: depth.values.size // 4096 | 1]
        if len(sample := sample[np.isfinite(sample)]):
            self.medians.append(float(np.median(sample)))


@dataclass
class _Reading:
    """One frame's part."""

    errors: dict[str, InputError] = field(default_factory=dict)
    frame: Frame | None = None
    mask: Mask | None = None
    picture_digest: str = ""

    def attempt(self, read: Callable[[], Read]) -> Read | None:
        try:
            return read()
        except InputError as error:
            self.errors[str(error)] = error
            return None


class Survey:
    """Reads the frames `names`. It keeps a few numbers for each, so memory hardly grows with the dataset.

    Attributes:
        readable: the frames whose colour and depth can be used.
        class_pixels: each frame's count of pixels for every class.
        label_values: the pixels of each value in the label files, whether or not it is a class.
    """

    def __init__(self, dataset: Dataset, names: Sequence[str], findings: Findings) -> None:
        self.dataset, self.findings = dataset, findings
        self.readable: list[str] = []
        self.class_pixels: dict[str, np.ndarray] = {}
        self.label_values: Counter[int | str] = Counter()
        self.sizes: Counter[Size] = Counter()
        self.depth = DepthSummary()
        self._suspects: dict[str, list[Path]] = defaultdict(list)
        self._strays: set[int | str] = set()
        self._palette: dict[int, int] = {}
        self._copies: dict[str, list[str]] = defaultdict(list)
        self._remarks: dict[str, list[Path]] = defaultdict(list)
        self._registration = Registration()

        names = sorted(names)
        dataset.note_missing_files(names, findings)
        spread = set(evenly(names, MEASURED_FRAMES))
        readings = read_ahead(self._read, names, READING_THREADS)
        with progress("Checking frames", len(names)) as advance:
            for name, reading in zip(names, readings, strict=True):
                self._add(name, reading.result(), for_offset=name in spread)
                advance()
        self.offset, warning = self._registration.judge()
        if warning:
            findings.warn(warning)
        self._judge_depth()
        self._judge_labels()
        self._judge_copies()

    def _read(self, name: str) -> _Reading:
        dataset, reading = self.dataset, _Reading()
        colour, depth, label = dataset.files_of(name)
        if label:
            reading.mask = reading.attempt(lambda: read_mask(label, dataset.description))
        # Only the labels' shape matters here, so that stray values do not hide a wrong size.
        labels = (str(label), np.broadcast_to(np.int16(0), reading.mask.shape)) if reading.mask else None
        if depth or not dataset.has_depth:
            read = partial(dataset.read_with, name)
            reading.frame = reading.attempt(lambda: read(labels=labels)) or reading.attempt(read)
        if not reading.frame:  # reading stops at a frame's first fault, and there may be more
            reading.attempt(lambda: read_colour(colour))
            if depth:
                reading.attempt(lambda: read_depth(depth))
        elif not reading.errors:
            reading.picture_digest = dataset.likeness(name, reading.frame.rgb).digest
            dataset.hash_files(name)
        return reading

    def _add(self, name: str, reading: _Reading, *, for_offset: bool) -> None:
        files = _, depth_file, label_file = self.dataset.files_of(name)
        for error in reading.errors.values():
            self.findings.frame_fault(error, filter(None, files))
        if reading.mask and label_file:
            self._add_mask(name, reading.mask, label_file)
        if not (frame := reading.frame):
            return
        self.readable.append(name)
        self.sizes[frame.size] += 1
        if reading.picture_digest:
            self._copies[reading.picture_digest].append(name)
        if depth_file:
            self._add_depth(frame, depth_file, for_offset=for_offset)

    def _add_depth(self, frame: Frame, depth_file: Path, *, for_offset: bool) -> None:
        self.depth.add(frame.depth)
        if frame.depth.stored_type == "uint8":
            self._suspects["8-bit"].append(depth_file)
        for remark in frame.depth.remarks:
            self._remarks[remark].append(depth_file)
        if frame.depth.is_blank():
            self._suspects["blank"].append(depth_file)
        elif for_offset:
            self._registration.add(frame)

    def _add_mask(self, name: str, mask: Mask, file: Path) -> None:
        counts = mask.counts()
        if len(self.label_values) < MOST_COUNTED_VALUES:
            self.label_values.update({format_value(value, mask.coloured): n for value, n in counts.items()})
        if any(self._palette.setdefault(index, colour) != colour for index, colour in mask.palette.items()):
            self._suspects["palette"].append(file)
            colours = {colour: index for index, colour in self._palette.items()}
            if any(colours.get(colour, index) != index for index, colour in mask.palette.items()):
                self._suspects["reordered"].append(file)
        if not (classes := self.dataset.description):
            return
        if strays := classes.strays(mask):
            self._suspects["strays"].append(file)
            self._strays.update(strays[: MOST_COUNTED_VALUES - len(self._strays)])
        self.class_pixels[name] = np.array([counts.get(value, 0) for value in classes.values.tolist()], np.int32)
        if not strays and not self.class_pixels[name].any():
            self._suspects["ignored"].append(file)

    def _judge_depth(self) -> None:
        findings, depth = self.findings, self.depth
        findings.warn("The depth is all holes or one value in {files}. Record it again.", self._suspects["blank"])
        for remark, files in self._remarks.items():
            findings.warn(remark, files)
        if self.dataset.depth_unit not in (None, *UNITLESS):
            findings.warn(
                "The depth has only 8 bits in {files}. If the camera gives 16, they were cut on saving: save them "
                "all. Otherwise set depth_unit in dataset.yaml to relative or inverse.",
                self._suspects["8-bit"],
            )
        if set(depth.kinds) == {"metric"} and (depth.typical < NEAREST_METRES or depth.typical > FARTHEST_METRES):
            findings.warn(f"The typical distance reads as {depth.typical:.3g} m. Check depth_unit in dataset.yaml.")

    def _judge_labels(self) -> None:
        findings, classes = self.findings, self.dataset.description
        if classes and self._suspects["reordered"]:
            findings.fault(
                "The palette of {files} has the colours of earlier masks in another order, so either the colours or "
                'the indices mean the classes. Key them by colour in dataset.yaml, as in "#804080": road, '
                "or save the masks as grey numbers.",
                self._suspects["reordered"],
            )
        else:
            findings.warn(
                "The palette of {files} differs from that of earlier masks, and palette masks are read by index. "
                'If it is the colours that mean the classes, key them by colour in dataset.yaml: "#804080": road.',
                self._suspects["palette"],
            )
        if not classes or not self.class_pixels:
            return
        totals = self.class_totals(list(self.class_pixels))
        if self._strays:
            findings.fault(stray_message("{files}", sorted(self._strays)), self._suspects["strays"])
        elif not totals.any():
            findings.fault(f"Every label in {self.dataset.root} is ignored. Check `ignore` in dataset.yaml.")
            return
        findings.warn(
            "Every label is ignored in {files}. Label those frames, or remove them.", self._suspects["ignored"]
        )
        trained = self.class_totals(self.dataset.listed_for_training())
        if unseen := [
            f"{name} ({key})" for name, key, n in zip(classes.names, classes.keys, trained, strict=True) if not n
        ]:
            findings.warn(
                f"No training frame holds {listing(unseen)}, so nothing can be learnt about that. "
                "Label some, or check that the values in dataset.yaml are not off by one."
            )

    def class_totals(self, names: Sequence[str]) -> np.ndarray:
        """The pixels of each class in those of `names` that have readable labels."""
        start = np.zeros(len(self.dataset.classes.names), np.int64)
        return sum((self.class_pixels[name] for name in names if name in self.class_pixels), start)

    def _judge_copies(self) -> None:
        splits = {split: set(names) for split, names in self.dataset.splits.items()}
        splits["train"] = set(self.dataset.listed_for_training())
        within: list[list[str]] = []
        across: list[list[str]] = []
        for names in self._copies.values():
            if len(names) > 1:
                homes = [split for split, members in splits.items() if members.intersection(names)]
                if len(homes) > 1:
                    across.append(names)
                else:
                    within.append(names)
        for groups, message in (
            (across, "The same picture is in two splits: {}. Keep it in one, or scores may flatter."),
            (within, "The same picture stands more than once: {}. Remove the copies, unless they are meant."),
        ):
            if groups:
                files = [self.dataset.colour_files[name] for names in groups for name in names]
                self.findings.warn(message.format(listing(listing(names, 3, " = ") for names in groups)), files)


def verify(dataset: Dataset, names: Sequence[str]) -> Survey:
    """Surveys the frames, and refuses all their faults at once."""
    survey = Survey(dataset, names, Findings())
    survey.findings.require_none()
    return survey
