"""Times `predict` on a folder and `evaluate`, files included, against the model alone on the same frames."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import dformerpp
from dformerpp.data.datasets.dataset import Dataset
from dformerpp.inference.runtimes.pytorch.runtime import TorchRuntime
from dformerpp.training.loading import side_by_side
from dformerpp.weights.sources import load_weights


def seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="with a test split, and frames at the weights' working size")
    parser.add_argument("--weights")
    parser.add_argument("--frames", type=int, default=40)
    given = parser.parse_args()
    dformerpp.keep_freed_memory()
    dataset, weights, cpu = Dataset(given.dataset), load_weights(given.weights), torch.device("cpu")
    names = dataset.splits["test"][: given.frames]
    runtime = TorchRuntime(weights, cpu)
    inputs, model = (
        [runtime.inputs(dataset.read(name)) for name in names],
        torch.inference_mode()(runtime.coarse_logits),
    )
    model(inputs[0]), model(inputs[0])
    loading = seconds(lambda: dformerpp.Segmenter(given.weights, "cpu"))

    with tempfile.TemporaryDirectory() as folder:
        rgb, depth, out = (Path(folder, name) for name in ("rgb", "depth", "out"))
        for place, files in (rgb, dataset.colour_files), (depth, dataset.depth_files):
            place.mkdir()
            for number, name in enumerate(names):
                (place / f"{number}{files[name].suffix}").symlink_to(files[name].resolve())
        pairs = {  # evaluate gives each frame a thread of its own
            "predict": (
                lambda: [model(each) for each in inputs],
                lambda: dformerpp.predict(rgb, depth, out=out, weights=given.weights, device="cpu"),
            ),
            "evaluate": (
                lambda: side_by_side(model, inputs),
                lambda: dformerpp.evaluate(given.dataset, given.weights, limit=given.frames, device="cpu"),
            ),
        }
        for name, jobs in pairs.items():
            alone, whole = seconds(jobs[0]), seconds(jobs[1]) - loading
            print(f"{name}: {whole / len(names):.3f} s a frame, of which the model is {alone / whole:.0%}")


if __name__ == "__main__":
    main()
