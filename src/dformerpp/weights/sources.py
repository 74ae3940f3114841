"""Turning what a user gives as `weights` into loaded weights."""

import os
import re
from pathlib import Path

from dformerpp.errors import InputError
from dformerpp.files import StrPath
from dformerpp.weights.authors import read_checkpoint
from dformerpp.weights.format import CONFIG, FRAMES, TENSORS, Weights, read_folder

BEST, LAST = "best", "last"
"""The weights folders of a run. The first that exists stands for the run."""
HUB_PREFIX = "hf:"


def load_weights(source: StrPath | Weights | None) -> Weights:
    """Takes a run, a weights folder, one of the authors' checkpoint files or `hf:owner/repository`."""
    if isinstance(source, Weights):
        return source
    if source is None:
        raise InputError(
            "No weights were given. Name a run folder, a weights folder or one of the authors' checkpoint files. "
            "`dformerpp demo` trains a small model to try."
        )
    name = os.fspath(source)
    path = _download(name) if name.startswith(HUB_PREFIX) else Path(name)
    if path.is_file():
        if path.name not in (CONFIG, TENSORS):
            return read_checkpoint(path)
        path = path.parent
    if not path.exists():
        hint = f" For a Hugging Face repository, write {HUB_PREFIX}{name}." * bool(re.fullmatch(r"[\w-]+/[\w-]+", name))
        raise InputError(f"The weights {path} do not exist. Check the path.{hint}")
    for folder in path, path / BEST, path / LAST:
        if (folder / CONFIG).is_file():
            return read_folder(folder)
    raise InputError(f"{name} holds no {CONFIG}, nor do {BEST}/ and {LAST}/ in it. Name a run or a weights folder.")


def _download(name: str) -> Path:
    # A prefix, so that a mistyped local path is never sent to a server.
    import huggingface_hub

    repository, _, revision = name.removeprefix(HUB_PREFIX).lstrip("/").partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=[CONFIG, TENSORS, FRAMES], etag_timeout=5
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name} could not be downloaded and is not in the cache. "
            "Check its name and the network, or download it elsewhere and give its folder."
        ) from error
    return Path(folder)
