"""Checks and measures all that needs a CUDA GPU, on generated data. It takes some minutes, and needs no network.

python benchmarks/gpu.py --baseline FILE
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from photo_loading import write_tree

import dformerpp
from dformerpp.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
MODEL = "dformerpp-tiny"


def run(*arguments: object, attention: str) -> bool:
    print(f"\n[{attention}]", *arguments, flush=True)
    environment = os.environ | {"DFORMERPP_ATTENTION": attention}
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment).returncode == 0


def time_loop(command: str, data: Path, out: Path, device: str, **settings: object) -> None:
    """The time between two updates is the time for which the device waits for the loader."""
    spans, update = [], Trainer._update

    def timed(*arguments: object) -> float:
        started, loss = time.perf_counter(), update(*arguments)
        if device == "cuda":
            torch.cuda.synchronize()
        spans.append((started, time.perf_counter()))
        return loss

    with patch.object(Trainer, "_update", timed):
        getattr(dformerpp, command)(data, out, device=device, settings={"validations": 1, "holdout": 0} | settings)
    spans = spans[len(spans) // 3 :]
    whole, busy = spans[-1][1] - spans[0][0], sum(end - start for start, end in spans)
    print(f"{command}: {len(spans) * settings['batch_size'] / whole:.1f} images a second, busy {busy / whole:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="see speed.py. Without it, there are no ratios")
    parser.add_argument("--compile", action="store_true", help="also compile both sides, which takes minutes more")
    given = parser.parse_args()
    dformerpp.keep_freed_memory()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU.")
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    passed = run("tests/kernel_checks.py", "triton", "cuda", attention="triton")
    ways: list[tuple[str, list[str]]] = [("plain", []), ("triton", [])]
    if given.compile:
        ways.append(("plain", ["--compile"]))
    for attention, options in ways:
        for precision in "fp32", "bf16":
            if given.baseline:
                timing = "benchmarks/speed.py", "--baseline", given.baseline.resolve(), "--precisions", precision
                modes = [], ["--training", 8, "--apart"]
            else:
                timing = "-m", "dformerpp", "benchmark", "--model", MODEL, "--precision", precision
                modes = [], ["--training", "--batch-size", 8]
            for mode in modes:
                passed &= run(*timing, *mode, *options, attention=attention)
    with tempfile.TemporaryDirectory() as name:
        scenes = dformerpp.render(Path(name, "scenes"), 64, size="480x640")
        time_loop("train", scenes, Path(name, "a"), "cuda", model=MODEL, steps=60, batch_size=8)
        write_tree(Path(name), 20_000, (375, 500))
        time_loop("pretrain", Path(name, "ImageNet"), Path(name, "b"), "cuda", model=MODEL, steps=60, batch_size=128)
    sys.exit(0 if passed else "A check failed: see above.")


if __name__ == "__main__":
    main()
