"""Which files a prediction reads and writes, and which it may replace."""

import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dformerpp.console import log
from dformerpp.data.images import IMAGE_SUFFIXES, NUMBER_SUFFIXES, existing_file, opened
from dformerpp.data.pairing import find_files, pair
from dformerpp.errors import InputError, listing
from dformerpp.files import replacing

if TYPE_CHECKING:
    from dformerpp.inference.result import Result

PLY_START = b"ply\nformat binary_little_endian 1.0\ncomment written by dformerpp\n"
# A PNG file carries its pixels' checksum under this key. One that still matches is ours to replace;
# any other file of that name may be someone's ground truth.
SIGNATURE = "dformerpp"
LABELS, OVERLAY, CONFIDENCE, POINTS = ".png", "_overlay.jpg", "_confidence.png", ".ply"


@dataclass(frozen=True)
class Job:
    rgb: Path
    depth: Path | None
    stem: Path

    def output(self, ending: str) -> Path:
        return self.stem.with_name(self.stem.name + ending)


def plan_jobs(rgb: Path, depth: Path | None, out: Path) -> list[Job]:
    if out.is_file():
        raise InputError(f"{out} is a file. Name a folder to write to.")
    if depth is not None and depth.resolve() == rgb.resolve():
        raise InputError(f"{rgb} is given as both colour and depth. Pass the depth as the second path.")
    if not rgb.is_dir():
        return [Job(existing_file(rgb), depth and existing_file(depth), out / rgb.stem)]
    if depth is not None and not depth.is_dir():
        raise InputError(f"{rgb} is a folder, so the second path must be the folder that holds its depth images.")
    for folder in filter(None, (rgb, depth)):
        if out.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Predictions in {out} would be taken for frames of {folder}. Write them elsewhere.")
    colour_files = find_files(rgb, IMAGE_SUFFIXES)
    depth_files = pair(colour_files, all_depth := find_files(depth, NUMBER_SUFFIXES) if depth else {})
    if unpaired := sorted({*all_depth.values()} - {*depth_files.values()}):
        log.warning(f"There is no colour image for {listing(unpaired)}.")
    return [Job(file, depth_files.get(name), out / name) for name, file in colour_files.items()]


def check_headers(job: Job) -> None:
    """Refuses a picture that is too large, or none at all."""
    for path in filter(None, (job.rgb, job.depth)):
        if path.suffix.lower() in IMAGE_SUFFIXES - {".tif", ".tiff"}:  # Pillow does not know every TIFF
            with opened(path):
                pass


def protect(jobs: list[Job], endings: list[str], overwrite: bool) -> None:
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


def write_result(job: Job, result: "Result | InputError", endings: list[str]) -> str | None:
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
