"""`prepare`: from another format to a dataset folder."""

from pathlib import Path

from dformerpp.data.depth import DepthUnit, parse_unit
from dformerpp.errors import InputError, unknown
from dformerpp.files import StrPath
from dformerpp.preparation.annotated import find_depth_folder, write_dataset
from dformerpp.preparation.coco import read_coco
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
) -> Path:
    """Converts annotations into a new dataset folder, and returns it. `source` is left as it is.

    Args:
        name: "labelme" or "coco".
        source: the folder with the annotation files and their images, or one such file.
        depth: the folder of depth images. By default the one called `depth`, in or beside `source`.
        depth_unit: goes into dataset.yaml.
        ignore_unlabelled: pixels that no region covers are ignored, and are not the class `background`.
    """
    if name not in TOOLS:
        raise InputError(unknown("format", name, TOOLS))
    if not (source := Path(source)).exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if depth_unit is not None:
        parse_unit(depth_unit)
    depth_folder = find_depth_folder(source, None if depth is None else Path(depth))
    if Path(out).resolve().is_relative_to(depth_folder.resolve()):
        raise InputError(
            f"{out} lies in the depth folder, where its files would be taken for depth. Use another --out."
        )
    writer = DatasetWriter(Path(out), f"{name} {source.resolve()}")
    writer.start_afresh()
    annotations = TOOLS[name](source, depth_folder)
    write_dataset(annotations, writer, depth_folder, depth_unit, ignore_unlabelled=ignore_unlabelled)
    return Path(out)
