"""Predicting files and folders of frames into a folder of pictures."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dformerpp.console import progress
from dformerpp.data.depth import DEPTH_SUFFIXES, DepthUnit, parse_unit
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.images import IMAGE_SUFFIXES, existing_file, opened
from dformerpp.data.pairing import find_files, pair
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath, read_ahead, replacing
from dformerpp.inference.result import Result
from dformerpp.inference.segmenter import Segmenter

# A label file carries its pixels' checksum under this key. One that still matches is ours to replace;
# any other file of that name may be someone's ground truth.
SIGNATURE = "dformerpp"


@dataclass(frozen=True)
class _Job:
    rgb: Path
    depth: Path | None
    labels: Path

    @property
    def overlay(self) -> Path:
        return self.labels.with_name(f"{self.labels.stem}_overlay.jpg")


def predict(
    rgb: StrPath,
    depth: StrPath | None = None,
    *,
    out: StrPath,
    weights: StrPath | None = None,
    depth_unit: DepthUnit | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
) -> list[Path]:
    """Writes `<stem>.png` (labels) and `<stem>_overlay.jpg` into `out`, and returns the label files.

    `rgb` and `depth` are two files, or two folders whose frames pair by name. A frame that cannot be read does
    not stop the others: one `InputError` at the end names them all. Earlier predictions in `out` are replaced,
    other files only with `overwrite`, and inputs never.
    """
    if depth_unit is not None:
        parse_unit(depth_unit)
    jobs = _plan(Path(rgb), None if depth is None else Path(depth), Path(out))
    _protect(jobs, overwrite)
    segmenter = Segmenter(weights, device, precision)

    def read(job: _Job) -> Frame:
        return read_frame(job.rgb, job.depth, depth_unit=depth_unit)

    faults = []
    with progress("Predicting", len(jobs)) as advance:
        for job, reading in zip(jobs, read_ahead(read, jobs), strict=True):
            try:
                _write(segmenter.segment(reading.result()), job)
            except InputError as fault:
                if len(jobs) == 1:
                    raise
                faults.append(str(fault))
            advance()
    if faults:
        summary = f"{len(faults)} of {len(jobs)} frames failed, and the other {len(jobs) - len(faults)} are in {out}:"
        raise InputError(f"{summary}\n  " + listing(faults, 50, "\n  "))
    return [job.labels for job in jobs]


def _plan(rgb: Path, depth: Path | None, out: Path) -> list[_Job]:
    if out.is_file():
        raise InputError(f"{out} is a file. Name a folder to write to.")
    if depth is not None and depth.resolve() == rgb.resolve():
        raise InputError(f"{rgb} is given as both colour and depth. Pass the depth as the second path.")
    if not rgb.is_dir():
        return [_Job(existing_file(rgb), depth and existing_file(depth), out / f"{rgb.stem}.png")]
    if depth is None or not depth.is_dir():
        raise InputError(f"{rgb} is a folder, so the second path must be the folder that holds its depth images.")
    for folder in rgb, depth:
        if out.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Predictions in {out} would be taken for frames of {folder}. Write them elsewhere.")
    colour_files = find_files(rgb, IMAGE_SUFFIXES)
    depth_files = pair(colour_files, find_files(depth, DEPTH_SUFFIXES))
    return [_Job(file, depth_files.get(name), out / f"{name}.png") for name, file in colour_files.items()]


def _protect(jobs: list[_Job], overwrite: bool) -> None:
    inputs = {_identity(path) for job in jobs for path in (job.rgb, job.depth) if path and path.exists()}
    existing = [path for job in jobs for path in (job.labels, job.overlay) if path.exists()]
    if clashes := [path for path in existing if _identity(path) in inputs]:
        raise InputError(f"The output would replace the input {listing(clashes)}. Write to another folder.")
    if not overwrite and (foreign := [job.labels for job in jobs if job.labels.exists() and not _is_ours(job.labels)]):
        raise InputError(
            f"The output would replace {listing(foreign)}, which dformerpp did not write or someone has edited. "
            "Write to another folder, or ask for --overwrite."
        )


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _checksum(image: Image.Image) -> str:
    return f"{zlib.crc32(image.tobytes()):08x}"


def _is_ours(path: Path) -> bool:
    try:
        with opened(path) as image:
            return SIGNATURE in image.info and image.info[SIGNATURE] == _checksum(image)
    except InputError:
        return False


def _write(result: Result, job: _Job) -> None:
    labels, signature = result.label_image(), PngInfo()
    signature.add_text(SIGNATURE, _checksum(labels))
    with replacing(job.labels) as file:
        labels.save(file, "PNG", pnginfo=signature, compress_level=3)
    with replacing(job.overlay) as file:
        result.overlay().save(file, "JPEG", quality=90)
