"""Times the pretraining loader on one core beside timm's, and indexes a tree of ImageNet's size.

The photos are rendered at ImageNet's usual size, and the tree's files are links to a few of them.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import timm.data
import torch
from PIL import Image

from dformerpp.data.datasets.photos import PhotoFolders
from dformerpp.data.rendering.scenes import render_scene
from dformerpp.training.initial_weights import choose_model
from dformerpp.training.photo_samples import PhotoSamples
from dformerpp.training.planning import make_plan
from dformerpp.training.settings.request import Request
from dformerpp.training.tasks.classification import Classification

CLASSES, BATCH, DISTINCT = 1000, 32, 40


def write_tree(root: Path, count: int, size: tuple[int, int]) -> None:
    for number in range(DISTINCT):
        scene = render_scene(number, size)
        grain = np.random.default_rng(number).normal(0, 14, scene.rgb.shape)  # makes a file as large as ImageNet's
        Image.fromarray((scene.rgb + grain).clip(0, 255).astype(np.uint8)).save(root / f"{number}.JPEG", quality=94)
        Image.fromarray((scene.depth // 32).astype(np.uint8)).resize((384, 384)).save(root / f"{number}_depth.jpg")
    for top, ending in ("ImageNet", ".JPEG"), ("Depth_ImageNet", "_depth.jpg"):
        for name in (f"n{number:08d}" for number in range(CLASSES)):
            (folder := root / top / "train" / name).mkdir(parents=True)
            for number in range(count // CLASSES):
                os.link(f"{root}/{number % DISTINCT}{ending}", f"{folder}/{name}_{number}{ending}")


def private_megabytes() -> float:
    """What this process has written to. Linux only."""
    return int(re.findall(r"Private_Dirty:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]) / 1024


def throughput(samples: PhotoSamples, root: Path, batches: int) -> None:
    transform = timm.data.create_transform(
        224,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="random",
        re_prob=0.25,
        re_mode="pixel",
    )
    mixup = timm.data.Mixup(0.8, 1.0)

    def ours(batch: int) -> None:
        torch.utils.data.default_collate(samples.__getitems__(range(batch * BATCH, (batch + 1) * BATCH)))

    def timms(_: int) -> None:
        images = [transform(Image.open(root / f"{n % DISTINCT}.JPEG").convert("RGB")) for n in range(BATCH)]
        mixup(torch.stack(images), torch.zeros(BATCH, dtype=torch.long))

    seconds = {ours: 0.0, timms: 0.0}
    for batch in range(batches + 1):
        for load in seconds:
            started = time.perf_counter()
            load(batch)
            if batch:  # the first one warms up
                seconds[load] += time.perf_counter() - started
    print(*(f"{load.__name__}: {BATCH * batches / total:.0f} a second" for load, total in seconds.items()), sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=1_281_000)
    parser.add_argument("--batches", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_tree(root := Path(folder), options.photos, (375, 500))
        started, before = time.perf_counter(), private_megabytes()
        index = PhotoFolders(root / "ImageNet", root / "Depth_ImageNet", None, 0, with_depth=True)
        seconds, after = time.perf_counter() - started, private_megabytes()
        print(f"{len(index.train):,} photos indexed in {seconds:.1f} s, from {before:.0f} MB to {after:.0f} MB")
        task, request = Classification(root / "ImageNet"), Request.parse("classify", device="cpu")
        plan, _ = make_plan(task, request, *choose_model(request, task))
        samples = PhotoSamples(index.train, plan.config, plan.settings)
        throughput(samples, root, options.batches)


if __name__ == "__main__":
    main()
