"""The monitor's routes, over one run's journal."""

import contextlib
import json
import math
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, get_args

import anyio
import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from evtrain import events
from evtrain.commands import Command, Outcome
from evtrain.errors import JournalError, suggest
from evtrain.journal.reader import Reader
from evtrain.monitor import guard
from evtrain.monitor.curves import SummaryWithCurves
from evtrain.monitor.feed import Feed, Names
from evtrain.monitor.page import page
from evtrain.monitor.prometheus import Exposition
from evtrain.monitor.status import ERROR_FRAME, RunStatus

_CATCH_UP_S = 0.5  # the most that an answer waits for the journal to be read
_LAST_LOOK_S = 1.0  # for dashboards to see how the run ended
_SLOW_LOOK_S = 5.0  # for the first of them, which may be busy or have a dialog open
_LAST_EVENTS_S = 2.0  # for streams to get there


class Run(Protocol):
    """What the journal cannot do: speak for the run's process."""

    schemas: dict[str, Any]  # of the user's event types

    def is_alive(self) -> bool: ...

    async def subscribers(self) -> dict[str, Any] | None: ...

    async def send(self, command: Command) -> tuple[Outcome, int]:
        """The outcome, and a `seq` by which the journal shows it."""


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _EventsQuery(_Query):
    type: list[str] = []
    since: NonNegativeInt = 0


class _CurvesQuery(_Query):
    name: list[str] = []
    points: int = Field(default=512, ge=4, le=4096)
    start: float = Field(default=-math.inf, allow_inf_nan=False)
    end: float = Field(default=math.inf, allow_inf_nan=False)


class _MediaQuery(_Query):
    seq: int


class _EventStream(Response):
    def __init__(self, feed: Feed, names: Names, since: int) -> None:
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        self.media_type = "text/event-stream"
        self.init_headers(headers)
        self._feed, self._frames = feed, feed.stream(names, since)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._feed.streams += 1
        try:
            async with contextlib.aclosing(self._frames), anyio.create_task_group() as tasks:
                tasks.start_soon(self._write, send, tasks.cancel_scope)
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()
        finally:
            self._feed.streams -= 1

    async def _write(self, send: Send, scope: anyio.CancelScope) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b""
        try:
            async for frames in self._frames:
                scope.deadline = anyio.current_time() + guard.SILENCE_S  # for one that never reads
                await send({"type": "http.response.body", "body": frames, "more_body": True})
        except JournalError as error:
            last = f"event: {ERROR_FRAME}\ndata: {json.dumps(str(error))}\n\n".encode()
        await send({"type": "http.response.body", "body": last})


