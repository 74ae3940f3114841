"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dformerpp.errors import InputError

Dataset = Annotated[Path, Argument(help="A folder with RGB/, Depth/, Label/ and dataset.yaml.")]
Weights = Annotated[
    str | None,
    Option(help="nyu-small (the default), nyu-base, a run, a folder, an export, an authors' file or hf:OWNER/REPO."),
]
DepthUnit = Annotated[
    str | None,
    Option(help="mm, m, the metres per step, sunrgbd, relative, inverse or raw. By default as the weights say."),
]
Estimator = Annotated[
    str | None, Option(help="A transformers depth model, by hub name or folder. By default Depth Anything V2 Small.")
]
Split = Annotated[str | None, Option(help="train, val, test or all. By default test if listed, else val.")]
Protocol = Annotated[str, Option(help="single, multiscale, sliding, tiled, paper or paper-sliding.")]
Limit = Annotated[int | None, Option(help="Score only the first so many frames.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Devices = Annotated[int, Option(help="The number of processes. Under torchrun or srun, theirs is used.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16 or, on a GPU, fp16.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting: steps, batch_size, lr, seed, size=240x320, crop, ..."),
]


def parse_assignments(assignments: list[str] | None) -> dict[str, str]:
    settings = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value. Write KEY=VALUE, as in --set steps=2000.")
        settings[key.strip().replace("-", "_")] = value.strip()
    return settings
