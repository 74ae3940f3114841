"""`prepare`: from another format to a dataset folder."""

from pathlib import Path

from dformerpp.claims import claimed_empty
from dformerpp.data.readers.depth import DepthUnit, parse_unit
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.preparation.annotated import write_dataset
from dformerpp.preparation.benchmarks import BENCHMARKS
from dformerpp.preparation.coco import read_coco
from dformerpp.preparation.depth_tree import DepthTree
from dformerpp.preparation.downloads import write_benchmark
from dformerpp.preparation.labelme import read_labelme
from dformerpp.preparation.writer import DatasetWriter

TOOLS = {"labelme": read_labelme, "coco": read_coco}


def prepare(
    name: str,
    source: StrPath,
    out: StrPath,
    *,
    depth: StrPath | None = None,
    depth_unit: DepthUnit | None = None,
    ignore_unlabelled: bool = False,
    skip_missing: bool = False,
) -> Path:
    """Converts annotations or a benchmark into a new dataset folder, and returns it. `source` is left as it is.

    Args:
        name: "labelme", "coco", "nyu", "sunrgbd", "stanford", "cityscapes", "mfnet", "kitti360", "ade20k",
            "scenenet" or "scenenet-all".
        source: the folder with the unpacked download, or with the annotation files and their images.
        skip_missing: convert the part of a benchmark that has been downloaded. The other options are for annotations.
        depth: the folder of depth images. By default the one called `depth`, in or beside `source`.
        depth_unit: goes into dataset.yaml.
        ignore_unlabelled: pixels that no region covers are ignored, and are not the class `background`.
    """
    if name not in TOOLS | BENCHMARKS:
        raise InputError(unknown("format", name, TOOLS | BENCHMARKS))
    if not (source := Path(source)).exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if name in BENCHMARKS and (depth or depth_unit or ignore_unlabelled):
        raise InputError(f"{name} has its own depth and classes. Leave out the options that are for annotations.")
    if depth_unit is not None:
        parse_unit(depth_unit)
    with claimed_empty(out := Path(out)):
        writer = DatasetWriter(out, f"{name} {source.resolve()}")
        if name in BENCHMARKS:
            benchmark = BENCHMARKS[name](source if source.is_dir() else source.parent)
            write_benchmark(benchmark, writer, skip_missing=skip_missing)
            return out
        tree = DepthTree.find(source, None if depth is None else Path(depth))
        if any(out.resolve().is_relative_to(folder.resolve()) for folder in tree.folders):
            raise InputError(
                f"{out} lies in the depth folder, where its files would be taken for depth. Use another --out."
            )
        write_dataset(TOOLS[name](source, tree), writer, tree, depth_unit, ignore_unlabelled=ignore_unlabelled)
    return out
