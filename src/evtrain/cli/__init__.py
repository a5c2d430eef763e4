"""The command line. Commands import what they need, so that `--help` is quick."""

from typing import Annotated

import typer

import evtrain
from evtrain.cli import jobs, reports, watching

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"evtrain {evtrain.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print it and exit.")
    ] = False,
) -> None:
    """An event-driven PyTorch trainer."""


app.command(cls=jobs.FitCommand)(jobs.fit)
for command in (
    *(jobs.validate, jobs.test, jobs.config, jobs.demo),
    *(watching.watch, watching.send, watching.serve),
    *(reports.runs, reports.inspect),
):
    app.command()(command)
