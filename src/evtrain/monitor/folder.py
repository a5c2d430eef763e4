"""`evtrain serve`: a monitor for a run's folder, whether its process is alive or not."""

import contextlib
from pathlib import Path
from typing import Any

import anyio

from evtrain.commands import Command, Outcome
from evtrain.errors import MonitorError
from evtrain.files import is_in_use
from evtrain.monitor.app import Monitor
from evtrain.monitor.client import connect

_ASK_S = 1.0


class _RunInFolder:
    """Commands and lag go through the run's own monitor, if it has one."""

    def __init__(self, log_dir: Path) -> None:
        self.schemas: dict[str, Any] = {}
        self._log_dir, self._run = log_dir, connect(log_dir)

    def is_alive(self) -> bool:
        return is_in_use(self._log_dir)

    async def subscribers(self) -> dict[str, Any] | None:
        with contextlib.suppress(MonitorError), anyio.move_on_after(_ASK_S):
            return (await self._run.status()).subscribers
        return None

    async def send(self, command: Command) -> tuple[Outcome, int]:
        try:
            return await self._run.send(command), 0
        except MonitorError as error:
            return Outcome(status="rejected", detail=str(error)), 0


def folder_monitor(log_dir: Path, token: str) -> Monitor:
    return Monitor(log_dir, token, _RunInFolder(log_dir))
