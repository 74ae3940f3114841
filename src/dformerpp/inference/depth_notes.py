"""What a user should hear about the depth of the frames that were labelled."""

from collections import defaultdict

from dformerpp.console import log
from dformerpp.data.frames import Frame
from dformerpp.errors import listing
from dformerpp.weights.config import Config

BLANK = "The depth of {files} is all holes or one value, so those labels rest on colour alone."


class DepthNotes:
    """Gathers them, so that a folder gets each once."""

    def __init__(self, config: Config) -> None:
        self._uses_depth = config.variant.uses_depth
        self._frames: dict[str, list[str]] = defaultdict(list)
        self._told: set[str] = set()

    def add(self, frame: Frame) -> None:
        if not self._uses_depth:
            return
        if frame.depth.is_blank():
            self._frames[BLANK].append(frame.name)
        for remark in frame.depth.remarks:
            self._frames[remark].append(frame.depth.source)

    def tell(self) -> None:
        """A remark on how depth is stored holds for a camera's whole stream, so it is not repeated."""
        frames, self._frames = self._frames, defaultdict(list)
        for note in frames.keys() - self._told:
            log.warning(note.replace("{files}", listing(frames[note])))
        self._told |= frames.keys() - {BLANK}
