"""Predicting files and folders of frames into a folder of pictures."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dformerpp.console import log, progress
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath, claimed, read_ahead, writing_behind
from dformerpp.inference.outputs import (
    CONFIDENCE,
    LABELS,
    OVERLAY,
    POINTS,
    Job,
    check_headers,
    plan_jobs,
    protect,
    write_result,
)

if TYPE_CHECKING:
    from dformerpp.data.depth import DepthUnit
    from dformerpp.data.frames import Frame
    from dformerpp.inference.point_cloud import IntrinsicsSource
    from dformerpp.inference.result import Result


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
    jobs = plan_jobs(Path(rgb), None if depth is None else Path(depth), Path(out))
    endings = [LABELS, OVERLAY, *[CONFIDENCE] * confidence, *[POINTS] * (intrinsics is not None)]
    with claimed(Path(out), None if Path(rgb).is_dir() else jobs[0].stem.name):
        stale = protect(jobs, endings, overwrite)
        if len(jobs) == 1:
            check_headers(jobs[0])
        # Only now, because these import PyTorch, and a mistake should not wait for that.
        from dformerpp.data.depth import parse_unit
        from dformerpp.data.description import declared_unit
        from dformerpp.data.registration import MEASURED_FRAMES, Registration
        from dformerpp.data.splits import evenly
        from dformerpp.inference.depth_notes import DepthNotes
        from dformerpp.inference.passes import ONE_PASS, TILED
        from dformerpp.inference.point_cloud import Intrinsics
        from dformerpp.inference.segmenter import Segmenter

        if depth_unit is not None:
            parse_unit(depth_unit)
        if estimate_depth and (depth is not None or intrinsics is not None):
            raise InputError(
                "Estimated depth takes the place of measured depth, and has no metres. Ask for one of the two."
            )
        camera = None if intrinsics is None else Intrinsics.parse(intrinsics, depth_unit or declared_unit(depth))
        segmenter = Segmenter(weights, device, precision, estimate_depth=estimate_depth)
        if depth is None and not estimate_depth and segmenter.config.variant.inputs != "rgb":
            segmenter.read(jobs[0].rgb, None, depth_unit)  # one refusal, and not one for every frame
        notes, registration, measured = DepthNotes(segmenter.config), Registration(), set(evenly(jobs, MEASURED_FRAMES))

        def read(job: Job) -> Frame:
            notes.add(frame := segmenter.read(job.rgb, job.depth, depth_unit))
            if camera and job in measured:
                registration.add(frame)
            return frame

        def results() -> Iterator[tuple[Job, Result | InputError]]:
            for job, reading in zip(jobs, read_ahead(read, jobs), strict=True):
                try:
                    yield job, segmenter.segment(reading.result(), TILED if tile else ONE_PASS, camera)
                except InputError as fault:
                    yield job, fault

        # One thread reads ahead of the model, and another writes behind it.
        faults: list[str] = []
        with (
            progress("Predicting", len(jobs)) as advance,
            writing_behind(lambda outcome: write_result(*outcome, endings, stale), results()) as writings,
        ):
            for writing in writings:
                faults += filter(None, [writing.result()])
                advance()
    notes.tell()
    if warning := registration.judge()[1]:
        log.warning(warning)
    _refuse(faults, len(jobs), out)
    return [job.output(LABELS) for job in jobs]


def _refuse(faults: list[str], frames: int, out: StrPath) -> None:
    if faults and frames == 1:
        raise InputError(faults[0])
    if faults:
        summary = f"{len(faults)} of {frames} frames failed, and the other {frames - len(faults)} are in {out}:"
        raise InputError(f"{summary}\n  " + listing(faults, 50, "\n  "))
