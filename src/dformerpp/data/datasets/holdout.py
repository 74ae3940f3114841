"""Choosing validation frames where there is no list of them."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product

import numpy as np

from dformerpp.data.datasets.likeness import Grouping
from dformerpp.data.datasets.pairing import natural_order

# Frames are held out in evenly spaced runs of neighbours: up to so many runs, each of at least so many frames.
MOST_RUNS, SHORTEST_RUN = 8, 5
# The largest share of the frames that whole groups may take: one clip of three, but not one of two.
MOST_OF_THE_FRAMES = 0.35
# A class in at least this share of the frames should be among the held-out ones too.
COMMON_CLASS = 0.25
# Of one class's pixels, the hold-out avoids taking more than the first share, and in groups never takes the second.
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
    kept, barred = set(kept), set(barred)
    if barred.issuperset(names):
        barred = set()
    if barred:  # the new frames are there to be learnt, so they give no more than their share
        count = max(len(kept) + round(share * len(set(names) - barred - kept)), 1)
    pixels = np.array([class_pixels[name] for name in names], float)
    # Each frame's share of all the pixels of each class.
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
        held = _with_runs(held, free, shares, count, most, NEARLY_ALL_OF_A_CLASS)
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
        held = _with_runs(kept, singles, shares, count, np.inf, np.inf)
    return [name for name in names if name in held]


def _with_classes(
    wanted: np.ndarray,
    held: set[str],
    groups: Sequence[list[str]],
    shares: Mapping[str, np.ndarray],
    most_frames: float,
) -> set[str]:
    """`held`, with small groups that bring the `wanted` classes. One clip often shows one thing only."""
    held_shares = np.sum([shares[name] for name in held], 0)
    for group in sorted(groups, key=len):
        if not (missing := wanted & (held_shares == 0)).any() or len(held) + len(group) > most_frames:
            break
        run_shares = np.sum([shares[name] for name in group], 0)
        if run_shares[missing].any() and (held_shares + run_shares)[run_shares > 0].max() <= MOST_OF_A_CLASS:
            held, held_shares = held.union(group), held_shares + run_shares
    return held


def _with_runs(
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
    # Running sums, so that the frames and class shares of any run of groups are one subtraction.
    frames_before = np.cumsum([0, *map(len, groups)])
    nothing = np.zeros_like(shares[groups[0][0]])
    shares_before = np.cumsum([nothing, *(sum(shares[name] for name in group) for group in groups)], 0)
    held_shares = sum((shares[name] for name in held), nothing)
    runs = min(max((count - first) // SHORTEST_RUN, 1), MOST_RUNS, len(groups))
    for run in range(runs):
        if (wanted := first + (run + 1) * (count - first) // runs - len(held)) <= 0:
            continue
        begin, end = run * len(groups) // runs, (run + 1) * len(groups) // runs
        starts = np.arange(begin, end)
        stops = np.searchsorted(frames_before, frames_before[starts] + wanted).clip(max=end)
        lengths, run_shares = frames_before[stops] - frames_before[starts], shares_before[stops] - shares_before[starts]
        allowed = (len(held) + lengths <= most_frames) & (
            ((held_shares + run_shares) * (run_shares > 0)).max(1) <= most_of_a_class
        )
        if not allowed.any():
            continue
        misfit = np.where(allowed, np.abs(lengths - wanted), np.inf)
        fitting = np.flatnonzero(misfit == misfit.min())
        best = fitting[len(fitting) // 2]
        if run_shares[best].max() > MOST_OF_A_CLASS:
            long_enough = np.flatnonzero(allowed & (lengths >= min(wanted, lengths[best])))
            best = long_enough[np.square(run_shares[long_enough]).sum(1).argmin()]
        held.update(*groups[starts[best] : stops[best]])
        held_shares = held_shares + run_shares[best]
    return held
