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
from dformerpp.cli.printing import print_table

if TYPE_CHECKING:
    from dformerpp.analysis.figures import Analysis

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
    print("Bundled weights: nyu-small (dformerpp-dino-small) and nyu-base (dformerpp-dino-base).")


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
    print(f"Picture: {analysis.picture}")
