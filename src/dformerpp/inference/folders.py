"""Predicting files and folders of frames into a folder of pictures."""

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dformerpp.console import log, progress
from dformerpp.data.depth import DepthUnit, parse_unit
from dformerpp.data.frames import Frame
from dformerpp.data.images import IMAGE_SUFFIXES, NUMBER_SUFFIXES, existing_file, opened
from dformerpp.data.pairing import find_files, pair
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath, read_ahead, replacing
from dformerpp.inference.passes import ONE_PASS, TILED
from dformerpp.inference.point_cloud import PLY_START, Intrinsics, IntrinsicsSource
from dformerpp.inference.result import Result
from dformerpp.inference.segmenter import Segmenter, warn_of_blank_depth

# A PNG file carries its pixels' checksum under this key. One that still matches is ours to replace;
# any other file of that name may be someone's ground truth.
SIGNATURE = "dformerpp"
LABELS, OVERLAY, CONFIDENCE, POINTS = ".png", "_overlay.jpg", "_confidence.png", ".ply"


@dataclass(frozen=True)
class _Job:
    rgb: Path
    depth: Path | None
    stem: Path

    def output(self, ending: str) -> Path:
        return self.stem.with_name(self.stem.name + ending)


def predict(
    rgb: StrPath,
    depth: StrPath | None = None,
    *,
    out: StrPath,
    weights: StrPath | None = None,
    depth_unit: DepthUnit | None = None,
    intrinsics: IntrinsicsSource | None = None,
    confidence: bool = False,
    tile: bool = False,
    estimate_depth: bool | StrPath = False,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
) -> list[Path]:
    """Writes `<stem>.png` (labels) and `<stem>_overlay.jpg` into `out`, and returns the label files.

    `rgb` and `depth` are two files, or two folders whose frames pair by name. A frame that cannot be read does
    not stop the others: one `InputError` at the end names them all. Earlier predictions in `out` are replaced,
    other files only with `overwrite`, and inputs never.

    Args:
        intrinsics: also write `<stem>.ply`, the labelled points. It needs `depth_unit`.
        confidence: also write `<stem>_confidence.png`, in which 255 is certainty.
        tile, estimate_depth: as in `Segmenter`.
    """
    if depth_unit is not None:
        parse_unit(depth_unit)
    camera = None if intrinsics is None else Intrinsics.parse(intrinsics, depth_unit)
    endings = [LABELS, OVERLAY, *[CONFIDENCE] * confidence, *[POINTS] * (camera is not None)]
    if estimate_depth and (depth is not None or camera):
        raise InputError(
            "Estimated depth takes the place of measured depth, and has no metres. Ask for one of the two."
        )
    jobs = _plan(Path(rgb), None if depth is None else Path(depth), Path(out))
    _protect(jobs, endings, overwrite)
    segmenter = Segmenter(weights, device, precision, estimate_depth=estimate_depth)
    if depth is None and not estimate_depth and segmenter.config.variant.inputs != "rgb":
        segmenter.read(jobs[0].rgb, None, depth_unit)  # one refusal, and not one for every frame
    blanks: list[str] = []

    def read(job: _Job) -> Frame:
        return segmenter.read(job.rgb, job.depth, depth_unit)

    def results() -> Iterator[tuple[_Job, Result | InputError]]:
        for job, reading in zip(jobs, read_ahead(read, jobs), strict=True):
            try:
                frame = reading.result()
                blanks.extend([frame.name] * segmenter.misses_depth(frame))
                yield job, segmenter.segment(frame, TILED if tile else ONE_PASS, camera)
            except InputError as fault:
                yield job, fault

    # One thread reads ahead of the model, and another writes behind it.
    faults: list[str] = []
    with progress("Predicting", len(jobs)) as advance:
        for writing in read_ahead(lambda outcome: _write(*outcome, endings), results()):
            faults += filter(None, [writing.result()])
            advance()
    warn_of_blank_depth(blanks)
    if faults and len(jobs) == 1:
        raise InputError(faults[0])
    if faults:
        summary = f"{len(faults)} of {len(jobs)} frames failed, and the other {len(jobs) - len(faults)} are in {out}:"
        raise InputError(f"{summary}\n  " + listing(faults, 50, "\n  "))
    return [job.output(LABELS) for job in jobs]


def _plan(rgb: Path, depth: Path | None, out: Path) -> list[_Job]:
    if out.is_file():
        raise InputError(f"{out} is a file. Name a folder to write to.")
    if depth is not None and depth.resolve() == rgb.resolve():
        raise InputError(f"{rgb} is given as both colour and depth. Pass the depth as the second path.")
    if not rgb.is_dir():
        return [_Job(existing_file(rgb), depth and existing_file(depth), out / rgb.stem)]
    if depth is not None and not depth.is_dir():
        raise InputError(f"{rgb} is a folder, so the second path must be the folder that holds its depth images.")
    for folder in filter(None, (rgb, depth)):
        if out.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Predictions in {out} would be taken for frames of {folder}. Write them elsewhere.")
    colour_files = find_files(rgb, IMAGE_SUFFIXES)
    depth_files = pair(colour_files, all_depth := find_files(depth, NUMBER_SUFFIXES) if depth else {})
    if unpaired := sorted({*all_depth.values()} - {*depth_files.values()}):
        log.warning(f"There is no colour image for {listing(unpaired)}.")
    return [_Job(file, depth_files.get(name), out / name) for name, file in colour_files.items()]


def _protect(jobs: list[_Job], endings: list[str], overwrite: bool) -> None:
    outputs = Counter(job.output(ending) for job in jobs for ending in endings)
    if shared := [path for path, count in outputs.items() if count > 1]:
        raise InputError(f"Two frames would both write {listing(shared)}. Rename one of them.")
    inputs = {_identity(path) for job in jobs for path in (job.rgb, job.depth) if path and path.exists()}
    existing = [path for path in outputs if path.exists()]
    if clashes := [path for path in existing if _identity(path) in inputs]:
        raise InputError(f"The output would replace the input {listing(clashes)}. Write to another folder.")
    if not overwrite and (foreign := [path for path in existing if not _is_ours(path)]):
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
    if path.name.endswith(OVERLAY):
        return True
    if path.suffix == POINTS:
        with path.open("rb") as file:
            return file.read(len(PLY_START)) == PLY_START
    try:
        with opened(path) as image:
            return SIGNATURE in image.info and image.info[SIGNATURE] == _checksum(image)
    except InputError:
        return False


def _write(job: _Job, result: Result | InputError, endings: list[str]) -> str | None:
    """Returns why the frame has no result, if it has none."""
    if isinstance(result, InputError):
        return str(result)
    _write_signed(result.label_image(), job.output(LABELS))
    with replacing(job.output(OVERLAY)) as file:
        result.overlay().save(file, "JPEG", quality=90)
    if CONFIDENCE in endings:
        _write_signed(Image.fromarray((255 * result.confidence + 0.5).astype(np.uint8)), job.output(CONFIDENCE))
    if POINTS in endings:
        result.point_cloud.save(job.output(POINTS))
    return None


def _write_signed(image: Image.Image, path: Path) -> None:
    signature = PngInfo()
    signature.add_text(SIGNATURE, _checksum(image))
    with replacing(path) as file:
        image.save(file, "PNG", pnginfo=signature, compress_level=3)
