"""Times dformerpp in turns with a baseline, in one process, and gives the ratios.

A baseline is a Python file that defines `Yardstick(model_name)`: a module from normalised (rgb, depth) batches to
logits of 40 classes at the input's size. On a CPU it runs in fp32, and on a GPU in our precision.
"""

import argparse
import runpy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from dformerpp.analysis import speed
from dformerpp.devices import DTYPES, pick_device


def baseline_job(case: speed.Case, file: Path, compiled: bool = False) -> speed.TimedCall:
    """In inference it only goes from tensors to logits, where ours goes from raw arrays to labels."""
    sys.path.insert(0, str(file.parent))
    device = pick_device(case.device)
    precision = "fp32" if device.type == "cpu" else case.precision
    model = runpy.run_path(str(file))["Yardstick"](case.model or "dformerpp-tiny").train(case.training).to(device)
    run = torch.compile(model) if compiled else model
    rgb, depth = (torch.randn(case.batch_size, channels, *case.size, device=device) for channels in (3, 1))
    if case.training:
        labels = torch.randint(speed.CLASSES, (case.batch_size, *case.size), device=device)
        return speed.optimised(model, lambda: F.cross_entropy(run(rgb, depth), labels), precision, device)
    halved = torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")
    return torch.inference_mode()(halved(lambda: run(rgb, depth)))


def alone(case: speed.Case, file: Path | None) -> tuple[float, float]:
    """The seconds and the peak megabytes of the baseline, or without one of ours."""
    if file:
        job = baseline_job(case, file)
    elif case.training:
        job = speed.training_step(case)
    else:
        job = speed.prediction(case, case.segmenter())
    return speed.median_seconds([job], case.repeats)[0], speed.peak_megabytes(pick_device(case.device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--model", default="dformerpp-tiny")
    parser.add_argument("--weights", help="in place of --model. The baseline is then Tiny")
    parser.add_argument("--exports", nargs="+", type=Path, default=[], help="of those weights, to time as well")
    parser.add_argument("--frames", help="a dataset folder for the check against fp32")
    parser.add_argument("--sizes", nargs="+", default=["480x640"])
    parser.add_argument("--precisions", nargs="+", default=["fp32"])
    parser.add_argument("--training", type=int, metavar="BATCH", help="time a training step of so many frames")
    parser.add_argument("--apart", action="store_true", help="also run each side in its own process, for its memory")
    parser.add_argument("--compile", action="store_true", help="ours, and a second baseline")
    parser.add_argument("--repeats", default=5, type=int)
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    subject = {"weights": given.weights} if given.weights else {"model": given.model}
    subject |= {key: vars(given)[key] for key in ("device", "compile", "repeats", "frames")}
    for size in given.sizes:
        common = subject | {"size": size, "training": bool(given.training), "batch_size": given.training or 1}
        cases = {precision: speed.Case(**common, precision=precision) for precision in given.precisions}
        first = next(iter(cases.values()))
        if given.apart:
            (ours, our_peak), (theirs, peak) = (
                speed.in_new_process(alone, first, file) for file in (None, given.baseline)
            )
            print(
                f"{size} apart: {ours:.3f} s against {theirs:.3f} s, {theirs / ours:.2f}x; "
                f"{our_peak:.0f} MB against {peak:.0f} MB"
            )
        jobs, errors = {"baseline": baseline_job(first, given.baseline)}, {}
        if given.compile:
            jobs["compiled baseline"] = baseline_job(first, given.baseline, compiled=True)
        for precision, case in cases.items():
            if given.training:
                jobs[precision] = speed.training_step(case)
                continue
            for export in None, *given.exports:
                if export is None or export.suffix != ".onnx" or precision == "fp32":
                    name, segmenter = f"{export.name if export else 'torch'} {precision}", case.segmenter(export)
                    jobs[name], errors[name] = (
                        speed.prediction(case, segmenter),
                        speed.error_against_fp32(case, segmenter),
                    )
        seconds = dict(zip(jobs, speed.median_seconds(list(jobs.values()), given.repeats), strict=True))
        for name, each in seconds.items():
            error = f", {errors[name]:.1e} off fp32" if name in errors else ""
            print(f"{size} {name}: {each:.3f} s, {seconds['baseline'] / each:.2f}x{error}", flush=True)


if __name__ == "__main__":
    main()
