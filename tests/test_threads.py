import os
import threading
import time

from dformerpp import threads
from dformerpp.threads import read_ahead, writing_behind


def test_reading_ahead_keeps_the_order_and_ends_without_waiting():
    assert [reading.result() for reading in read_ahead(str, range(9), 2)] == list("012345678")
    release, finished = threading.Event(), []
    readings = read_ahead(lambda item: finished.append(release.wait(5) and item), range(9))
    next(readings)
    readings.close()
    assert not finished
    release.set()


def test_no_write_outlives_its_block():
    started, ended = [], []
    with writing_behind(
        lambda item: (started.append(item), time.sleep(0.02), ended.append(item)), range(99)
    ) as writings:
        next(writings)
    assert started == ended == [0, 1, 2]


def test_only_the_allotted_cores_count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(threads, "CPU_QUOTA", tmp_path / "cpu.max")
    for quota, cores in ("max 100000", 12), ("250000 100000", 3):
        (tmp_path / "cpu.max").write_text(quota)
        assert threads.usable_cores() == cores
