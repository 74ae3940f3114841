"""Each command calls the public function of the same name, which is imported only then."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import dformerpp
from dformerpp.cli.printing import print_dataset_report, print_scores

STOPPED = 130

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Dataset = Annotated[Path, Argument(help="A folder with RGB/, Depth/, Label/ and dataset.yaml.")]
Weights = Annotated[
    str | None,
    Option(help="nyu-small (the default), nyu-base, a run, a weights folder, an authors' checkpoint or hf:OWNER/REPO."),
]
DepthUnit = Annotated[
    str | None, Option(help="mm, m, the metres per step, sunrgbd, relative, inverse or raw. By default from the type.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Devices = Annotated[int, Option(help="The number of processes. Under torchrun or srun, theirs is used.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16 or, on a GPU, fp16.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dformerpp {dformerpp.__version__}")
        raise typer.Exit


@app.callback()
def root(
    _version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Label every pixel of colour + depth frames with DFormer++."""


@app.command()
def demo(
    out: Annotated[Path, Option(help="A new folder for everything that the demo makes.")] = Path("dformerpp-demo"),
    device: Device = "auto",
) -> None:
    """Render scenes, train, evaluate and predict, offline."""
    scores = dformerpp.demo(out, device=device)
    print_scores(scores)
    print(
        f"Report: {out / 'evaluation' / 'report.html'}\nLabelled frames: {out / 'predictions'}\nWeights: {out / 'run'}"
    )


@app.command()
def predict(
    rgb: Annotated[Path, Argument(help="A colour image, or a folder of them.")],
    out: Annotated[Path, Option(help="The folder for <stem>.png (labels) and <stem>_overlay.jpg.")],
    depth: Annotated[Path | None, Argument(help="Its depth, or a folder of depth with the same names.")] = None,
    weights: Weights = None,
    depth_unit: DepthUnit = None,
    intrinsics: Annotated[
        str | None,
        Option(metavar="FX,FY,CX,CY", help="Also write <stem>.ply, the labelled points. It needs --depth-unit."),
    ] = None,
    confidence: Annotated[bool, Option("--confidence", help="Also write <stem>_confidence.png.")] = False,
    tile: Annotated[bool, Option("--tile", help="Work at full resolution, window by window.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Also replace files that dformerpp did not write.")] = False,
) -> None:
    """Label a frame, or a folder of frames."""
    written = dformerpp.predict(
        rgb,
        depth,
        out=out,
        weights=weights,
        depth_unit=depth_unit,
        intrinsics=intrinsics,
        confidence=confidence,
        tile=tile,
        device=device,
        precision=precision,
        overwrite=overwrite,
    )
    print(f"Labelled {len(written)} frame{'s' * (len(written) > 1)}: {written[0] if len(written) == 1 else out}")


@app.command()
def prepare(
    name: Annotated[str, Argument(help="labelme or coco.")],
    source: Annotated[Path, Argument(help="The folder with the annotations and their images.")],
    out: Annotated[Path, Option(help="A new dataset folder.")],
    depth: Annotated[Path | None, Option(help="The depth folder. By default depth/, in or beside SOURCE.")] = None,
    depth_unit: DepthUnit = None,
    ignore_unlabelled: Annotated[
        bool, Option("--ignore-unlabelled", help="Pixels outside every region are ignored, and not background.")
    ] = False,
) -> None:
    """Convert annotations into a dataset folder."""
    dformerpp.prepare(name, source, out, depth=depth, depth_unit=depth_unit, ignore_unlabelled=ignore_unlabelled)
    print(f"Dataset: {out}  Next: dformerpp check {shlex.quote(str(out))}")


@app.command()
def check(
    dataset: Dataset,
    out: Annotated[Path, Option(help="The folder for the contact sheet.")] = Path(),
    as_json: Json = False,
) -> None:
    """Find every fault in a dataset folder. The exit status is 1 if there is one."""
    report = dformerpp.check(dataset, out)
    if as_json:
        print(json.dumps(report.as_dict(), indent=2))
    else:
        print_dataset_report(report, dataset)
    raise typer.Exit(1 if report.faults else 0)