class Monitor:
    def __init__(self, log_dir: Path, token: str, run: Run) -> None:
        self._leaving = False
        self._log_dir, self._token, self._run = log_dir, token, run
        self._reader, self._summary = Reader(log_dir), SummaryWithCurves()
        self._damage: JournalError | None = None
        self._waiting_commands = 0
        self._looked_at, self._has_shown_end = -math.inf, False

    def leave_soon(self) -> None:
        """Once clients have had a moment for the last events. For any thread."""
        self._leaving = True

    async def serve(self, listener: socket.socket, leave: Callable[[], object]) -> None:
        """Until a signal or `leave_soon`. It calls `leave` when it need not be waited for."""
        self._feed = Feed(self._log_dir, self._run.is_alive)
        routes = [
            Route("/", lambda request: page()),
            *(Route(f"/{each.__name__}", each) for each in self._readers()),
            Route("/commands", self.commands, methods=["POST"]),
        ]
        handlers: Any = dict.fromkeys((HTTPException, Exception), guard.refusal)
        config = uvicorn.Config(
            guard.Guard(Starlette(routes=routes, exception_handlers=handlers), self._token),
            lifespan="off",
            http=guard.Connections,
            ws="none",
            log_config=None,
            log_level="critical",  # the access log would show the token
            access_log=False,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._feed.follow)
            tasks.start_soon(self._summarise)
            tasks.start_soon(self._wind_down, server, leave)
            await server.serve([listener])
            leave()
            tasks.cancel_scope.cancel()

    def _readers(self) -> list[Callable[..., Any]]:
        return [self.events, self.status, self.metrics, self.schema, self.curves, self.media]

    async def _wind_down(self, server: uvicorn.Server, leave: Callable[[], object]) -> None:
        while not (self._leaving and server.started):  # noqa: ASYNC110
            await anyio.sleep(0.05)
        watched = time.monotonic() - self._looked_at < _SLOW_LOOK_S
        with anyio.move_on_after(_SLOW_LOOK_S):
            while watched and not self._has_shown_end:  # noqa: ASYNC110
                await anyio.sleep(0.05)
        await anyio.sleep(_LAST_LOOK_S if watched else 0.05)
        server.should_exit = True  # it takes no more requests, and waits for running ones
        await anyio.sleep(_LAST_EVENTS_S)
        leave()

    async def _summarise(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                await self._catch_up()
            await anyio.sleep(_CATCH_UP_S)

    async def _catch_up(self) -> None:
        while self._damage is None:
            async with self._feed.turn:
                try:
                    if self._reader.new_fits:  # what it has rolled back must leave the curves
                        self._reader, self._summary = Reader(self._log_dir), SummaryWithCurves()
                    if (records := self._reader.read()) is None:
                        return
                except JournalError as error:
                    self._damage = error
                else:
                    self._summary.add(records)

    async def _status(self) -> RunStatus:
        self._feed.poll()
        subscribers = await self._run.subscribers()
        with anyio.move_on_after(_CATCH_UP_S) as reading:
            await self._catch_up()
        if self._damage is not None:
            raise self._damage
        status = self._summary.status()
        status.loading, status.subscribers = reading.cancelled_caught, subscribers
        status.checkpoints = [each for each in status.checkpoints if self._is_kept(each.path)]
        if self._feed.killed:
            status.status, status.steps_per_second, status.seconds_left = "killed", None, None
        return status

    def _is_kept(self, path: str) -> bool:
        moved = self._log_dir / "checkpoints" / Path(path).name
        return "://" in path or Path(path).exists() or moved.exists()

    # The routes

    async def events(self, request: Request) -> Response:
        resumed = {"since": seen} if (seen := request.headers.get("last-event-id")) else {}
        query = guard.parse_query(request, _EventsQuery, **resumed)
        names = frozenset(name for each in query.type for name in each.split(","))
        known = {*_RECORDED, *self._run.schemas, *self._summary.types}
        for name in names - known:
            raise HTTPException(
                400, f"No event of type {name!r} is recorded. {suggest(name, known)}"
            )
        feed = self._feed
        feed.poll()
        if query.since >= feed.position and feed.ended:
            return Response(status_code=204)  # which tells an `EventSource` to stop reconnecting
        if query.since >= feed.position and feed.killed:
            raise HTTPException(410, "The run's process is gone, and it wrote no AfterRun.")
        guard.check_room(feed.streams, "streams")
        return _EventStream(feed, names or None, query.since)

    async def status(self, request: Request) -> Response:
        status = await self._status()
        if "dashboard" in request.query_params:
            self._looked_at = time.monotonic()
            self._has_shown_end = status.status in get_args(events.Status) and not status.loading
        return Response(status.model_dump_json(), media_type="application/json")

    async def metrics(self, request: Request) -> Response:
        text = Exposition(await self._status()).render()
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def schema(self, request: Request) -> Response:
        built_in = {k: v.model_json_schema(mode="serialization") for k, v in _RECORDED.items()}
        commands = Command.__subclasses__()
        return JSONResponse(
            {
                "events": built_in | self._run.schemas,
                "commands": {
                    c.model_fields["type"].default: c.model_json_schema() for c in commands
                },
            }
        )

    async def curves(self, request: Request) -> Response:
        query, curves = guard.parse_query(request, _CurvesQuery), self._summary.curves
        names = curves.keys() & query.name
        return JSONResponse(
            {n: curves[n].view(query.points, query.start, query.end) for n in names}
        )

    async def media(self, request: Request) -> Response:
        seq = guard.parse_query(request, _MediaQuery).seq
        for kept in self._summary.media.values():
            for event in kept:
                if event.seq == seq:
                    return Response(events.to_json(event), media_type="application/json")
        raise HTTPException(404, f"No media with seq {seq} is kept. /events has all of them.")

    async def commands(self, request: Request) -> Response:
        command = await guard.read_command(request)
        with anyio.move_on_after(0.01):  # for one who waited in vain for the run to begin
            await request.receive()
            raise HTTPException(408, "The sender has left.")
        guard.check_room(self._waiting_commands, "waiting commands")
        self._waiting_commands += 1
        try:
            outcome, seq = await self._run.send(command)
        finally:
            self._waiting_commands -= 1
        if outcome.applied:  # so that the next look at the status shows it
            with anyio.move_on_after(_CATCH_UP_S), contextlib.suppress(JournalError):
                await self._feed.reach(seq)
        return Response(outcome.model_dump_json(), media_type="application/json")


_RECORDED = {k: cls for k, cls in events.BUILT_IN.items() if cls not in events.UNRECORDED}
