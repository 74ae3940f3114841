"""Results as text."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dformerpp.errors import listing, printable

if TYPE_CHECKING:
    from dformerpp.checking.api import DatasetReport
    from dformerpp.evaluation.metrics import Scores

WIDEST_TABLE = 1000


def prints_results() -> bool:
    """Of the processes that torchrun or srun starts, only one does."""
    from dformerpp import processes  # which imports PyTorch

    return processes.is_main_process()


def say(text: object, end: str = "\n") -> None:
    print(printable(text), end=end)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text: Sequence[str] = ()) -> None:
    """The columns in `text` are set left, and the others right."""
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, justify="left" if heading in text else "right") for heading in headings), box=None)
    for row in rows:
        table.add_row(*map(printable, row))
    # In a file or a pipe, each row stays on one line.
    width = None if sys.stdout.isatty() else WIDEST_TABLE
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def format_setting(value: object) -> str:
    """As `--set` takes it."""
    if isinstance(value, list):
        return ",".join(map(format_setting, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def print_scores(scores: "Scores") -> None:
    rows = []
    for row in scores.per_class():
        shares = ("n/a" if row[key] is None else f"{row[key]:.1f}" for key in ("iou", "precision", "recall"))
        regions = (row[f"regions_{kind}"] for kind in ("found", "missed", "false"))
        rows.append([row["value"], row["name"], *shares, *regions])
    headings = ["value", "class", "IoU", "precision", "recall", "regions found", "missed", "false"]
    print_table(headings, rows, text=["class"])
    say(
        f"mIoU {scores.miou:.2f}, pixel accuracy {scores.pixel_accuracy:.2f}, mean accuracy {scores.mean_accuracy:.2f} "
        f"({len(scores.frame_accuracy)} frames, split {scores.split}, protocol {scores.protocol})"
    )
    for caveat in scores.caveats():
        say(caveat)


def print_dataset_report(report: "DatasetReport", dataset: Path) -> None:
    facts = report.statistics
    if classes := facts["classes"]:
        total = max(sum(row["pixels"] for row in classes), 1)
        rows = ((row["value"], row["name"], f"{100 * row['pixels'] / total:.2f}%", row["frames"]) for row in classes)
        print_table(["value", "class", "pixels", "frames"], rows, text=["class"])
    say(f"Folders: {listing(facts['folders'], 12) or 'none'}")
    if examples := facts["examples"]:
        say(f"First files: {listing((f'{role} {file}' for role, file in examples.items()), 3, '; ')}")
    if facts["sizes"]:
        splits = listing(f"{count} {split}" for split, count in facts["splits"].items()) or "no lists"
        say(f"Frames: {facts['frames']} ({splits}), of size {listing(facts['sizes'], 3)}")
        say(_describe_depth(facts["depth"]))
    if report.contact_sheet:
        say(f"Contact sheet: {report.contact_sheet}")
    for kind, findings in ("Warning", report.warnings), ("Fault", report.faults):
        for finding in findings:
            say(f"{kind}: {finding}")
    say(f"Faults: {len(report.faults)}, warnings: {len(report.warnings)}")
    if report.suggested_yaml:
        say(f"\n# Save this as {dataset / 'dataset.yaml'}\n{report.suggested_yaml}", end="")


def _describe_depth(depth: dict[str, Any]) -> str:
    parts = [f"{listing(depth['kinds'])} ({listing(depth['stored_types'])})"]
    if depth["typical"] is not None:
        unit = " m" if list(depth["kinds"]) == ["metric"] else ""
        parts.append(f"{depth['nearest']:.3g} to {depth['farthest']:.3g}{unit}, typically {depth['typical']:.3g}{unit}")
    parts.append(f"{depth['holes']:.1f}% holes, at most {depth['most_holes']:.1f}% in a frame")
    if offset := depth["offset"]:
        parts.append("registered to the colour" if offset["is_registered"] else "not registered to the colour")
    elif set(depth["kinds"]) - {"raw"}:
        parts.append("could not tell whether it is registered to the colour, so look at the contact sheet")
    return f"Depth: {'; '.join(parts)}"
