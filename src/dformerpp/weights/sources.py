"""Turning what a user gives as `weights` into loaded weights."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dformerpp.errors import InputError, listing, root_cause
from dformerpp.extras import require_pytorch
from dformerpp.files import StrPath
from dformerpp.schema import read_json
from dformerpp.weights.config import CONFIG, FRAMES, TENSORS, WeightsInfo
from dformerpp.weights.exports import RUNNABLE, SUFFIXES, ExportedWeights, read_export

if TYPE_CHECKING:
    from torch import nn

    from dformerpp.weights.format import Weights

BEST, LAST = "best", "last"
"""The weights folders of a run. The first that exists stands for the run."""
HUB_PREFIX = "hf:"  # needed, so that a mistyped local path is never sent to a server
BUNDLED_FOLDER = Path(__file__).with_name("bundled")
DEFAULT = "nyu-small"


def bundled_models() -> dict[str, str]:
    """The weights that come with the package, and the model of each."""
    return {config.parent.name: read_json(config)["model"] for config in sorted(BUNDLED_FOLDER.glob(f"*/{CONFIG}"))}


def load_weights(source: StrPath | WeightsInfo | None) -> "Weights":
    """As `open_weights`, for the jobs that need tensors."""
    opened = open_weights(source)
    if isinstance(opened, ExportedWeights):
        raise InputError(f"{opened.source} is an export, which only predicts. Use the weights that it was made from.")
    return cast("Weights", opened)


def open_weights(source: StrPath | WeightsInfo | None) -> WeightsInfo:
    """Takes a bundled name, a run, a weights folder, an export, an authors' file or `hf:owner/repository`."""
    if isinstance(source, WeightsInfo):
        return source
    if not isinstance(source, str | os.PathLike | None):
        raise InputError(
            f"The weights are a {type(source).__name__}. Pass the name, run or folder that they came from: a module "
            "knows neither its classes nor its preprocessing. For an encoder of your own, see `register_encoder`."
        )
    name = DEFAULT if source is None else os.fspath(source)
    if source is None or (name in bundled_models() and not Path(name).exists()):
        return load_bundled(name)
    path = _download(name) if name.startswith(HUB_PREFIX) else Path(name)
    if path.suffix in SUFFIXES.values() and (path.is_file() or (path / "Manifest.json").exists()):
        return read_export(path)
    if path.is_file():
        if path.name not in (CONFIG, TENSORS):
            return _read_tensors(path, name)
        path = path.parent
    if not path.exists():
        hint = f"The bundled weights are {listing(bundled_models())}."
        if re.fullmatch(r"[\w-]+/[\w-]+", name):
            hint = f"For a Hugging Face repository, write {HUB_PREFIX}{name}."
        raise InputError(f"The weights {path} do not exist. Check the path. {hint}")
    for folder in path, path / BEST, path / LAST:
        if (folder / CONFIG).is_file():
            return _read_tensors(folder, name)
    if exports := [file for suffix in RUNNABLE if (file := path / f"model{suffix}").is_file()]:
        return read_export(exports[0])
    raise InputError(f"{name} holds no {CONFIG}, nor do {BEST}/ and {LAST}/ in it. Name a run or a weights folder.")


def load_bundled(name: str) -> "Weights":
    return replace(_read_tensors(BUNDLED_FOLDER / name, name), source=name)


def _read_tensors(path: Path, name: str) -> "Weights":
    """A weights folder, or one of the authors' files. PyTorch is imported only now, so an export opens without it."""
    require_pytorch(name)
    from dformerpp.weights.authors import read_checkpoint
    from dformerpp.weights.format import read_folder

    return read_folder(path) if path.is_dir() else read_checkpoint(path)


def load_model(weights: StrPath | None = None) -> "nn.Module":
    """Trained weights as a plain `nn.Module` in evaluation mode. It takes input that is already encoded."""
    loaded = load_weights(weights)
    loaded.require_classes()
    return loaded.create_model().eval()


def _download(name: str) -> Path:
    require_pytorch(name)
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
