import logging
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import dformerpp
from dformerpp.console import log
from dformerpp.data.scenes import render_dataset, render_scene
from support import QUICK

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
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield lambda: caplog.text
    log.removeHandler(caplog.handler)


@pytest.fixture
def real_data():
    if "DFORMERPP_DATA" not in os.environ:
        pytest.skip("DFORMERPP_DATA is not set")
    return Path(os.environ["DFORMERPP_DATA"])
