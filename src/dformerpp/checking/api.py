"""`check`: every fault in a dataset folder, its statistics, and a picture of it."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dformerpp.checking.sheet import write_sheet
from dformerpp.checking.suggestion import suggest_description
from dformerpp.data.checks.survey import Survey
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.description import DESCRIPTION
from dformerpp.data.datasets.layouts import CONTACT_SHEET
from dformerpp.data.datasets.pairing import subfolders
from dformerpp.data.findings import Finding, Findings
from dformerpp.errors import InputError
from dformerpp.files import StrPath
from dformerpp.schema import format_size
from dformerpp.signatures import is_ours


@dataclass(frozen=True)
class DatasetReport:
    faults: list[Finding]
    warnings: list[Finding]
    """What may be intended. Like a fault, each has a `message` and its `files`."""
    statistics: dict[str, Any]
    suggested_yaml: str | None
    """A dataset.yaml to start from, if there is none."""
    contact_sheet: Path | None

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        findings = {
            kind: [{"message": each.message, "files": each.files} for each in found]
            for kind, found in (("faults", self.faults), ("warnings", self.warnings))
        }
        sheet = self.contact_sheet and str(self.contact_sheet)
        return findings | self.statistics | {"suggested_yaml": self.suggested_yaml, "contact_sheet": sheet}


def check(dataset: StrPath, out: StrPath | None = ".") -> DatasetReport:
    """Reads every frame of a dataset folder, and returns all that is wrong with it. It changes nothing there.

    Args:
        out: the folder for `<dataset's name>-contact-sheet.jpg`, or None for no picture.
    """
    findings = Findings()
    data = Dataset(dataset, findings)
    sheet = None if out is None else _sheet_file(data, Path(out))
    names = _frames_in_use(data, findings)
    survey = Survey(data, names, findings)
    if sheet and sheet.exists() and not is_ours(sheet):
        findings.warn(f"{sheet} is edited or not from this release, so it stays. Delete it to get a new one.")
        sheet = None
    if sheet and survey.readable:
        try:
            write_sheet(sheet, data, survey.readable)
        except OSError as error:  # the findings are worth having without it
            findings.warn(f"{sheet} could not be written: {error.strerror}. Choose another --out.")
            sheet = None
    found = findings.all()
    undescribed = data.description is None and not (data.root / DESCRIPTION).exists()
    return DatasetReport(
        faults=[finding for finding in found if finding.is_fault],
        warnings=[finding for finding in found if not finding.is_fault],
        statistics=_statistics(data, len(names), survey),
        suggested_yaml=suggest_description(survey) if undescribed and survey.label_values else None,
        contact_sheet=sheet if survey.readable else None,
    )


def _sheet_file(dataset: Dataset, out: Path) -> Path:
    folders = (folder for each in dataset.layout.folders.values() for folder in each)
    if any(out.resolve().is_relative_to(folder.resolve()) for folder in folders):
        raise InputError(f"A contact sheet in {out} would be taken for a frame. Choose another --out.")
    return out / (dataset.root.resolve().name + CONTACT_SHEET)


def _frames_in_use(dataset: Dataset, findings: Findings) -> list[str]:
    for (first, second), names in dataset.overlaps().items():
        files = [dataset.colour_files[name] for name in names]
        message = f"{first}.txt and {second}.txt both name {{files}}. Keep each frame in one list."
        # Some benchmarks validate on their test split. That trains on nothing that is scored.
        if first == "train":
            findings.fault(message, files)
        else:
            findings.warn(message, files)
    if dataset.colour_files and not dataset.listed_for_training():
        findings.warn("No frame is left for training. List some in train.txt and in no other list.")
    used = {*dataset.listed_for_training(), *(name for names in dataset.splits.values() for name in names)}
    findings.warn(
        "No list names {files}, so that is neither used nor checked. Add it to a list, unless that is meant.",
        (file for name, file in dataset.colour_files.items() if name not in used),
    )
    return list(used)


def _statistics(dataset: Dataset, frames: int, survey: Survey) -> dict[str, Any]:
    depth, classes = survey.depth, []
    if dataset.description:
        pixels = survey.class_totals(list(survey.class_pixels))
        present = sum((counts > 0 for counts in survey.class_pixels.values()), 0 * pixels)
        rows = zip(dataset.classes.keys, dataset.classes.names, pixels.tolist(), present.tolist(), strict=True)
        classes = [dict(zip(("value", "name", "pixels", "frames"), row, strict=True)) for row in rows]
    distances = {"nearest": depth.nearest, "typical": depth.typical, "farthest": depth.farthest}
    return {
        "frames": frames,
        "folders": subfolders(dataset.root),
        "examples": {role: str(next(iter(files.values()))) for role, files in dataset.layout.files.items() if files},
        "splits": {split: len(names) for split, names in dataset.splits.items()},
        "sizes": {format_size(size): count for size, count in survey.sizes.most_common()},
        "classes": classes,
        "depth": {
            "kinds": dict(depth.kinds),
            "stored_types": dict(depth.stored_types),
            **{key: value if math.isfinite(value) else None for key, value in distances.items()},
            "holes": 100 * math.fsum(depth.hole_shares) / max(len(depth.hole_shares), 1),
            "most_holes": 100 * max(depth.hole_shares, default=0),
            "offset": survey.offset and asdict(survey.offset),
        },
    }
