"""The record that stands beside estimated depth maps."""

import json
from pathlib import Path

from dformerpp.errors import InputError
from dformerpp.files import replacing
from dformerpp.schema import read_json

RECORD = "estimated-depth.json"
UNIT = "relative"


def write_record(folder: Path, estimator: str) -> None:
    record = {"format_version": 1, "depth_unit": UNIT, "direction": "near is small", "estimator": estimator}
    with replacing(folder / RECORD, shared=True) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def estimator_of(folder: Path) -> str | None:
    """What estimated the maps in `folder`, if it has a record."""
    if not (folder / RECORD).is_file():
        return None
    try:
        return str(read_json(folder / RECORD)["estimator"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged. Copy it again.") from None
