"""Predicting files and folders of frames into a folder of pictures."""

from collections.abc import Iterator
from pathlib import Path

from dformerpp.claims import claimed
from dformerpp.console import log, progress
from dformerpp.data.checks.registration import MEASURED_FRAMES, Registration
from dformerpp.data.datasets.description import declared_unit
from dformerpp.data.datasets.splits import evenly
from dformerpp.data.frames import Frame
from dformerpp.data.readers.depth import DepthUnit, parse_unit
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath
from dformerpp.inference.depth_notes import DepthNotes
from dformerpp.inference.outputs import (
    CONFIDENCE,
    LABELS,
    OVERLAY,
    POINTS,
    FrameFiles,
    check_headers,
    list_frames,
    protect,
    write_result,
)
from dformerpp.inference.passes import ONE_PASS, TILED, Passes
from dformerpp.inference.point_cloud import Intrinsics, IntrinsicsSource
from dformerpp.inference.result import Result
from dformerpp.inference.segmenter import Segmenter
from dformerpp.threads import read_ahead, writing_behind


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

    `rgb` and `depth` are two files, two folders whose frames pair by name, or twice a folder that holds both.
    A frame that cannot be read does not stop the others: one `InputError` at the end names them all. Earlier
    predictions in `out` are replaced, other files only with `overwrite`, and inputs never.

    Args:
        intrinsics: also write `<stem>.ply`, the labelled points. It needs `depth_unit`, or a dataset.yaml with one.
        confidence: also write `<stem>_confidence.png`, in which 255 is certainty.
        tile, estimate_depth: as in `Segmenter`.
    """
    if depth_unit is not None:
        parse_unit(depth_unit)
    if estimate_depth and (depth is not None or intrinsics is not None):
        raise InputError(
            "Estimated depth takes the place of measured depth, and has no metres. Ask for one of the two."
        )
    camera = None if intrinsics is None else Intrinsics.parse(intrinsics, depth_unit or declared_unit(depth))
    frames = list_frames(Path(rgb), None if depth is None else Path(depth), Path(out))
    endings = [LABELS, OVERLAY]
    if confidence:
        endings.append(CONFIDENCE)
    if camera:
        endings.append(POINTS)

    with claimed(Path(out), None if Path(rgb).is_dir() else frames[0].stem.name):
        stale = protect(frames, endings, overwrite)
        if len(frames) == 1:
            check_headers(frames[0])  # a mistake should not wait for the model to load
        segmenter = Segmenter(weights, device, precision, estimate_depth=estimate_depth)
        if depth is None and not estimate_depth and segmenter.config.variant.uses_depth:
            segmenter.read(frames[0].rgb, None, depth_unit)  # raises once, and not for every frame
        results = _label_frames(segmenter, frames, depth_unit, TILED if tile else ONE_PASS, camera)
        faults = _write_results(results, len(frames), endings, stale)

    if faults and len(frames) == 1:
        raise InputError(faults[0])
    if faults:
        summary = (
            f"{len(faults)} of {len(frames)} frames failed, and the other {len(frames) - len(faults)} are in {out}:"
        )
        raise InputError(f"{summary}\n  " + listing(faults, 50, "\n  "))
    return [files.output(LABELS) for files in frames]


def _label_frames(
    segmenter: Segmenter,
    frames: list[FrameFiles],
    depth_unit: DepthUnit | None,
    passes: Passes,
    camera: Intrinsics | None,
) -> Iterator[tuple[FrameFiles, Result | InputError]]:
    """A thread reads ahead of the model. Warnings about the depth come once, at the end."""
    notes, registration = DepthNotes(segmenter.config), Registration()
    measured = set(evenly(frames, MEASURED_FRAMES))

    def read(files: FrameFiles) -> Frame:
        frame = segmenter.read(files.rgb, files.depth, depth_unit)
        notes.add(frame)
        if camera and files in measured:
            registration.add(frame)
        return frame

    for files, reading in zip(frames, read_ahead(read, frames), strict=True):
        try:
            yield files, segmenter.segment(reading.result(), passes, camera)
        except InputError as fault:
            yield files, fault
    notes.tell()
    _, warning = registration.judge()
    if warning:
        log.warning(warning)


def _write_results(
    results: Iterator[tuple[FrameFiles, Result | InputError]], count: int, endings: list[str], stale: set[Path]
) -> list[str]:
    """A thread writes behind the model. Returns why each frame without a result has none."""
    faults = []
    with (
        progress("Predicting", count) as advance,
        writing_behind(lambda outcome: write_result(*outcome, endings, stale), results) as writings,
    ):
        for writing in writings:
            if fault := writing.result():
                faults.append(fault)
            advance()
    return faults
