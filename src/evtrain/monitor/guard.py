"""Who may ask the monitor what, and how much."""

import secrets
from typing import Any, TypeVar

import anyio
from pydantic import BaseModel, TypeAdapter, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from evtrain.commands import AnyCommand, Command

T = TypeVar("T", bound=BaseModel)

MAX_BODY_BYTES = 4096
MAX_CLIENTS = 128  # of streams, and apart from them, of commands that wait for their outcome
MAX_CONNECTIONS = 400
SILENCE_S = 60.0  # after which a client that neither sends nor reads is let go

_COMMANDS = TypeAdapter[Command](AnyCommand)


def refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 500)


class Connections(H11Protocol):
    """Past the limit, an idle connection makes room. Holding one open needs no token."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            others: Any = (each for each in self.connections if each is not self)
            idle = (each for each in others if each.cycle is None or each.cycle.response_complete)
            leaver = next(idle, self)
            self.connections.discard(leaver)
            leaver.transport.abort()


class Guard:
    """There is no cookie, which a browser would hand to other pages and to other local ports."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, app = Request(scope), self._app
        try:
            self._check(request)
        except HTTPException as error:
            app = refusal(request, error)
        await app(scope, receive, send)

    def _check(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        reads = request.method in ("GET", "HEAD")
        if scheme.lower() != "bearer":
            token = request.query_params.get("token", "") if reads else ""
        if not secrets.compare_digest(token.strip().encode(), self._token):
            raise HTTPException(
                401,
                "The token is missing or wrong. Send `Authorization: Bearer TOKEN`. It is in "
                "monitor.json in the run's folder, or where `evtrain serve` has said.",
                {"WWW-Authenticate": "Bearer"},
            )
        if not reads and _is_from_another_site(request):
            raise HTTPException(403, "Another web page cannot send commands.")


def _is_from_another_site(request: Request) -> bool:
    if site := request.headers.get("sec-fetch-site"):  # unlike `Host`, a proxy leaves this as it is
        return site != "same-origin"
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def check_room(taken: int, what: str) -> None:
    if taken >= MAX_CLIENTS:
        raise HTTPException(429, f"The limit of {MAX_CLIENTS} {what} is reached.")


def _explain(error: ValidationError) -> str:
    problems = (
        f"{each['loc'][-1]}: {each['msg']}" if each["loc"] else each["msg"]
        for each in error.errors()
    )
    return "; ".join(problems)


def parse_query(request: Request, shape: type[T], **more: str) -> T:
    given = request.query_params
    fields: dict[str, object] = {key: given[key] for key in given if key != "token"}
    fields |= {key: given.getlist(key) for key in ("type", "name") if key in given}
    try:
        return shape.model_validate(fields | more)
    except ValidationError as error:
        raise HTTPException(400, _explain(error)) from None


async def read_command(request: Request) -> Command:
    too_long = HTTPException(413, f"A command has at most {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_long
    body = b""
    with anyio.move_on_after(SILENCE_S) as waiting:
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY_BYTES:
                raise too_long
    if waiting.cancelled_caught:
        raise HTTPException(408, f"The body did not arrive in {SILENCE_S:g} s.")
    try:
        return _COMMANDS.validate_json(body.decode("utf-8-sig"), strict=True)
    except UnicodeDecodeError as error:
        raise HTTPException(400, f"The body is not UTF-8: {error}") from None
    except ValidationError as error:
        code = 400 if error.errors()[0]["type"] == "json_invalid" else 422
        example = '{"type": "stop"}'
        raise HTTPException(code, f"Not a command such as {example}. {_explain(error)}") from None
