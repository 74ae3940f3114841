"""At which size a model sees a frame, and how often: once, at several scales, or window by window."""

import math
from dataclasses import dataclass

from dformerpp.data.frames import fitted, scaled
from dformerpp.schema import Size
from dformerpp.weights.config import Config

# The model's cost grows with the square of the area, so frames taken at their own size stop here.
MOST_WORKING_PIXELS = 1_000_000
LONGEST_WORKING_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class Passes:
    scales: tuple[float, ...] = ()
    """Each is run plain and flipped. With none, the frame is run once as it is."""
    windows: bool = False
    """Whether to slide a window of the reference size over the frame."""
    limit_size: bool = True
    """Whether weights that work at each frame's own size scale very large frames down."""
    full_resolution: bool = False
    """Whether the frame keeps its size, whatever the weights' working size."""


ONE_PASS = Passes()
TILED = Passes(windows=True, full_resolution=True)


def working_size(config: Config, size: Size, passes: Passes = ONE_PASS) -> Size:
    """The size at which weights see a frame."""
    if passes.full_resolution:
        return size
    most = max(MOST_WORKING_PIXELS, 2 * math.prod(config.reference_size))
    factor = min(math.sqrt(most / math.prod(size)), LONGEST_WORKING_SIDE / max(size))
    if config.size is None and passes.limit_size and factor < 1:
        return scaled(size, factor)
    return fitted(size, config.size)
