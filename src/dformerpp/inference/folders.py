"""Predicting files and folders of frames into a folder of pictures."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dformerpp.console import progress
from dformerpp.errors import InputError, listing
from dformerpp.files import StrPath, read_ahead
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

    `rgb` and `depth` are two files, or two folders whose frames pair by name. A frame that cannot be read does
    not stop the others: one `InputError` at the end names them all. Earlier predictions in `out` are replaced,
    other files only with `overwrite`, and inputs never.

    Args:
        intrinsics: also write `<stem>.ply`, the labelled points. It needs `depth_unit`.
        confidence: also write `<stem>_confidence.png`, in which 255 is certainty.
        tile, estimate_depth: as in `Segmenter`.
    """
    jobs = plan_jobs(Path(rgb), None if depth is None else Path(depth), Path(out))
    endings = [LABELS, OVERLAY, *[CONFIDENCE] * confidence, *[POINTS] * (intrinsics is not None)]
    protect(jobs, endings, overwrite)
    if len(jobs) == 1:
        check_headers(jobs[0])
    # Only now, because these import PyTorch, and a mistake should not wait for that.
    from dformerpp.data.depth import parse_unit
    from dformerpp.inference.passes import ONE_PASS, TILED
    from dformerpp.inference.point_cloud import Intrinsics
    from dformerpp.inference.segmenter import Segmenter, warn_of_blank_depth

    if depth_unit is not None:
        parse_unit(depth_unit)
    camera = None if intrinsics is None else Intrinsics.parse(intrinsics, depth_unit)
    if estimate_depth and (depth is not None or camera):
        raise InputError(
            "Estimated depth takes the place of measured depth, and has no metres. Ask for one of the two."
        )
    segmenter = Segmenter(weights, device, precision, estimate_depth=estimate_depth)
    if depth is None and not estimate_depth and segmenter.config.variant.inputs != "rgb":
        segmenter.read(jobs[0].rgb, None, depth_unit)  # one refusal, and not one for every frame
    blanks: list[str] = []

    def read(job: Job) -> Frame:
        return segmenter.read(job.rgb, job.depth, depth_unit)

    def results() -> Iterator[tuple[Job, Result | InputError]]:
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
        for writing in read_ahead(lambda outcome: write_result(*outcome, endings), results()):
            faults += filter(None, [writing.result()])
            advance()
    warn_of_blank_depth(blanks)
    if faults and len(jobs) == 1:
        raise InputError(faults[0])
    if faults:
        summary = f"{len(faults)} of {len(jobs)} frames failed, and the other {len(jobs) - len(faults)} are in {out}:"
        raise InputError(f"{summary}\n  " + listing(faults, 50, "\n  "))
    return [job.output(LABELS) for job in jobs]
