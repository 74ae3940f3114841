"""The public, pretrained encoders that some models stand on."""

import hashlib
import os
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dformerpp.console import log
from dformerpp.errors import InputError, root_cause
from dformerpp.schema import Schema

FILE = "model.safetensors"
LOCAL_FOLDER = "DFORMERPP_ENCODERS"


class PretrainedEncoder(Schema):
    """A file on the Hugging Face hub. Weights that were trained on it name it, and do not hold a copy."""

    repository: str
    revision: str
    sha256: str

    def load(self) -> dict[str, Tensor]:
        path = self._find()
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise InputError(
                f"{path} is damaged, or is not revision {self.revision} of {self.repository}. "
                "Delete it and download it again."
            )
        return safetensors.torch.load(content)

    def _find(self) -> Path:
        local = Path(os.environ.get(LOCAL_FOLDER, "FOLDER"), self.repository.split("/")[-1], FILE)
        if LOCAL_FOLDER in os.environ and local.is_file():
            return local
        import huggingface_hub as hub

        if isinstance(cached := hub.try_to_load_from_cache(self.repository, FILE, revision=self.revision), str):
            return Path(cached)
        url = hub.hf_hub_url(self.repository, FILE, revision=self.revision)
        try:
            hub.get_hf_file_metadata(url, timeout=5)  # the download itself would retry for half a minute
            log.info(f"Downloading the encoder {self.repository}, once.")
            return Path(hub.hf_hub_download(self.repository, FILE, revision=self.revision))
        except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
            raise InputError(
                f"The encoder {self.repository} is not in the cache and could not be downloaded "
                f"({root_cause(error)}). Mend the connection, or fetch {url} elsewhere, save it as {local}, "
                f"and set {LOCAL_FOLDER}={local.parents[1]}."
            ) from error


ENCODERS = {
    "dformerpp-dino-small": PretrainedEncoder(
        repository="timm/vit_small_patch14_dinov2.lvd142m",
        revision="4610ca143709d58a633b6397a74412c2c3842454",
        sha256="04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
    "dformerpp-dino-base": PretrainedEncoder(
        repository="timm/vit_base_patch14_dinov2.lvd142m",
        revision="4685c99dabffe5affac90bd99dbffd25801ae58d",
        sha256="55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
    ),
}
