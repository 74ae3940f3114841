"""Which files a prediction reads and writes, and which it may replace."""

from collections import Counter
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dformerpp.console import log
from dformerpp.data.datasets.layouts import find_layout
from dformerpp.data.datasets.pairing import find_files, pair
from dformerpp.data.findings import Findings
from dformerpp.data.readers.images import IMAGE_SUFFIXES, NUMBER_SUFFIXES, existing_file, opened
from dformerpp.errors import InputError, listing
from dformerpp.inference.result import Result
from dformerpp.signatures import checksum_of, is_ours, refuse_foreign, write_picture

ENDINGS = LABELS, OVERLAY, CONFIDENCE, POINTS = ".png", "_overlay.jpg", "_confidence.png", ".ply"
NOT_READ_BY_PILLOW = (NUMBER_SUFFIXES - IMAGE_SUFFIXES) | {".tif", ".tiff"}


@dataclass(frozen=True)
class FrameFiles:
    """One frame's inputs, and the path of its outputs without their endings."""

    rgb: Path
    depth: Path | None
    stem: Path

    def output(self, ending: str) -> Path:
        return self.stem.with_name(self.stem.name + ending)


def list_frames(rgb: Path, depth: Path | None, out: Path) -> list[FrameFiles]:
    if out.is_file():
        raise InputError(f"{out} is a file. Name a folder to write to.")
    if not rgb.is_dir():
        if depth is not None and depth.resolve() == rgb.resolve():
            raise _given_twice(rgb)
        return [FrameFiles(existing_file(rgb), depth and existing_file(depth), out / rgb.stem)]
    if depth is not None and not depth.is_dir():
        raise InputError(f"{rgb} is a folder, so the second path must be the folder that holds its depth images.")
    for folder in filter(None, (rgb, depth)):
        if out.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"Predictions in {out} would be taken for frames of {folder}. Write them elsewhere.")
    if depth is not None and depth.resolve() == rgb.resolve():
        colour_files, all_depth = _both_roles_in(rgb)
    else:
        colour_files, all_depth = find_files(rgb, IMAGE_SUFFIXES), find_files(depth, NUMBER_SUFFIXES) if depth else {}
    depth_files = pair(colour_files, all_depth)
    if unpaired := sorted({*all_depth.values()} - {*depth_files.values()}):
        log.warning(f"There is no colour image for {listing(unpaired)}.")
    return [FrameFiles(file, depth_files.get(name), out / name) for name, file in colour_files.items()]


def _both_roles_in(folder: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """Colour and depth, as a dataset's are found: in a folder for each clip, say, or as 7-color and 7-depth."""
    findings = Findings()
    files = find_layout(folder, ["RGB", "Depth"], findings).files
    findings.require_none()
    if len(files) < 2:
        raise _given_twice(folder)
    return files["RGB"], files["Depth"]


def _given_twice(path: Path) -> InputError:
    return InputError(f"{path} is given as both colour and depth. Pass the depth as the second path.")


def check_headers(files: FrameFiles) -> None:
    """Refuses a picture that is too large, or none at all."""
    for path in filter(None, (files.rgb, files.depth)):
        if path.suffix.lower() not in NOT_READ_BY_PILLOW:
            with opened(path):
                pass


def protect(frames: list[FrameFiles], endings: list[str], overwrite: bool) -> set[Path]:
    """Refuses to replace what must stay. Returns our own earlier files that would not belong to the new labels."""
    outputs = Counter(files.output(ending) for files in frames for ending in endings)
    if shared := [path for path, count in outputs.items() if count > 1]:
        raise InputError(f"Two frames would both write {listing(shared)}. Rename one of them.")
    inputs = {_identity(path) for files in frames for path in (files.rgb, files.depth) if path and path.exists()}
    if clashes := [path for path in outputs if path.exists() and _identity(path) in inputs]:
        raise InputError(f"The output would replace the input {listing(clashes)}. Write to another folder.")
    if not overwrite:
        refuse_foreign(
            (path for path in outputs if not _is_prediction(path)),
            "Write to another folder, or ask for --overwrite.",
        )
    others = (files.output(ending) for files in frames for ending in ENDINGS if files.output(ending) not in outputs)
    stale = [path for path in others if path.exists() and _identity(path) not in inputs]
    ours = set(filter(_is_prediction, stale))
    if foreign := [path for path in stale if path not in ours]:
        log.warning(f"{listing(foreign)} is not ours to remove, so it stays. It does not belong to the new labels.")
    return ours


def _is_prediction(path: Path) -> bool:
    return is_ours(path) or (path.is_file() and _is_older_prediction(path))


def _is_older_prediction(path: Path) -> bool:
    """Before 0.4.0, a PNG held its pixels' checksum, a PLY only our name, and an overlay nothing."""
    if path.suffix == POINTS:
        with path.open("rb") as file:
            return b"\ncomment written by dformerpp\n" in file.read(100)
    labels = path.with_name(path.name.removesuffix(OVERLAY) + LABELS) if path.name.endswith(OVERLAY) else path
    with suppress(InputError), opened(labels) as image:
        return "dformerpp" in image.info and image.info["dformerpp"] == checksum_of(image.tobytes())
    return False


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def write_result(
    files: FrameFiles, result: Result | InputError, endings: list[str], stale: Container[Path]
) -> str | None:
    """Returns why the frame has no result, if it has none."""
    if isinstance(result, InputError):
        return str(result)
    for path in map(files.output, ENDINGS):
        if path in stale:
            path.unlink(missing_ok=True)
    write_picture(files.output(LABELS), result.label_image(), compress_level=3)
    write_picture(files.output(OVERLAY), result.overlay(), quality=90)
    if CONFIDENCE in endings:
        certainty = Image.fromarray((255 * result.confidence + 0.5).astype(np.uint8))
        write_picture(files.output(CONFIDENCE), certainty, compress_level=3)
    if POINTS in endings:
        result.point_cloud.save(files.output(POINTS))
    return None
