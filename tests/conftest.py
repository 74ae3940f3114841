import hashlib
import logging
import os
import shutil
import signal
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import settings
from PIL import Image

import dformerpp
from dformerpp.console import log
from dformerpp.data.rendering.scenes import render_dataset, render_scene
from dformerpp.descriptions.pretrained import PretrainedEncoder
from dformerpp.extras import NO_TELEMETRY
from dformerpp.models import registry
from estimators import save_estimator
from support import QUICK, SmallEncoder

os.environ.update(NO_TELEMETRY)  # tests import those libraries directly too
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DFORMERPP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A rendered dataset folder that tests must not change."""
    root = tmp_path_factory.mktemp("scenes")
    render_dataset(root, {"train": 24, "val": 3, "test": 5}, size=(48, 64))
    return root


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return Path(shutil.copytree(scenes, tmp_path / "scenes"))


@pytest.fixture(scope="session")
def run(scenes, tmp_path_factory):
    """A run that has trained long enough for its labels to depend on both colour and depth."""
    settings = QUICK | {"steps": 80, "batch_size": 8, "lr": 2e-3, "validations": 2}
    return dformerpp.train(scenes, tmp_path_factory.mktemp("run"), settings=settings, device="cpu").run


@pytest.fixture(scope="session")
def segmenter(run):
    return dformerpp.Segmenter(run, device="cpu")


@pytest.fixture
def scene():
    return render_scene(1234, (96, 128))


@pytest.fixture
def said(caplog):
    """What dformerpp has told the user so far."""
    with caplog.at_level(logging.INFO, log.name):
        yield lambda: caplog.text


@pytest.fixture(autouse=True)
def library_mode():
    """The command sets up its process for good, and some tests run it in this one."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def real_data():
    if "DFORMERPP_DATA" not in os.environ:
        pytest.skip("DFORMERPP_DATA is not set")
    return Path(os.environ["DFORMERPP_DATA"])


@pytest.fixture(scope="module")
def random_encoder(tmp_path_factory):
    torch.manual_seed(0)
    state = dformerpp.create_model("dformerpp-dino-small").encoder.state_dict()
    state = {
        key: torch.full_like(value, 0.2)
        if key.endswith("gamma")
        else value.normal_(std=0.02)
        if "_token" in key or "pos_" in key
        else value
        for key, value in state.items()
    }
    folder = tmp_path_factory.mktemp("encoders")
    (folder / "random").mkdir()
    safetensors.torch.save_file(state, folder / "random/model.safetensors")
    sha256 = hashlib.sha256((folder / "random/model.safetensors").read_bytes()).hexdigest()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DFORMERPP_ENCODERS", str(folder))
        source = PretrainedEncoder(repository="tests/random", revision="0", sha256=sha256)
        record = replace(registry.find_record("dformerpp-dino-small"), pretrained_encoder=source)
        patch.setitem(registry._records, record.name, record)
        yield state


@pytest.fixture(scope="session")
def estimators(tmp_path_factory):
    """`estimators(architecture)` is a folder with a small, random depth estimator."""
    root = tmp_path_factory.mktemp("estimators")
    return cache(lambda architecture: save_estimator(architecture, root / architecture))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Two classes in the authors' layout, with square depth. Only the direction of its slope tells them apart."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    slope = np.linspace(0, 255, 48, dtype=np.uint8)[:, None].repeat(48, 1)
    for split, count in ("train", 8), ("val", 3):
        for name, depth in ("n01", slope), ("n02", slope[::-1]):
            for top in "ImageNet", "Depth_ImageNet":
                (root / top / split / name).mkdir(parents=True)
            for number in range(count):
                rgb = render_scene(number, tuple(rng.integers(36, 70, 2))).rgb
                Image.fromarray(rgb).save(root / "ImageNet" / split / name / f"{number}.JPEG")
                Image.fromarray(depth).save(root / "Depth_ImageNet" / split / name / f"{number}_depth.jpg")
    return root / "ImageNet"


@pytest.fixture(scope="module")
def small_model():
    """The name of a registered model that is quicker than nano."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_records", dict(registry._records))
        dformerpp.register_encoder("small", SmallEncoder)
        yield "small"
