"""`evaluate`: from a dataset folder and weights to scores and a report."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from dformerpp.data.datasets.dataset import Dataset
from dformerpp.data.datasets.splits import SPLITS
from dformerpp.data.frames import check_modality
from dformerpp.devices import pick_device
from dformerpp.errors import InputError, unknown
from dformerpp.evaluation.metrics import Scores
from dformerpp.evaluation.protocols import PROTOCOLS
from dformerpp.evaluation.report import REPORT, report_page
from dformerpp.evaluation.scoring import score
from dformerpp.files import StrPath, encoded, write_text
from dformerpp.inference.segmenter import Segmenter
from dformerpp.models.registry import find_record
from dformerpp.processes import claimed_by_main_process, is_main_process, launch, only_main_process_logs, process_count
from dformerpp.schema import read_json
from dformerpp.signatures import checksum_of
from dformerpp.weights.config import WeightsInfo
from dformerpp.weights.exports import ExportedWeights
from dformerpp.weights.sources import open_weights

if TYPE_CHECKING:
    from lightning_fabric import Fabric

SCORES, CLASSES = "scores.json", "class-scores.csv"
FEWEST_SHARED_CLASSES = 2


@only_main_process_logs()
def evaluate(
    dataset: StrPath,
    weights: StrPath | WeightsInfo | None = None,
    *,
    split: str | None = None,
    protocol: str = "single",
    limit: int | None = None,
    out: StrPath | None = None,
    device: str = "auto",
    devices: int = 1,
    precision: str = "auto",
) -> Scores:
    """Scores weights on a dataset folder.

    Args:
        split: "train", "val", "test" or "all". By default `test` if it is listed, else `val`, else `all`.
            Without val.txt, `val` is the frames that the weights' run held out.
        protocol: "single", "multiscale", "sliding", "tiled", "paper" or "paper-sliding".
        limit: score only the first so many frames.
        out: a folder for report.html, scores.json and class-scores.csv.
        devices: the number of processes that share the frames.
    """
    if protocol not in PROTOCOLS:
        raise InputError(unknown("protocol", protocol, PROTOCOLS))
    folder = None if out is None else Path(out)
    with claimed_by_main_process(folder):
        if folder and is_main_process():
            _protect(folder)
        chosen_device = pick_device(device)
        loaded = open_weights(weights)
        data, split, names = frames_to_score(dataset, loaded, split, limit)
        is_export = isinstance(loaded, ExportedWeights)
        if precision == "auto" and PROTOCOLS[protocol].exact and not is_export and _is_the_authors(loaded):
            precision = "fp32"
        job = _Evaluation(data, loaded, names, split, protocol, precision, folder)
        if process_count(devices, chosen_device) == 1:
            return job.run(device if is_export else chosen_device)
        return launch(job.run_with, chosen_device, devices, "fp32")


def _is_the_authors(weights: WeightsInfo) -> bool:
    return find_record(weights.config.model).authors_sizes is not None


def _protect(folder: Path) -> None:
    """scores.json holds the checksums of the other two files, which have no place for a signature of their own."""
    recorded = {}
    if (folder / SCORES).is_file() and (content := (folder / SCORES).read_bytes()).startswith(b'{"miou"'):
        if (recorded := read_json(folder / SCORES).get("checksums")) is None:
            return  # an evaluation from before 0.4.0
        recorded[SCORES] = checksum_of(content)
    for path in (folder / name for name in (REPORT, SCORES, CLASSES)):
        if path.exists() and recorded.get(path.name) != checksum_of(path.read_bytes()):
            raise InputError(f"{path} is not from an earlier evaluation, or has been edited. Write to another folder.")


def frames_to_score(
    dataset: StrPath, weights: WeightsInfo, split: str | None, limit: int | None
) -> tuple[Dataset, str, list[str]]:
    """Opens a dataset that must suit the weights, and gives the split's name and frames."""
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Use 1 or more frames.")
    data = Dataset(dataset, needs_depth=weights.config.variant.uses_depth, trained_on=weights.config.usual_depth)
    if data.depth_unit is not None:
        check_modality(data.depth_unit == "raw", weights.config.preprocessing.raw, data.root)
    classes = weights.require_classes()
    if difference := classes.difference(data.classes):
        if len(set(data.classes.matches(classes).values())) < FEWEST_SHARED_CLASSES:
            raise InputError(
                f"The classes of the weights {weights.source} and of {data.root} differ: {difference}. "
                "Give the weights that were trained on this dataset, or correct the names in dataset.yaml."
            )
        data = data.numbered_by(classes)
    split, names = _frames(data, weights, split)
    data.require_files(names[:limit])
    return data, split, names[:limit]


def _frames(dataset: Dataset, weights: WeightsInfo, split: str | None) -> tuple[str, list[str]]:
    if split not in (None, "all", *SPLITS):
        raise InputError(unknown("split", str(split), [*SPLITS, "all"]))
    splits = {**dataset.splits, "all": list(dataset.colour_files)}
    split = split or ("test" if "test" in splits else None)
    if split in (None, "val", "train") and not dataset.listed_for_validation():
        candidates = dataset.listed_for_training()
        held_out = set(dataset.frames_matching(candidates, weights.provenance.any_validated))
        splits["val"] = [name for name in candidates if name in held_out] or splits.get("val", [])
        splits["train"] = [name for name in candidates if name not in held_out]
    split = split or ("val" if splits["val"] else "all")
    names = splits.get(split)
    if not names and split == "train":
        names = dataset.listed_for_training()
    if not names:
        raise InputError(f"{dataset.root} has no {split} frames. List them in {split}.txt, or score the split `all`.")
    return split, names


@dataclass(frozen=True)
class _Evaluation:
    dataset: Dataset
    weights: WeightsInfo
    names: list[str]
    split: str
    protocol: str
    precision: str
    out: Path | None

    def run_with(self, fabric: "Fabric") -> Scores:
        return self.run(fabric.device, fabric.global_rank, fabric.world_size)

    def run(self, device: torch.device | str, rank: int = 0, processes: int = 1) -> Scores:
        segmenter = Segmenter(self.weights, device, self.precision)
        scores = score(segmenter, self.dataset, self.names, self.split, self.protocol, rank=rank, processes=processes)
        if self.out and rank == 0:
            _write(
                self.out,
                scores,
                report_page(segmenter.config.model, self.dataset.root, (segmenter, self.dataset, scores)),
            )
        return scores


def _write(folder: Path, scores: Scores, report: str) -> None:
    texts = {REPORT: report, CLASSES: "\ufeff" + scores.as_csv()}  # without the mark, Excel misreads accents
    checksums = {name: checksum_of(encoded(text)) for name, text in texts.items()}
    for name in texts:  # first, so that an interruption leaves no file whose checksum is not the recorded one
        (folder / name).unlink(missing_ok=True)
    whole = scores.as_dict() | {"confusion": scores.confusion.tolist(), "checksums": checksums}
    for name, text in {SCORES: json.dumps(whole) + "\n", **texts}.items():
        write_text(folder / name, text)
