"""The process behind a `MonitorServer`."""

import os
import shutil
import socket
import threading
import traceback
from typing import Any

import anyio

from evtrain.bus.parent import Parent
from evtrain.commands import Command, Outcome
from evtrain.monitor.app import Monitor


class _OwnRun:
    """The trainer that started this process."""

    def __init__(self, parent: Parent, facts: dict[str, Any]) -> None:
        self.schemas: dict[str, Any] = {}
        self._parent = parent
        self.learn(facts)

    def learn(self, facts: dict[str, Any]) -> None:
        self._subscribers: dict[str, Any] = facts["subscribers"]
        self.schemas = self.schemas | facts["schemas"]

    def is_alive(self) -> bool:
        return True

    async def subscribers(self) -> dict[str, Any] | None:
        return self._subscribers

    async def send(self, command: Command) -> tuple[Outcome, int]:
        return await self._parent.send(command), self._parent.seq


def main() -> None:
    parent = Parent()
    messages = filter(None, parent.listen())
    _, descriptor, address, file, log_dir, facts = next(messages)
    if address.passing_journal:
        parent.last_rites.callback(shutil.rmtree, log_dir)
    if file is not None:  # unless a restarted run has written its own
        parent.last_rites.callback(lambda: address.token in file.read_text() and file.unlink())
    run = _OwnRun(parent, facts)
    monitor = Monitor(log_dir, address.token, run)

    def serve() -> None:
        try:
            anyio.run(monitor.serve, socket.socket(fileno=descriptor), lambda: os._exit(0))
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=serve, daemon=True).start()  # on the main one, uvicorn takes signals
    for name, *arguments in messages:
        if name == "facts":
            run.learn(*arguments)
        else:
            monitor.leave_soon()


if __name__ == "__main__":
    main()
