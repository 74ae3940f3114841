"""`estimate_depth`: a tree of photos into the same tree of depth maps."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import torch

from dformerpp.claims import claimed, is_vacant
from dformerpp.console import log, progress
from dformerpp.data.datasets import estimated
from dformerpp.data.datasets.pairing import walk
from dformerpp.data.readers.images import IMAGE_SUFFIXES
from dformerpp.devices import pick_device
from dformerpp.errors import InputError, listing
from dformerpp.estimation.estimator import DEFAULT_ESTIMATOR, DepthEstimator, Photo
from dformerpp.files import StrPath, replacing, write_text
from dformerpp.launchers import launched_place
from dformerpp.processes import launch, only_main_process_logs, process_count
from dformerpp.threads import READING_THREADS, read_ahead, writing_behind

if TYPE_CHECKING:
    from lightning_fabric import Fabric

BATCHES_TO_SORT = 8
GPU_BATCH = 16


@only_main_process_logs()
def estimate_depth(
    images: StrPath,
    out: StrPath,
    *,
    estimator: StrPath | None = None,
    estimator_output: str | None = None,
    batch_size: int | None = None,
    shard: str = "1/1",
    device: str = "auto",
    devices: int = 1,
) -> Path:
    """Writes a 16-bit PNG of `relative` depth for each photo, under the photo's path, and returns `out`.

    Maps that are there already stay, so the same call resumes. Photos that cannot be read do not stop the others:
    they are listed in `unreadable*.txt`, and by one `InputError` at the end.

    Args:
        images: a photo, or a folder of them at any depth.
        estimator, estimator_output: as in `DepthEstimator`.
        batch_size: by default 16 on a GPU, and 1 on a CPU.
        shard: "2/8" does the second of eight parts, for jobs that run apart. torchrun and srun split it further.
    """
    images, out, chosen_device = Path(images), Path(out), pick_device(device)
    processes = process_count(devices, chosen_device)
    if not (numbers := re.fullmatch(r"(\d+)/(\d+)", shard.strip())) or not 1 <= int(numbers[1]) <= int(numbers[2]):
        raise InputError(f"The shard {shard!r} is no part of a whole. Write 2/8 for the second of eight.")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Use 1 or more.")
    name = str(estimator or DEFAULT_ESTIMATOR)
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    label = f"{name} ({estimator_output})" if estimator_output else name
    part, parts = map(int, numbers.groups())
    place = launched_place()
    with claimed(out, f"{part}/{parts} {place and place.rank}" if place or parts > 1 else None):
        if not is_vacant(out) and (earlier := estimated.estimator_of(out)) != label:
            content = f"the maps of {earlier}" if earlier else "files that were not estimated here"
            raise InputError(f"{out} holds {content}. Choose another --out.")
        root, photos = _list_photos(images, out)
        batch_size = batch_size or (GPU_BATCH if chosen_device.type == "cuda" else 1)
        mine = photos[part - 1 :: parts]
        job = _Estimation(root, mine, out, name, estimator_output, label, batch_size, (part, parts))
        if place:  # the processes need not meet, and one that failed would have the others killed
            job.run(place.device(chosen_device), place.rank, processes)
            return out
        if processes > 1:
            launch(job.run_with, chosen_device, devices, "fp32")
        else:
            job.run(chosen_device, 0, 1)
    lists = [file for rank in range(processes) if (file := job.list_file(rank, processes)).exists()]
    if faults := [line for file in lists for line in file.read_text("utf-8").splitlines()]:
        summary = f"{len(faults)} of {len(job.photos)} photos failed, as {listing(lists)} lists. The others are done:"
        raise InputError(f"{summary}\n  " + listing(faults, 20, "\n  "))
    return out


def _list_photos(images: Path, out: Path) -> tuple[Path, list[str]]:
    if images.is_file():
        return images.parent, [images.name]
    if not images.is_dir():
        raise InputError(f"{images} does not exist. Check the path.")
    photos = list(walk(images, IMAGE_SUFFIXES))
    if out.resolve().is_relative_to(images.resolve()):  # the maps are no photos
        maps = out.resolve().relative_to(images.resolve()).as_posix()
        photos = [path for path in photos if not path.startswith(f"{maps}/")]
    if not photos or out.resolve() == images.resolve():
        raise InputError(f"{images} holds no photos, or is the folder to write to. Check the paths.")
    if twins := [stem for stem, count in Counter(path.rpartition(".")[0] for path in photos).items() if count > 1]:
        raise InputError(f"In {images}, several photos are called {listing(twins)}. Give each a name of its own.")
    return images, photos


@dataclass(frozen=True)
class _Estimation:
    root: Path
    photos: list[str]
    out: Path
    estimator: str
    estimator_output: str | None
    label: str
    batch_size: int
    shard: tuple[int, int]

    def list_file(self, rank: int, processes: int) -> Path:
        part, parts = self.shard[0] + rank * self.shard[1], self.shard[1] * processes
        return self.out / ("unreadable.txt" if parts == 1 else f"unreadable-{part}-of-{parts}.txt")

    def run_with(self, fabric: "Fabric") -> None:
        self.run(fabric.device, fabric.global_rank, fabric.world_size)

    def run(self, device: torch.device, rank: int, processes: int) -> None:
        todo = [photo for photo in self.photos[rank::processes] if not self._is_done(photo)]
        faults: list[str] = []
        if todo:
            estimator = DepthEstimator(self.estimator, device, self.estimator_output)
            estimated.write_record(self.out, self.label)
            maps = zip(todo, self._maps(estimator, todo), strict=True)
            with progress("Estimating depth", len(todo)) as advance, writing_behind(self._write, maps, 2) as writings:
                for writing in writings:
                    faults += filter(None, [writing.result()])
                    advance()
        self.list_file(rank, processes).unlink(missing_ok=True)
        if faults:
            write_text(self.list_file(rank, processes), "".join(f"{fault}\n" for fault in faults))
            if launched_place():
                log.error(f"{len(faults)} photos failed: see {self.list_file(rank, processes)}.")

    def _map_file(self, photo: str) -> Path:
        return self.out / f"{photo.rpartition('.')[0]}.png"

    def _is_done(self, photo: str) -> bool:
        try:
            return self._map_file(photo).stat().st_mtime >= (self.root / photo).stat().st_mtime
        except OSError:
            return False

    def _maps(self, estimator: DepthEstimator, photos: list[str]) -> Iterator[np.ndarray | InputError]:
        def prepare(photo: str) -> Photo | InputError:
            try:
                return estimator.prepare(self.root / photo)
            except InputError as fault:
                return fault

        readings = (reading.result() for reading in read_ahead(prepare, photos, READING_THREADS))
        window = self.batch_size * BATCHES_TO_SORT if self.batch_size > 1 else 1
        while some := list(islice(readings, window)):
            maps = iter(estimator.estimate_batch([each for each in some if isinstance(each, Photo)], self.batch_size))
            yield from (next(maps) if isinstance(each, Photo) else each for each in some)

    def _write(self, outcome: tuple[str, np.ndarray | InputError]) -> str | None:
        """Returns why the photo has no map, if it has none."""
        photo, depth = outcome
        if isinstance(depth, InputError):
            return str(depth)
        with replacing(self._map_file(photo), shared=True) as file:
            file.write(cv2.imencode(".png", depth)[1].data)
        return None
