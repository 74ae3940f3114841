"""Results as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dformerpp.evaluation.metrics import Scores


def print_scores(scores: "Scores") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(Column("value", justify="right"), "class", Column("IoU", justify="right"), box=None)
    for row in scores.as_dict()["per_class"]:
        table.add_row(str(row["value"]), row["name"], "n/a" if row["iou"] is None else f"{row['iou']:.1f}")
    Console(markup=False, emoji=False, highlight=False).print(table)
    print(
        f"mIoU {scores.miou:.2f}, pixel accuracy {scores.pixel_accuracy:.2f}, mean accuracy {scores.mean_accuracy:.2f} "
        f"({len(scores.frame_accuracy)} frames, split {scores.split}, protocol {scores.protocol})"
    )
    for caveat in scores.caveats():
        print(caveat)
