"""The commands that measure and explain models."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import dformerpp
from dformerpp.cli.options import (
    Assignments,
    Dataset,
    DepthUnit,
    Device,
    Json,
    Limit,
    Protocol,
    Split,
    parse_assignments,
)
from dformerpp.cli.printing import print_table, say
from dformerpp.errors import listing

if TYPE_CHECKING:
    from dformerpp.analysis.figures import Analysis
    from dformerpp.analysis.speed import Timing

analyze = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="The paper's diagnostics, with pictures.")

Out = Annotated[Path, Option(help="The folder for the picture and its numbers.")]
SeveralWeights = Annotated[list[str] | None, Option("--weights", help="Once for each. By default nyu-small.")]


def models(
    names: Annotated[list[str] | None, Argument(help="By default all. timm:NAME is two of timm's backbones.")] = None,
    size: str = "480x640",
    classes: int = 40,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """List the models with their parameters and multiply-adds."""
    costs = dformerpp.model_costs(names, size, classes, settings=parse_assignments(assignments))
    if as_json:
        print(json.dumps([asdict(cost) for cost in costs], indent=2))
        return
    rows = ((c.model, f"{c.parameters:,}", f"{c.macs / 1e9:.1f} G", f"{c.attention_macs / 1e9:.1f} G") for c in costs)
    print_table(["model", "parameters", f"MACs at {size}", "of them attention"], rows, text=["model"])
    from dformerpp.weights.sources import bundled_models

    say(f"Bundled weights: {listing(f'{name} ({model})' for name, model in bundled_models().items())}.")


def benchmark(
    model: Annotated[list[str] | None, Option(help="A model, with random weights. Once for each.")] = None,
    weights: SeveralWeights = None,
    backend: Annotated[list[str] | None, Option(help="torch (the default), onnx or openvino. Once for each.")] = None,
    precision: Annotated[list[str] | None, Option(help="auto, fp32, bf16, fp16 or int8. Once for each.")] = None,
    size: Annotated[list[str] | None, Option(help="By default 480x640. Once for each.")] = None,
    training: Annotated[bool, Option("--training", help="Time a training step, and not a prediction.")] = False,
    batch_size: Annotated[int, Option(help="Of a training step.")] = 2,
    assignments: Assignments = None,
    calibration: Annotated[Path | None, Option(help="A folder with RGB/ and Depth/, for int8 and the check.")] = None,
    compile: Annotated[bool, Option("--compile", help="Compile the blocks, and on CUDA replay a graph.")] = False,
    repeats: int = 5,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Measure latency, throughput and peak memory. The exit status is 1 if a result is too far from fp32."""
    timings = dformerpp.benchmark(
        model or [],
        weights or [],
        backends=backend or ["torch"],
        precisions=precision or ["auto"],
        sizes=size or ["480x640"],
        training=training,
        batch_size=batch_size,
        settings=parse_assignments(assignments),
        calibration=calibration,
        compile=compile,
        repeats=repeats,
        device=device,
    )
    if as_json:
        print(json.dumps([asdict(timing) for timing in timings], indent=2))
    else:
        headings = ["model", "runtime", "size", "ms", "frames/s", "peak MB", "off fp32"]
        print_table(headings, map(_timing_row, timings), text=headings[:2])
    raise typer.Exit(0 if all(timing.within_tolerance for timing in timings) else 1)


def _timing_row(timing: "Timing") -> list[str]:
    amounts = f"{1000 * timing.seconds:.0f}", f"{timing.frames_per_second:.1f}", f"{timing.peak_megabytes:.0f}"
    error = f"{timing.error:.1e}" if timing.within_tolerance else f"{timing.error:.1e} TOO FAR"
    return [timing.name, f"{timing.backend} {timing.precision}", timing.size, *amounts, error]


@analyze.command()
def robustness(
    dataset: Dataset,
    out: Out,
    weights: SeveralWeights = None,
    fault: Annotated[list[str] | None, Option(help="shift, holes or noise, once for each. By default all.")] = None,
    level: Annotated[list[float] | None, Option(help="In per cent, once for each. By default four.")] = None,
    split: Split = None,
    limit: Limit = None,
    device: Device = "auto",
) -> None:
    """Scores under shifted, holed and noisy depth (Table 10)."""
    _show(
        dformerpp.analyze_robustness(
            dataset, weights, out=out, faults=fault, levels=level, split=split, limit=limit, device=device
        ),
        ["weights", "fault", "level", "miou"],
    )


@analyze.command()
def features(
    rgb: Path,
    depth: Path,
    out: Out,
    weights: SeveralWeights = None,
    stage: Annotated[int, Option(help="The stage whose channels are shown.")] = 2,
    depth_unit: DepthUnit = None,
    device: Device = "auto",
) -> None:
    """One frame's feature maps (Figs. 7 and 10)."""
    _show(dformerpp.analyze_features(rgb, depth, weights, out=out, stage=stage, depth_unit=depth_unit, device=device))


@analyze.command()
def predictions(
    dataset: Dataset,
    out: Out,
    weights: SeveralWeights = None,
    split: Split = None,
    limit: Annotated[int, Option(help="The number of frames.")] = 6,
    device: Device = "auto",
) -> None:
    """Several models' predictions side by side (Fig. 8)."""
    _show(dformerpp.analyze_predictions(dataset, weights, out=out, split=split, limit=limit, device=device))


@analyze.command()
def statistics(
    dataset: Dataset,
    before: Annotated[str, Argument(help="Weights, such as a pretrained encoder.")],
    after: Annotated[str, Argument(help="Weights of the same model, such as its fine-tuned run.")],
    out: Out,
    layer: Annotated[str | None, Option(help="The layer to draw. statistics.json lists them.")] = None,
    limit: Annotated[int, Option(help="The number of frames.")] = 32,
    device: Device = "auto",
) -> None:
    """The shift of activation statistics between two checkpoints (Fig. 9)."""
    _show(dformerpp.analyze_statistics(dataset, before, after, out=out, layer=layer, limit=limit, device=device))


@analyze.command()
def cost(
    dataset: Dataset,
    out: Out,
    weights: SeveralWeights = None,
    split: Split = None,
    protocol: Protocol = "single",
    limit: Limit = None,
    device: Device = "auto",
) -> None:
    """Accuracy against MACs and parameters (Fig. 2)."""
    found = dformerpp.analyze_cost(
        dataset, weights, out=out, split=split, protocol=protocol, limit=limit, device=device
    )
    _show(found, ["weights", "miou", "macs", "parameters"])


def _show(analysis: "Analysis", columns: list[str] | None = None) -> None:
    if columns:
        cells = ([row[column] for column in columns] for row in analysis.rows)
        rows = ([f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row] for row in cells)
        print_table(columns, rows, text=["weights", "fault"])
    say(f"Picture: {analysis.picture}")
