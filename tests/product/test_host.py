"""The library leaves the program around it as it found it."""

import json
import os
import platform

import pytest

from support import QUICK, python

APPLICATION = """
import ctypes, json, logging, random, signal, sys
import numba, numpy as np, torch

heard, mallopt_calls = [], []
sys.addaudithook(lambda event, given: event == "ctypes.dlsym" and given[1] == "mallopt" and mallopt_calls.append(1))
handler = logging.Handler()
handler.emit = lambda record: heard.append(record.getMessage())
logging.root.addHandler(handler)
numba.set_num_threads(1)
torch.set_num_threads(3)

def state():
    ours = logging.getLogger("dformerpp")
    return {
        "generators": [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2],
                       torch.get_rng_state().tolist()],
        "threads": [torch.get_num_threads(), numba.get_num_threads()],
        "logging": [len(logging.root.handlers), logging.root.level, logging.root.manager.disable,
                    len(ours.handlers), ours.level, ours.propagate],
        "signals": [str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "allocator": len(mallopt_calls),
    }

states = {"before": state()}
import dformerpp
scenes, out, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
run = dformerpp.train(scenes, out, settings=settings, device="cpu")
states["train"] = state()
dformerpp.Segmenter(run, "cpu").predict(np.zeros((48, 64, 3), np.uint8), np.zeros((48, 64), np.uint16))
states["Segmenter"] = state()
dformerpp.keep_freed_memory()
print(json.dumps({"states": states, "heard": heard, "tuned": len(mallopt_calls)}))
"""


@pytest.fixture(scope="module")
def application(scenes, tmp_path_factory):
    settings = json.dumps(QUICK | {"steps": 1, "workers": 2})
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    done = python(APPLICATION, scenes, tmp_path_factory.mktemp("run"), settings, env=environment)
    return json.loads(done.stdout) | {"stderr": done.stderr}


@pytest.mark.parametrize("call", ["train", "Segmenter"])
@pytest.mark.parametrize("part", ["generators", "threads", "logging", "signals", "allocator"])
def test_the_applications_state_survives(application, call, part):
    assert application["states"][call][part] == application["states"]["before"][part]


def test_its_handlers_hear_our_warnings_and_we_print_nothing_ourselves(application):
    assert [message for message in application["heard"] if "all holes" in message]
    assert application["stderr"] == ""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_the_allocator_is_tuned_on_request(application):
    assert application["tuned"]
