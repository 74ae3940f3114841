"""Which frames show the same thing: copies, near twins, and the clips that a camera recorded."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import cv2
import numpy as np

THUMBNAIL = (16, 12)
# Frames whose thumbnails correlate more than this are twins. Different rooms and roads stay below it, though one
# table with other things on it may not.
TWINS = 0.9
# Frames up to NEIGHBOUR_REACH apart are of one clip if they correlate more than this, as they mostly do while the
# camera moves by a twentieth of the frame.
NEIGHBOURS, NEIGHBOUR_REACH = 0.6, 2
# A new take starts where a frame changes by so many times the usual amount.
SUDDEN_CHANGE = 3
# Twins are sought among so many following frames, so that time grows no faster than the dataset.
BLOCK, TWIN_REACH = 1024, 8192
FEWEST_NAMED_CLIPS = 3
Grouping = dict[str, int]
"""Each frame's group."""


@dataclass(frozen=True)
class Likeness:
    digest: str
    """Of the upright pixels, however they were saved."""
    thumbnail: np.ndarray
    """Flat, with a mean of zero and a length of one, so that a change of exposure does not count."""

    @classmethod
    def of(cls, rgb: np.ndarray) -> "Likeness":
        small = cv2.resize(rgb, THUMBNAIL, interpolation=cv2.INTER_AREA).astype(np.float32)
        small -= small.mean((0, 1))
        thumbnail = (small.ravel() / max(float(np.linalg.norm(small)), 1e-6)).astype(np.float16)
        return cls(hashlib.sha256(np.ascontiguousarray(rgb).data).hexdigest()[:16], thumbnail)


@dataclass(frozen=True)
class Groups:
    """Four ways to group frames. Each of the first three joins the groups of the one before."""

    twins: Grouping
    clips: Grouping
    """Also frames that follow each other and look alike."""
    named: Grouping
    """Also those in one folder, or whose names differ only in their last number."""
    takes: Grouping
    """By those names alone or, without any, by sudden changes. Under a fixed camera, all takes look alike."""

    @classmethod
    def of(cls, frames: Mapping[str, Likeness]) -> "Groups":
        """`frames` are in the order in which they were recorded."""
        names, groups, takes = list(frames), _UnionFind(len(frames)), _UnionFind(len(frames))
        thumbnails = np.array([likeness.thumbnail for likeness in frames.values()])
        groups.join_equal([likeness.digest for likeness in frames.values()])
        groups.join_twins(thumbnails)
        twins = groups.numbers()
        groups.join(_alike_neighbours(thumbnails))
        clips = groups.numbers()
        if clip_names := _clip_names(names):
            groups.join_equal(clip_names)
            takes.join_equal(clip_names)
        else:
            takes.join(_steady_neighbours(thumbnails))
        numbers = twins, clips, groups.numbers(), takes.numbers()
        return cls(*(dict(zip(names, each, strict=True)) for each in numbers))


def _clip_names(names: Sequence[str]) -> list[str] | None:
    folders, prefixes = [name.rpartition("/")[0] for name in names], [re.sub(r"\d+\D*$", "", name) for name in names]
    # Only two folders or prefixes are more likely day and night, or two cameras, than two clips.
    return next((keys for keys in (folders, prefixes) if len(set(keys)) >= FEWEST_NAMED_CLIPS), None)


def _steady_neighbours(thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
    changes = np.linalg.norm(np.diff(thumbnails.astype(np.float32), axis=0), axis=1)
    sudden = SUDDEN_CHANGE * np.median(changes) if len(changes) else 0
    return ((first, first + 1) for first in np.flatnonzero(changes <= sudden).tolist())


def sharing_a_group(names: Iterable[str], others: Iterable[str], grouping: Grouping) -> list[str]:
    """Those of `names` whose group holds one of the `others`."""
    taken = {grouping[name] for name in others}
    return [name for name in names if grouping[name] in taken]


def with_a_twin(frames: Mapping[str, Likeness], others: Sequence[Likeness]) -> list[str]:
    """Those of `frames` that look almost the same as one of the `others` itself, and not by way of a third."""
    names, found = list(frames), set[str]()
    for start in range(0, len(others), TWIN_REACH):
        theirs = np.array([each.thumbnail for each in others[start : start + TWIN_REACH]], np.float32)
        for some in (names[first : first + BLOCK] for first in range(0, len(names), BLOCK)):
            ours = np.array([frames[name].thumbnail for name in some], np.float32)
            found.update(compress(some, (ours @ theirs.T).max(1) > TWINS))
    return [name for name in names if name in found]


def _alike_neighbours(thumbnails: np.ndarray) -> Iterator[tuple[int, int]]:
    for gap in range(1, NEIGHBOUR_REACH + 1):
        correlations = np.einsum("nk,nk->n", thumbnails[:-gap], thumbnails[gap:], dtype=np.float32)
        yield from ((first, first + gap) for first in np.flatnonzero(correlations > NEIGHBOURS).tolist())


class _UnionFind:
    """A union-find forest over the frames' positions."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def _root(self, index: int) -> int:
        while self._parents[index] != index:
            self._parents[index] = self._parents[self._parents[index]]
            index = self._parents[index]
        return index

    def numbers(self, start: int = 0, stop: int | None = None) -> list[int]:
        """Each frame's group, as the position of its first frame."""
        return [self._root(index) for index in range(len(self._parents))[start:stop]]

    def join(self, pairs: Iterable[tuple[int, int]]) -> None:
        for pair in pairs:
            earlier, later = sorted(map(self._root, pair))
            self._parents[later] = earlier

    def join_equal(self, keys: Sequence[str]) -> None:
        firsts: dict[str, int] = {}
        self.join((firsts.setdefault(key, index), index) for index, key in enumerate(keys))

    def join_twins(self, thumbnails: np.ndarray) -> None:
        for start in range(0, len(thumbnails), BLOCK):
            following = thumbnails[start : start + TWIN_REACH].astype(np.float32)
            groups = np.array(self.numbers(start, start + TWIN_REACH))
            for row, are_twins in enumerate(following[:BLOCK] @ following.T > TWINS):
                # By groups, because under a still camera every frame is the twin of every other.
                if len(met := np.unique(groups[are_twins])) > 1:
                    self.join((start + row, group) for group in met.tolist())
                    groups[np.isin(groups, met)] = met[0]
