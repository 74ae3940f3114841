import os
import socket

import pytest

import dformerpp
from dformerpp import InputError
from dformerpp.models.registry import find_record
from dformerpp.weights import sources
from dformerpp.weights.encoders import load_encoder
from support import command


def test_the_bundled_weights_are_whole_small_and_pinned():
    folders = [sources.BUNDLED_FOLDER / name for name in sources.bundled_models()]
    assert sum(file.stat().st_size for folder in folders for file in folder.iterdir()) <= 25e6
    for name, model in sources.bundled_models().items():
        weights = sources.load_weights(name)
        assert (weights.config.model, len(weights.config.labels.names), len(weights.provenance.trained)) == (
            model,
            40,
            795,
        )
        assert weights.config.encoder.revision in (sources.BUNDLED_FOLDER / name / "README.md").read_text()
        weights.load_into(dformerpp.create_model(model))


def test_another_encoder_file_is_refused(random_encoder):
    other = find_record("dformerpp-dino-small").pretrained_encoder.model_copy(update={"sha256": "0"})
    with pytest.raises(InputError, match="is not revision"):
        load_encoder(other)


def test_without_a_network_the_message_says_how_to_supply_the_encoder(scenes, tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses at once
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "NO_PROXY": "*",
        }
        done = command("predict", scenes / "RGB", scenes / "Depth", "--out", tmp_path / "out", env=os.environ | hub)
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "DFORMERPP_ENCODERS=" in done.stderr