@app.command()
def train(
    dataset: Dataset,
    out: Annotated[Path, Option(help="The run folder. Afterwards it is usable as --weights.")],
    model: Annotated[
        str | None, Option(help="dformerpp-dino-small (the default), -dino-base, -nano, -tiny, -small or -base.")
    ] = None,
    init: Annotated[
        str | None, Option(help="Weights to start from, or none. By default the model's bundled ones, if any.")
    ] = None,
    recipe: Annotated[str | None, Option(help="paper-nyu, demo, or a YAML file of settings.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="A setting: steps, batch_size, lr, seed, size=240x320, crop, ...",
        ),
    ] = None,
    device: Device = "auto",
    devices: Devices = 1,
    resume: Annotated[bool, Option("--resume", help="Continue the run, or start it if there is none.")] = False,
) -> None:
    """Train or fine-tune a model on a dataset folder."""
    settings = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise dformerpp.InputError(f"--set {assignment} has no value. Write KEY=VALUE, as in --set steps=2000.")
        settings[key.strip().replace("-", "_")] = value.strip()
    try:
        result = dformerpp.train(
            dataset,
            out,
            model=model,
            init=init,
            recipe=recipe,
            settings=settings,
            device=device,
            devices=devices,
            resume=resume,
        )
    except dformerpp.Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(STOPPED) from None
    if _is_main_process():
        score = f"Validation mIoU {result.scores.miou:.2f}. " if result.scores else ""
        print(f"{score}Weights: {out}  Report: {out / 'report.html'}")


@app.command()
def evaluate(
    dataset: Dataset,
    weights: Weights = None,
    split: Annotated[str | None, Option(help="train, val, test or all. By default test if listed, else val.")] = None,
    protocol: Annotated[str, Option(help="single, multiscale, sliding, tiled, paper or paper-sliding.")] = "single",
    limit: Annotated[int | None, Option(help="Score only the first so many frames.")] = None,
    out: Annotated[Path | None, Option(help="A folder for report.html, scores.json and a CSV.")] = None,
    as_json: Json = False,
    device: Device = "auto",
    devices: Devices = 1,
    precision: Precision = "auto",
) -> None:
    """Score weights on a dataset: mIoU, accuracy and IoU per class."""
    scores = dformerpp.evaluate(
        dataset,
        weights,
        split=split,
        protocol=protocol,
        limit=limit,
        out=out,
        device=device,
        devices=devices,
        precision=precision,
    )
    if not _is_main_process():
        return
    if as_json:
        print(json.dumps(scores.as_dict(), indent=2))
        return
    print_scores(scores)
    print(f"Report: {out / 'report.html'}" if out else "For a report with pictures, add --out DIR.")


@app.command("import")
def import_checkpoint(
    checkpoint: Annotated[Path, Argument(help="One of the authors' .pth or .pth.tar files.")],
    out: Annotated[Path, Option(help="A new weights folder.")],
    classes: Annotated[Path | None, Option(help="A dataset.yaml with the checkpoint's classes.")] = None,
    reference_size: Annotated[str | None, Option(help="The training crop, such as 480x640.")] = None,
    channel_order: Annotated[str | None, Option(help="rgb or bgr.")] = None,
    depth_encoding: Annotated[str | None, Option(help="nyu-grey, sun-grey or linear-grey.")] = None,
) -> None:
    """Convert a checkpoint of the authors' code.

    Those for NYU Depth v2, SUN RGB-D and pretraining work as they are. Any other needs all four settings.
    """
    dformerpp.import_checkpoint(
        checkpoint,
        out,
        classes=classes,
        reference_size=reference_size,
        channel_order=channel_order,
        depth_encoding=depth_encoding,
    )
    print(f"Weights: {out}")


def _is_main_process() -> bool:
    from dformerpp.processes import is_main_process

    return is_main_process()
