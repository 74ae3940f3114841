"""The named ways to score a model."""

from dataclasses import dataclass

from dformerpp.inference.passes import TILED, Passes

PAPER_SCALES = (0.5, 0.75, 1.0, 1.25, 1.5)


@dataclass(frozen=True)
class Protocol:
    summary: str
    passes: Passes
    absent_is_zero: bool = False
    """Whether a class that is neither in the labels nor predicted counts as 0 in the means, as the authors do."""
    exact: bool = False
    """Whether the paper's models default to fp32, in which they match the authors'."""


PROTOCOLS = {
    "single": Protocol("one pass, as predict does", Passes()),
    "multiscale": Protocol("five scales with flip", Passes(scales=PAPER_SCALES)),
    "sliding": Protocol("sliding windows at one scale", Passes(windows=True, limit_size=False)),
    "tiled": Protocol("windows at the frame's full resolution, as predict --tile does", TILED),
    "paper": Protocol(
        "the authors' five scales with flip",
        Passes(scales=PAPER_SCALES, limit_size=False),
        absent_is_zero=True,
        exact=True,
    ),
    "paper-sliding": Protocol(
        "the authors' five scales with flip and sliding windows",
        Passes(scales=PAPER_SCALES, windows=True, limit_size=False),
        absent_is_zero=True,
        exact=True,
    ),
}
