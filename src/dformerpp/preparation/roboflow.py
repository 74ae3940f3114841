"""Roboflow names an image and its flipped, turned or cropped copies alike. Only the original fits the depth."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from dformerpp.data.checks.registration import Registration
from dformerpp.data.frames import Frame, read_frame
from dformerpp.data.readers.depth import DepthUnit
from dformerpp.preparation.depth_tree import ROBOFLOW_ENDING
from dformerpp.threads import READING_THREADS, read_ahead

README = "README.roboflow.txt"
# How much better the edges must agree when mirrored, before an image counts as a mirrored copy.
CLEARLY_BETTER = 1.25
MIRRORS = np.s_[:, ::-1], np.s_[::-1], np.s_[::-1, ::-1]


def altered_copies(depth_files: Mapping[Path, Path], source: Path, depth_unit: DepthUnit | None) -> set[Path]:
    """Those of the images that cannot be shown to be their depth's own frame."""
    copies = defaultdict(list)
    for image, depth in depth_files.items():
        if ROBOFLOW_ENDING.search(image.stem):
            copies[depth].append(image)
    readmes = [path for path in (source / README, source.parent / README) if path.is_file()]
    is_augmented = any(b"following augmentation was applied" in path.read_bytes() for path in readmes)

    def altered(depth: Path) -> set[Path]:
        images = copies[depth]
        needs_proof = is_augmented or len(images) > 1
        fits = {image: _fit(read_frame(image, depth, depth_unit=depth_unit), needs_proof) for image in images}
        best = max(images, key=fits.__getitem__)
        return set(images) - {best} if fits[best] > -np.inf else set(images)

    return set().union(*(judging.result() for judging in read_ahead(altered, copies, READING_THREADS)))


def _fit(frame: Frame, needs_proof: bool) -> float:
    """How well the edges of colour and depth agree, or minus infinity where they show that the two do not belong."""
    registration = Registration()
    if not registration.add(frame):
        return -np.inf if needs_proof else 0
    offset, _ = registration.judge()
    is_registered = offset is not None and offset.is_registered
    if not is_registered and (offset or needs_proof):
        return -np.inf
    for mirror in MIRRORS:
        mirrored = Registration()
        mirrored.add(replace(frame, rgb=np.ascontiguousarray(frame.rgb[mirror])))
        if mirrored.agreement() > CLEARLY_BETTER * max(registration.agreement(), 0):
            found, _ = mirrored.judge()
            if found and found.is_registered:
                return -np.inf
    return registration.agreement()
