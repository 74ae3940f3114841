"""Fetching and checking the public, pretrained encoders that some models stand on."""

import hashlib
import os
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dformerpp.console import log
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.errors import InputError, root_cause

FILE = "model.safetensors"
LOCAL_FOLDER = "DFORMERPP_ENCODERS"


def load_encoder(source: PretrainedEncoder) -> dict[str, Tensor]:
    path = _find(source)
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != source.sha256:
        raise InputError(
            f"{path} is damaged, or is not revision {source.revision} of {source.repository}. "
            "Delete it and download it again."
        )
    return safetensors.torch.load(content)


def _find(source: PretrainedEncoder) -> Path:
    repository, revision = source.repository, source.revision
    local = Path(os.environ.get(LOCAL_FOLDER, "FOLDER"), repository.split("/")[-1], FILE)
    if LOCAL_FOLDER in os.environ and local.is_file():
        return local
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, FILE, revision=revision), str):
        return Path(cached)
    url = hub.hf_hub_url(repository, FILE, revision=revision)
    try:
        hub.get_hf_file_metadata(url, timeout=5)  # the download itself would retry for half a minute
        log.info(f"Downloading the encoder {repository}, once.")
        return Path(hub.hf_hub_download(repository, FILE, revision=revision))
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        raise InputError(
            f"The encoder {repository} is not in the cache and could not be downloaded "
            f"({root_cause(error)}). Mend the connection, or fetch {url} elsewhere, save it as {local}, "
            f"and set {LOCAL_FOLDER}={local.parents[1]}."
        ) from error
