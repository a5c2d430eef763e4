"""What the commands share in speaking to a person."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evtrain.errors import EvtrainError

if TYPE_CHECKING:
    from evtrain.monitor.address import Address

Port = Annotated[int, typer.Option(min=0, max=65535, help="The monitor's. 0 takes a free one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (EvtrainError, OSError) as error:
        typer.echo("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]), err=True)
        raise typer.Exit(1) from None


def announce(address: "Address", file: Path | None) -> None:
    """The link holds the token, so it is shown on a terminal and kept out of log files."""
    hidden = f"{address.url}, with the token in {file}" if file else address.url
    typer.echo(f"Dashboard: {address.link if sys.stdout.isatty() else hidden}")
