"""The command line. Commands import what they need, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from evtrain.errors import EvtrainError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """An event-driven PyTorch trainer."""


@app.command()
def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the text.")] = 4,
    steps: Annotated[int | None, typer.Option(min=1, help="End after this many updates.")] = None,
    root: Annotated[Path, typer.Option(help="Where the `runs` folder goes.")] = Path(),
) -> None:
    """Train a small character-level transformer on Python's own help text."""
    from evtrain.demo import run_demo

    try:
        run_demo(epochs, steps, root)
    except EvtrainError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
