import threading

from dformerpp.files import read_ahead


def test_reading_ahead_keeps_the_order_and_ends_without_waiting():
    assert [reading.result() for reading in read_ahead(str, range(9), 2)] == list("012345678")
    release, finished = threading.Event(), []
    readings = read_ahead(lambda item: finished.append(release.wait(5) and item), range(9))
    next(readings)
    readings.close()
    assert not finished
    release.set()
