"""The command line. Commands import what they need, so that `--help` is quick."""

import contextlib
import enum
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evtrain.errors import EvtrainError, MonitorError

if TYPE_CHECKING:
    from evtrain.monitor.address import Address
    from evtrain.monitor.client import Connection

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or its monitor's URL.")]
_Token = Annotated[
    str | None, typer.Option(envvar="EVTRAIN_TOKEN", help="For a URL that does not hold it.")
]
_Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")]


class _Verb(enum.StrEnum):
    pause = enum.auto()
    resume = enum.auto()
    save = enum.auto()
    validate = enum.auto()
    stop = enum.auto()


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as after `| head`, which Typer ends quietly
        raise
    except (EvtrainError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def _connect(run: str, token: str | None, timeout: float = 0) -> "Connection":
    from evtrain.monitor.client import connect

    if "://" not in run and not Path(run).expanduser().is_dir():
        raise MonitorError(f"{run} is neither a folder nor a URL that begins with http://.")
    return connect(run, token=token, timeout=timeout)


def _announce(address: "Address", file: Path) -> None:
    """The link holds the token, so it is shown on a terminal and kept out of log files."""
    where = address.link if sys.stdout.isatty() else f"{address.url}, with the token in {file}"
    typer.echo(f"Dashboard: {where}")


@app.callback()
def main() -> None:
    """An event-driven PyTorch trainer."""


@app.command()
def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the text.")] = 4,
    steps: Annotated[int | None, typer.Option(min=1, help="End after this many updates.")] = None,
    root: Annotated[Path, typer.Option(help="Where the `runs` folder goes.")] = Path(),
    monitor: Annotated[bool, typer.Option("--monitor", help="Serve the dashboard.")] = False,
    port: _Port = 0,
) -> None:
    """Train a small character-level transformer on Python's own help text."""
    from evtrain.demo import Demo
    from evtrain.monitor.address import ADDRESS_FILE
    from evtrain.monitor.server import MonitorServer

    with _one_line_errors():
        server = MonitorServer(port=port) if monitor else None
        job = Demo(epochs, steps, root)
        if server is not None:
            job.trainer.subscribe(server)
            _announce(server.address, job.trainer.log_dir / ADDRESS_FILE)
        job.run()


@app.command()
def watch(
    run: _Run,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line.")] = False,
    types: Annotated[
        list[str] | None, typer.Option("--type", help="With --json: only these types.")
    ] = None,
    since: Annotated[int, typer.Option(min=0, help="With --json: after this seq.")] = 0,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for a run that is out of reach.")
    ] = 5,
    token: _Token = None,
) -> None:
    """Follow a run until it ends."""
    import anyio

    from evtrain.monitor.watch import print_json, show

    if (types or since) and not as_json:
        raise typer.BadParameter("--type and --since go with --json.")
    names = {name for each in types or () for name in each.split(",")}
    with _one_line_errors():
        connection = _connect(run, token, timeout)
        if as_json:
            anyio.run(print_json, connection, since, names)
        else:
            anyio.run(show, connection)


@app.command()
def send(run: _Run, command: _Verb, token: _Token = None) -> None:
    """Send a command to a run that has a monitor, and wait for its outcome."""
    import anyio

    from evtrain import commands

    with _one_line_errors():
        outcome = anyio.run(_connect(run, token).send, getattr(commands, command.title())())
        if not outcome.applied:
            raise MonitorError(f"{command} was rejected: {outcome.detail}")
    typer.echo(f"{command} was applied at step {outcome.step}. {outcome.detail}".rstrip())


@app.command()
def serve(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    host: str = "127.0.0.1",
    port: _Port = 0,
) -> None:
    """Serve the dashboard and the events of a finished or running folder."""
    import anyio

    from evtrain.monitor.address import Address, listen

    with _one_line_errors():
        listener, url = listen(host, port)
        from evtrain.monitor.folder import folder_monitor  # once the extra is known to be there

        # Not in the run's folder, which may be read-only or have a monitor of its own.
        with listener, tempfile.TemporaryDirectory(prefix="evtrain-serve-") as private:
            address = Address(url=url)
            monitor = folder_monitor(run.expanduser().absolute(), address.token)
            signal.signal(signal.SIGTERM, lambda *_: monitor.leave_soon())  # and remove the file
            _announce(address, address.write(Path(private)))
            anyio.run(monitor.serve, listener, lambda: None)
