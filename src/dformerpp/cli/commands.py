"""The list of commands. Each calls the public function of the same name, which is imported only then."""

from typing import Annotated

import typer
from typer import Option

import dformerpp
from dformerpp.cli import analysis, conversion, datasets, inference, training

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dformerpp {dformerpp.__version__}")
        raise typer.Exit


@app.callback()
def root(
    _version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """Label every pixel of colour + depth frames with DFormer++."""


app.command()(training.demo)
app.command()(inference.predict)
app.command()(datasets.prepare)
app.command()(datasets.check)
app.command()(training.train)
app.command()(inference.evaluate)
app.command()(datasets.estimate_depth)
app.command()(datasets.render)
app.command()(training.pretrain)
app.command()(conversion.export)
app.command()(analysis.benchmark)
app.command()(analysis.models)
app.add_typer(analysis.analyze, name="analyze")
app.command("import")(conversion.import_checkpoint)
