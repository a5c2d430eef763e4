"""`ev.connect`: a run's events and commands, from another process or machine."""

import json
import math
import os
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

import anyio
import anyio.to_thread
from pydantic import BaseModel, ValidationError

from evtrain.bus.stream import Resumable
from evtrain.commands import Command, Outcome, check_command
from evtrain.errors import MonitorError, describe, require
from evtrain.events import Event
from evtrain.files import is_in_use
from evtrain.journal.reader import Reader, Record, has_journal
from evtrain.journal.replay import Selection
from evtrain.monitor.address import ADDRESS_FILE, Address
from evtrain.monitor.status import ERROR_FRAME, RunStatus

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T", bound=BaseModel)

_POLL_S = 0.02
_RETRY_S = 0.1
_BEGINNING_S = 1.0
_SILENCE_S = 30.0  # the server speaks every ten seconds at least
_PASSING = (410, 429, 502, 503, 504)  # a killed run may be started again


class _Patience:
    """How long a run may stay out of reach."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._lost_at: float | None = None

    def renew(self) -> None:
        self._lost_at = None

    async def wait(self, problem: str) -> None:
        self._lost_at = self._lost_at or time.monotonic()
        if time.monotonic() - self._lost_at >= self._timeout_s:
            raise MonitorError(problem) from None
        await anyio.sleep(_RETRY_S)


class Connection:
    """What `ev.connect` returns. `async for` gives its events, and goes on where it left off."""

    def __init__(self, run: Address | Path, timeout_s: float | None, selection: Selection) -> None:
        self._run, self._timeout_s = run, timeout_s
        self._streams = weakref.WeakSet[Resumable]()
        self._own = self.events(*selection.types, since=selection.since)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return await anext(self._own)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        for stream in [*self._streams]:
            await stream.aclose()

    def events(self, *types: type[Event], since: int = 0) -> AsyncIterator[Event]:
        """The recorded events after `since`, then the live ones, each once, until the run ends."""
        self._streams.add(stream := Resumable(partial(self._typed, Selection(types, since)), since))
        return stream

    async def send(self, command: Command) -> Outcome:
        """It is sent once, and never again after a lost connection."""
        body = check_command(command).model_dump_json()
        return await self._ask(Outcome, "POST", "/commands", body)

    async def status(self) -> RunStatus:
        return await self._ask(RunStatus, "GET", "/status")

    async def _typed(self, selection: Selection, since: int) -> AsyncGenerator[Event]:
        async with aclosing(self.records(since, selection.built_in_names())) as batches:
            async for records in batches:
                for event in selection.each(records):
                    yield event

    async def records(self, since: int, names: set[str] | None) -> AsyncGenerator[list[Record]]:
        """Unparsed, a batch at a time. `names` only spares the network: others may come too."""
        patience, run = _Patience(self._timeout_s), self._run
        while isinstance(run, Path) and not (has_journal(run) or (run / ADDRESS_FILE).exists()):
            await patience.wait(f"{run} has no journal. Name a run's own folder or its URL.")
        patience.renew()
        if isinstance(run, Path) and has_journal(run) and not self._has_passing_journal():
            batches = _from_folder(run, since, patience)
        else:
            batches = _from_server(self._address(), since, names, patience)
        async with aclosing(batches):
            async for records in batches:
                yield records

    def _has_passing_journal(self) -> bool:
        try:
            return self._address().passing_journal
        except MonitorError:
            return False

    def _address(self) -> Address:
        if isinstance(run := self._run, Address):
            return run
        if not is_in_use(run):
            raise MonitorError(f"Nothing is running in {run}.")
        try:
            return Address.model_validate_json((run / ADDRESS_FILE).read_text("utf-8-sig"))
        except FileNotFoundError:
            raise MonitorError(
                f"The run in {run} has no monitor. Give its trainer "
                "`subscribers=[ev.MonitorServer()]`."
            ) from None
        except (OSError, ValidationError) as error:
            raise MonitorError(
                f"Cannot read {run / ADDRESS_FILE}: {type(error).__name__}."
            ) from None

    async def _ask(self, shape: type[T], method: str, route: str, body: str | None = None) -> T:
        if isinstance(self._run, Path):  # a verb that has just begun is about to write it
            with anyio.move_on_after(_BEGINNING_S):
                while is_in_use(self._run) and not (self._run / ADDRESS_FILE).exists():  # noqa: ASYNC110
                    await anyio.sleep(_POLL_S)
        address = self._address()
        # A command takes as long as its step, its validation or its save.
        async with _http(address, _SILENCE_S if body is None else None) as http:
            import httpx2

            try:
                response = await http.request(method, route, content=body)
            except httpx2.TransportError as error:
                raise MonitorError(f"No answer from {address.url}. {describe(error)}") from None
        if not response.is_success:
            raise MonitorError(_complaint(address, response))
        with _expecting_a_monitor(address):
            return shape.model_validate_json(response.content)


async def _from_folder(
    log_dir: Path, since: int, patience: _Patience
) -> AsyncGenerator[list[Record]]:
    reader = await anyio.to_thread.run_sync(Reader, log_dir, since)
    alive = True
    while True:
        if (records := await anyio.to_thread.run_sync(reader.read)) is not None:
            yield records
        elif reader.ended:
            return
        elif alive:
            patience.renew()
            await anyio.sleep(_POLL_S)
        else:
            await patience.wait(f"The process of {log_dir} is gone, and it wrote no AfterRun.")
        if records is None:
            alive = is_in_use(log_dir)


async def _from_server(
    address: Address, since: int, names: set[str] | None, patience: _Patience
) -> AsyncGenerator[list[Record]]:
    query = {"type": ",".join({*names, "before_run", "after_run"})} if names else {}
    async with _http(address, _SILENCE_S) as http:
        import httpx2

        while True:
            headers, last, streaming = {"Last-Event-ID": str(since)}, "", False
            try:
                async with http.stream("GET", "/events", params=query, headers=headers) as response:
                    if response.status_code == 204:
                        return
                    if response.status_code == 200:
                        streaming = True
                        async for frame in httpx2.EventSource(response, max_event_size=None):
                            with _expecting_a_monitor(address):
                                if frame.event == ERROR_FRAME:
                                    raise MonitorError(json.loads(frame.data))
                                since, last = int(frame.id), frame.event
                            patience.renew()
                            yield [Record(last, since, frame.data.encode())]
                        if last == "after_run":
                            return
                        problem = (
                            f"The process behind {address.url} is gone, and wrote no AfterRun."
                        )
                    else:
                        await response.aread()
                        problem = _complaint(address, response)
                        if response.status_code not in _PASSING:
                            raise MonitorError(problem)
            except httpx2.TransportError as error:
                if streaming:  # it was in reach until now, however quiet
                    patience.renew()
                problem = f"No answer from {address.url} after seq {since}. {describe(error)}"
            await patience.wait(problem)


def _http(address: Address, silence_s: float | None) -> "httpx2.AsyncClient":
    require("Connecting to a monitor", "monitor", "httpx2")
    import httpx2

    return httpx2.AsyncClient(
        base_url=address.url,
        headers={"Authorization": f"Bearer {address.token}"} if address.token else {},
        timeout=httpx2.Timeout(_SILENCE_S, read=silence_s),
        trust_env=False,  # or a proxy from the environment would be shown the token
    )


@contextmanager
def _expecting_a_monitor(address: Address) -> Iterator[None]:
    try:
        yield
    except ValueError:
        raise MonitorError(f"{address.url} answers, but not as an evtrain monitor does.") from None


def _complaint(address: Address, response: "httpx2.Response") -> str:
    try:
        reason = response.json()["error"]
    except (ValueError, LookupError, TypeError):  # a proxy's answer, or another program's
        reason = response.reason_phrase
    return f"{address.url} answers {response.status_code}: {reason}"


def connect(
    url_or_log_dir: str | os.PathLike[str],
    *types: type[Event],
    since: int = 0,
    token: str | None = None,
    timeout: float | None = 30.0,
) -> Connection:
    """A client for a run's folder, its monitor's link, or its monitor's URL and `token`.

    Nothing is opened yet. A stream waits `timeout` seconds for a run that is out of reach.
    """
    run: Address | Path = Path(url_or_log_dir).expanduser().absolute()
    if isinstance(url_or_log_dir, str) and "://" in url_or_log_dir:
        run = Address.parse(url_or_log_dir, token)
    return Connection(run, timeout, Selection(types, since))
