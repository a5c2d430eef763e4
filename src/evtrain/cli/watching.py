"""`watch`, `send` and `serve`."""

import enum
import signal
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from evtrain.cli.console import Port, announce, one_line_errors
from evtrain.errors import MonitorError

if TYPE_CHECKING:
    from evtrain.monitor.client import Connection

_Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or its monitor's URL.")]
_Token = Annotated[
    str | None, typer.Option(envvar="EVTRAIN_TOKEN", help="For a URL that does not hold it.")
]


class _Verb(enum.StrEnum):
    pause = enum.auto()
    resume = enum.auto()
    save = enum.auto()
    validate = enum.auto()
    stop = enum.auto()


def _connect(run: str, token: str | None, timeout: float = 0) -> "Connection":
    from evtrain.monitor.client import connect

    if "://" not in run and not Path(run).expanduser().is_dir():
        raise MonitorError(f"{run} is neither a folder nor a URL that begins with http://.")
    return connect(run, token=token, timeout=timeout)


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
    with one_line_errors():
        connection = _connect(run, token, timeout)
        if as_json:
            anyio.run(print_json, connection, since, names)
        else:
            anyio.run(show, connection)


def send(run: _Run, command: _Verb, token: _Token = None) -> None:
    """Send a command to a run that has a monitor, and wait for its outcome."""
    import anyio

    from evtrain import commands

    with one_line_errors():
        outcome = anyio.run(_connect(run, token).send, getattr(commands, command.title())())
        if not outcome.applied:
            raise MonitorError(f"{command} was rejected: {outcome.detail}")
    typer.echo(f"{command} was applied at step {outcome.step}. {outcome.detail}".rstrip())


def serve(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    host: str = "127.0.0.1",
    port: Port = 0,
) -> None:
    """Serve the dashboard and the events of a finished or running folder."""
    import anyio

    from evtrain.monitor.address import Address, listen

    with one_line_errors():
        listener, url = listen(host, port)
        from evtrain.monitor.folder import folder_monitor  # once the extra is known to be there

        # Not in the run's folder, which may be read-only or have a monitor of its own.
        with listener, tempfile.TemporaryDirectory(prefix="evtrain-serve-") as private:
            address = Address(url=url)
            monitor = folder_monitor(run.expanduser().absolute(), address.token)
            for number in (signal.SIGTERM, signal.SIGHUP):  # so that the token's file is removed
                signal.signal(number, lambda *_: monitor.leave_soon())
            announce(address, address.write(Path(private)))
            anyio.run(monitor.serve, listener, lambda: None)
