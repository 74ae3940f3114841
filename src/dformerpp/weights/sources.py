"""Turning what a user gives as `weights` into loaded weights."""

import os
import re
from dataclasses import replace
from pathlib import Path

from dformerpp.errors import InputError, root_cause
from dformerpp.files import StrPath
from dformerpp.models import SegmentationModel
from dformerpp.weights.authors import read_checkpoint
from dformerpp.weights.exports import RUNNABLE, SUFFIXES, read_export
from dformerpp.weights.format import CONFIG, FRAMES, TENSORS, Weights, read_folder

BEST, LAST = "best", "last"
"""The weights folders of a run. The first that exists stands for the run."""
HUB_PREFIX = "hf:"
BUNDLED_FOLDER = Path(__file__).with_name("bundled")
BUNDLED = {"nyu-small": "dformerpp-dino-small", "nyu-base": "dformerpp-dino-base"}
"""The weights that come with the package, and the model of each."""
DEFAULT = "nyu-small"


def load_weights(source: StrPath | Weights | None) -> Weights:
    """Takes a bundled name, a run, a weights folder, an export, an authors' file or `hf:owner/repository`."""
    if isinstance(source, Weights):
        return source
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(
            f"The weights are a {type(source).__name__}. Pass the name, run or folder that they came from: a module "
            "knows neither its classes nor its preprocessing. For an encoder of your own, see `register_encoder`."
        )
    name = DEFAULT if source is None else os.fspath(source)
    if source is None or (name in BUNDLED and not Path(name).exists()):
        return load_bundled(name)
    path = _download(name) if name.startswith(HUB_PREFIX) else Path(name)
    if path.suffix in SUFFIXES.values() and (path.is_file() or (path / "Manifest.json").exists()):
        return read_export(path)
    if path.is_file():
        if path.name not in (CONFIG, TENSORS):
            return read_checkpoint(path)
        path = path.parent
    if not path.exists():
        hint = f"The bundled weights are {' and '.join(BUNDLED)}."
        if re.fullmatch(r"[\w-]+/[\w-]+", name):
            hint = f"For a Hugging Face repository, write {HUB_PREFIX}{name}."
        raise InputError(f"The weights {path} do not exist. Check the path. {hint}")
    for folder in path, path / BEST, path / LAST:
        if (folder / CONFIG).is_file():
            return read_folder(folder)
    if exports := [file for suffix in RUNNABLE if (file := path / f"model{suffix}").is_file()]:
        return read_export(exports[0])
    raise InputError(f"{name} holds no {CONFIG}, nor do {BEST}/ and {LAST}/ in it. Name a run or a weights folder.")


def load_bundled(name: str) -> Weights:
    return replace(read_folder(BUNDLED_FOLDER / name), source=name)


def load_model(weights: StrPath | None = None) -> SegmentationModel:
    """Trained weights as a plain `nn.Module` in evaluation mode. It takes input that is already encoded."""
    loaded = load_weights(weights)
    loaded.require_classes()
    return loaded.create_model().eval()


def _download(name: str) -> Path:
    # A prefix, so that a mistyped local path is never sent to a server.
    import huggingface_hub

    repository, _, revision = name.removeprefix(HUB_PREFIX).lstrip("/").partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=[CONFIG, TENSORS, FRAMES], etag_timeout=5
        )
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise InputError(
            f"{name} could not be downloaded and is not in the cache ({root_cause(error)}). "
            "Check its name and the network, or download it elsewhere and give its folder."
        ) from error
    return Path(folder)
