"""Choosing validation frames where there is no list of them."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product

import numpy as np

from dformerpp.data.datasets.likeness import Grouping
from dformerpp.data.datasets.pairing import natural_order

MOST_RUNS, SHORTEST_RUN = 8, 5
# One clip of three may be held out, but not one of two.
MOST_OF_THE_FRAMES = 0.35
COMMON_CLASS = 0.25
"""A share of the frames."""
MOST_OF_A_CLASS, NEARLY_ALL_OF_A_CLASS = 0.5, 0.9


def hold_out(
    class_pixels: Mapping[str, np.ndarray],
    share: float,
    groupings: Sequence[Grouping] = (),
    *,
    kept: Collection[str] = (),
    barred: Collection[str] = (),
) -> list[str]:
    """About `share` of the frames, as whole groups of the first of `groupings` that allows it, else as single frames.

    `class_pixels` has each frame's count for every class. The result holds the frames `kept`, and none of the
    `barred` ones unless there are no others.
    """
    names = sorted(class_pixels, key=natural_order)
    count = min(round(share * len(names)), len(names) - 1)
    if not count:
        return []
    kept, barred = set(kept), set(barred) if set(names) - set(barred) else set()
    if barred:  # the new frames are there to be learnt, so they give no more than their share
        count = max(len(kept) + round(share * len(set(names) - barred - kept)), 1)
    pixels = np.array([class_pixels[name] for name in names], float)
    shares = dict(zip(names, pixels / pixels.sum(0).clip(1), strict=True))
    most = max(MOST_OF_THE_FRAMES * len(names), 1.25 * count)
    is_common = (pixels > 0).mean(0) >= COMMON_CLASS
    # Small groups first, because what is held out is lost to training.
    for grouping, largest in product(groupings, (min(2 * count, most), most)):
        groups: dict[int, list[str]] = {}
        for name in names:
            groups.setdefault(grouping[name], []).append(name)
        whole = [group for group in groups.values() if len(group) <= most and barred.isdisjoint(group)]
        held = kept.union(*(group for group in whole if not kept.isdisjoint(group)))
        free = [group for group in whole if kept.isdisjoint(group) and len(group) <= largest]
        held = _extended(held, free, shares, count, most, NEARLY_ALL_OF_A_CLASS)
        if len(held) < count / 2:
            continue
        if any(len(group) >= count for group in whole if group[0] in held):
            held = _with_classes(is_common, held, free, shares, most)
        # Beside one vast group, the few frames that are left over may be too odd to score on.
        are_leftovers = max(map(len, groups.values())) > (1 - MOST_OF_THE_FRAMES) * len(names)
        if not are_leftovers or np.sum([shares[name] for name in held], 0)[is_common].all():
            break
    else:
        singles = [[name] for name in names if name not in kept and name not in barred]
        held = _extended(kept, singles, shares, count, np.inf, np.inf)
    return [name for name in names if name in held]


def _with_classes(
    wanted: np.ndarray,
    held: set[str],
    groups: Sequence[list[str]],
    shares: Mapping[str, np.ndarray],
    most_frames: float,
) -> set[str]:
    """`held`, with small groups that bring the `wanted` classes. One clip often shows one thing only."""
    gone = np.sum([shares[name] for name in held], 0)
    for group in sorted(groups, key=len):
        if not (missing := wanted & (gone == 0)).any() or len(held) + len(group) > most_frames:
            break
        taken = np.sum([shares[name] for name in group], 0)
        if taken[missing].any() and (gone + taken)[taken > 0].max() <= MOST_OF_A_CLASS:
            held, gone = held.union(group), gone + taken
    return held


def _extended(
    held: set[str],
    groups: Sequence[list[str]],
    shares: Mapping[str, np.ndarray],
    count: int,
    most_frames: float,
    most_of_a_class: float,
) -> set[str]:
    """`held`, with evenly spaced runs of `groups` up to `count` frames: neighbours often show the same scene.

    A run that would take most of some class away from training moves, within its stretch, to where it takes least.
    """
    held, first = set(held), len(held)
    if not groups or first >= count:
        return held
    frames_before = np.cumsum([0, *map(len, groups)])
    nothing = np.zeros_like(shares[groups[0][0]])
    shares_before = np.cumsum([nothing, *(sum(shares[name] for name in group) for group in groups)], 0)
    gone = sum((shares[name] for name in held), nothing)
    runs = min(max((count - first) // SHORTEST_RUN, 1), MOST_RUNS, len(groups))
    for run in range(runs):
        if (wanted := first + (run + 1) * (count - first) // runs - len(held)) <= 0:
            continue
        begin, end = run * len(groups) // runs, (run + 1) * len(groups) // runs
        starts = np.arange(begin, end)
        stops = np.searchsorted(frames_before, frames_before[starts] + wanted).clip(max=end)
        lengths, taken = frames_before[stops] - frames_before[starts], shares_before[stops] - shares_before[starts]
        allowed = (len(held) + lengths <= most_frames) & (((gone + taken) * (taken > 0)).max(1) <= most_of_a_class)
        if not allowed.any():
            continue
        misfit = np.where(allowed, np.abs(lengths - wanted), np.inf)
        fitting = np.flatnonzero(misfit == misfit.min())
        best = fitting[len(fitting) // 2]
        if taken[best].max() > MOST_OF_A_CLASS:
            long_enough = np.flatnonzero(allowed & (lengths >= min(wanted, lengths[best])))
            best = long_enough[np.square(taken[long_enough]).sum(1).argmin()]
        held.update(*groups[starts[best] : stops[best]])
        gone = gone + taken[best]
    return held
