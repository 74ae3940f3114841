"""One converter for each of the paper's benchmarks: from its official download to a list of frames."""

from collections.abc import Callable
from pathlib import Path

from dformerpp.preparation.benchmarks import ade20k, cityscapes, kitti360, mfnet, nyu, scenenet, stanford, sunrgbd
from dformerpp.preparation.downloads import Benchmark

BENCHMARKS: dict[str, Callable[[Path], Benchmark]] = {
    "nyu": nyu.read,
    "sunrgbd": sunrgbd.read,
    "stanford": stanford.read,
    "cityscapes": cityscapes.read,
    "mfnet": mfnet.read,
    "kitti360": kitti360.read,
    "ade20k": ade20k.read,
    "scenenet": scenenet.read,
    "scenenet-all": lambda source: scenenet.read(source, every_view=True),
}
