"""Which frames a run trains on, and which it validates on, so that no score is of what it has learnt by heart."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dformerpp.console import log
from dformerpp.data.checks.survey import Survey, verify
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.holdout import hold_out
from dformerpp.data.datasets.likeness import Grouping, Groups, sharing_a_group, with_a_twin
from dformerpp.errors import InputError, listing
from dformerpp.threads import READING_THREADS, read_ahead
from dformerpp.weights.config import Provenance
from dformerpp.weights.format import Weights


@dataclass(frozen=True)
class FrameChoice:
    train: tuple[str, ...]
    val: tuple[str, ...]
    survey: Survey
    provenance: Provenance


def choose_frames(dataset: Dataset, holdout: float, ancestors: Sequence[Weights | None] = ()) -> FrameChoice:
    """Checks them too. `ancestors` are the weights that the run starts from or is taught by."""
    if not (names := dataset.listed_for_training()):
        raise InputError(f"{dataset.root} has no frames to train on. List some in train.txt and in no other list.")
    if leaked := [name for (first, _), shared in dataset.overlaps().items() if first == "train" for name in shared]:
        log.warning(f"Not training on {listing(leaked)}: val.txt or test.txt names them, as train.txt does.")
    listed = dataset.listed_for_validation()
    survey = verify(dataset, [*names, *listed])
    test = _readable(dataset, dataset.splits.get("test", []))
    used = {*names, *listed, *test}
    groups = Groups.of({name: dataset.likeness(name) for name in dataset.colour_files if name in used})

    copies = _copies(dataset, listed, test, groups.twins)
    listed = [name for name in listed if name not in copies]
    if len(listed) < len(dataset.splits.get("val", [])):
        log.warning("Not validating on the frames that are test frames too: they must not pick the weights.")
    names = _without_copies(dataset, names, [*listed, *test], groups.twins)
    inherited = [weights.provenance for weights in ancestors if weights]
    val = listed or _held_out(dataset, names, holdout, survey, groups, inherited)
    held = set(val)
    train = _without_copies(dataset, [name for name in names if name not in held], val, groups.twins)

    # A user who lists validation frames may mean to take neighbours of training frames, so only twins count then.
    look_alikes = _twins(dataset, val, train, groups) if listed else sharing_a_group(val, train, groups.clips)
    if look_alikes:
        log.warning(
            f"Validation scores will be too high: {len(look_alikes)} of those {len(val)} frames look like training "
            "frames, as those of one clip do. Add other scenes, or list some in val.txt."
        )
    look_alikes += _twins(dataset, test, train, groups)
    return FrameChoice(tuple(train), tuple(val), survey, _provenance(dataset, train, val, look_alikes, inherited))


def _readable(dataset: Dataset, names: Sequence[str]) -> list[str]:
    """A test frame's faults are for `check` and `evaluate` to name, and do not stop training."""
    readings = read_ahead(dataset.likeness, names, READING_THREADS)
    return [name for name, reading in zip(names, readings, strict=True) if not reading.exception()]


def _held_out(
    dataset: Dataset, names: list[str], share: float, survey: Survey, groups: Groups, inherited: Sequence[Provenance]
) -> list[str]:
    """What earlier runs held out stays held out, and what they trained on cannot be."""
    trained = set(dataset.frames_matching(names, (each for earlier in inherited for each in earlier.any_trained)))
    validated = dataset.frames_matching(names, (each for earlier in inherited for each in earlier.any_validated))
    kept = [name for name in validated if name not in trained]
    return hold_out(
        {name: survey.class_pixels.get(name, np.ones(1)) for name in names},
        share,
        (groups.named, groups.clips, groups.takes, groups.twins),
        kept=kept if 2 * len(kept) <= len(names) else (),
        barred=trained,
    )


def _twins(dataset: Dataset, names: Sequence[str], others: Sequence[str], groups: Groups) -> list[str]:
    suspects = {name: dataset.likeness(name) for name in sharing_a_group(names, others, groups.twins)}
    return with_a_twin(suspects, [dataset.likeness(name) for name in sharing_a_group(others, suspects, groups.twins)])


def _without_copies(dataset: Dataset, names: list[str], scored: Collection[str], twins: Grouping) -> list[str]:
    copies = _copies(dataset, names, scored, twins)
    if not 0 < len(copies) < len(names):  # where all are copies, someone means to score the training frames
        return names
    log.warning(f"Not training on {listing(sorted(copies))}: each is a copy of a validation or test frame.")
    return [name for name in names if name not in copies]


def _copies(dataset: Dataset, names: Sequence[str], others: Collection[str], twins: Grouping) -> set[str]:
    """Those of `names` that are copies of one of the `others`.

    A copy has the same pixels or, as after saving a JPEG again, looks alike and has the same depth and labels.
    """
    names, others = sharing_a_group(names, others, twins), sharing_a_group(others, names, twins)

    def marks(name: str) -> set[object]:
        found: set[object] = {dataset.likeness(name).digest}
        with suppress(InputError):
            frame = dataset.read(name)
            if not frame.depth.is_blank():
                labels = None if frame.labels is None else frame.labels.tobytes()
                found.add((twins[name], hash((frame.depth.values.tobytes(), labels))))
        return found

    taken = set().union(*(reading.result() for reading in read_ahead(marks, others, READING_THREADS)))
    readings = read_ahead(marks, names, READING_THREADS)
    return {name for name, reading in zip(names, readings, strict=True) if reading.result() & taken}


def _provenance(
    dataset: Dataset,
    train: Sequence[str],
    val: Sequence[str],
    look_alikes: Sequence[str],
    inherited: Sequence[Provenance],
) -> Provenance:
    trained, validated = ([dataset.fingerprints(name) for name in names] for names in (train, val))
    files, pixels = {file for file, _ in trained}, {pixels for _, pixels in trained}
    alike = {dataset.likeness(name).digest for name in look_alikes}
    provenance = Provenance(
        trained=tuple(sorted(files.union(*(earlier.trained for earlier in inherited)))),
        trained_pixels=tuple(sorted(pixels.union(*(earlier.trained_pixels for earlier in inherited)))),
        validated=tuple(file for file, _ in validated),
        validated_pixels=tuple(pixels for _, pixels in validated),
        look_alikes=tuple(sorted(alike.union(*(earlier.look_alikes for earlier in inherited)))),
    )
    if seen := len(dataset.frames_matching(val, provenance.any_trained)):
        log.warning(
            f"Validation scores will be too high: this run, its --init or its teacher trains on {seen} of those frames."
        )
    return provenance
