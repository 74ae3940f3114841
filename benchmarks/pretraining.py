"""Compares ways to pretrain nano, each followed by the same fine-tuning. Run it again to resume.

python benchmarks/pretraining.py nyuv2 --out runs/regimes
"""

import argparse
import time
from pathlib import Path

import dformerpp

MODEL = "dformerpp-nano"
COMMON = {"size": "120x160", "batch_size": 8, "optimizer": "muon", "holdout": 0, "validations": 1}
FINE_TUNING = COMMON | {"lr": 2e-3, "weight_decay": 0.05, "jitter": 0.2, "coarse_loss": True, "dice": 0.5}
SCENES = 2000


def pretrain(regime: str, dataset: Path, out: Path, steps: int) -> Path | str:
    if regime == "scratch":
        return "none"
    options = {"model": MODEL, "resume": True, "settings": COMMON | {"steps": steps}}
    if regime == "synthetic":
        if not (out / "scenes/dataset.yaml").exists():
            dformerpp.render(out / "scenes", SCENES, size=COMMON["size"])
        return dformerpp.train(out / "scenes", out / regime, recipe="synthetic", **options).run
    options["settings"]["inputs"] = regime.removeprefix("distilled-")
    return dformerpp.pretrain(dataset, out / regime, objective="distill", **options).run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--pretraining-steps", type=int, default=3000)
    parser.add_argument("--fine-tuning-steps", type=int, default=1000)
    parser.add_argument("--regimes", nargs="+", default=["scratch", "distilled-rgbd", "distilled-rgb", "synthetic"])
    given = parser.parse_args()
    dformerpp.keep_freed_memory()
    for regime in given.regimes:
        started = time.monotonic()
        init = pretrain(regime, given.dataset, given.out, given.pretraining_steps)
        settings, run = FINE_TUNING | {"steps": given.fine_tuning_steps}, given.out / f"{regime}-tuned"
        dformerpp.train(given.dataset, run, model=MODEL, init=init, settings=settings, resume=True)
        scores = dformerpp.evaluate(given.dataset, run, out=run / "scores")
        print(f"{regime}: {scores.miou:.2f} mIoU on {scores.split}, {(time.monotonic() - started) / 60:.1f} min")


if __name__ == "__main__":
    main()
