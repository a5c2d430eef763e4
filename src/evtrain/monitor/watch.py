"""`evtrain watch`: a run in the terminal."""

import sys
import threading
import time
from contextlib import ExitStack, aclosing
from datetime import timedelta

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evtrain.errors import MonitorError, closest, inert
from evtrain.events import BUILT_IN, UNRECORDED, type_names
from evtrain.monitor.client import Connection
from evtrain.monitor.status import RunStatus
from evtrain.monitor.summary import Summary

_LINE_EVERY_S = 10.0


def _inert(text: str, style: str = "") -> Text:
    """Neither Rich's markup nor a terminal's escapes."""
    return Text(inert(text), style)


def _headline(status: RunStatus) -> str:
    parts = [status.status, f"step {status.step:,}", f"epoch {status.epoch}"]
    if status.total_steps:
        parts[1] += f"/{status.total_steps:,}"
    if status.steps_per_second is not None:
        parts.append(f"{status.steps_per_second:,.4g} steps/s")
    if status.seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(status.seconds_left))} left")
    return "   ".join(parts)


def _view(status: RunStatus, with_bar: bool) -> RenderableType:
    metrics = Table.grid(padding=(0, 3))
    for name, value in sorted(status.metrics.items()):
        metrics.add_row(_inert(name, "cyan"), f"{value:.5g}")
    parts: list[RenderableType] = [Text(_headline(status), "bold")]
    if with_bar and status.total_steps:
        parts.append(ProgressBar(status.total_steps, status.step, width=60))
        parts.append("")
    if status.checkpoints:
        parts.append(_inert(f"Saved: {status.checkpoints[-1].path}", "dim"))
    return Group(*parts, metrics)


async def print_json(run: Connection, since: int, names: set[str]) -> None:
    for name in names & type_names(*UNRECORDED):
        raise MonitorError(f"Events of type {name} are not in the journal.")
    known = {*BUILT_IN}
    async with aclosing(run.records(since, names)) as batches:
        async for records in batches:
            known.update(each.type for each in records)
            lines = (each.line + b"\n" for each in records if not names or each.type in names)
            sys.stdout.buffer.write(b"".join(lines))
            sys.stdout.buffer.flush()
    for name in names - known:
        raise MonitorError(f"The run has no event of type {name!r}.{closest(name, known)}")


async def show(run: Connection) -> None:
    """Into a pipe: the notices, a timed line now and then, and the final state."""
    console, summary = Console(highlight=False), Summary()
    lock = threading.Lock()  # Rich draws from a thread of its own
    told, next_line = 0, time.monotonic() + _LINE_EVERY_S

    def view() -> RenderableType:
        with lock:
            status = summary.status()
        return _view(status, console.is_terminal) if status.seq else ""

    with ExitStack() as ending:
        ending.callback(lambda: console.print(view()))  # of a run that was killed, too
        ending.enter_context(Live(console=console, get_renderable=view, transient=True))
        async with aclosing(run.records(0, None)) as batches:
            async for records in batches:
                with lock:
                    summary.add(records)
                for notice in [each for each in summary.notices if each.seq > told]:
                    told, clock = notice.seq, time.strftime("%X", time.localtime(notice.time))
                    text = f"{clock} step {notice.step}: {notice.text}\n{notice.detail}".rstrip()
                    console.print(_inert(text, "red" if notice.is_trouble else ""), soft_wrap=True)
                if not console.is_terminal and time.monotonic() >= next_line:
                    next_line = time.monotonic() + _LINE_EVERY_S
                    console.print(time.strftime("%X"), _headline(summary.status()))
