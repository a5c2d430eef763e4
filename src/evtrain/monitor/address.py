"""Where a monitor listens, and the token that opens it."""

import ipaddress
import secrets
import socket
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel, Field, HttpUrl, ValidationError

from evtrain.errors import ConfigurationError, MonitorError, require
from evtrain.files import replacing

ADDRESS_FILE = "monitor.json"


class Address(BaseModel):
    url: str
    token: str = Field(default_factory=lambda: secrets.token_hex(24), repr=False)
    passing_journal: bool = False  # the folder's own journal, if any, is not this run's

    @classmethod
    def parse(cls, link: str, token: str | None) -> "Address":
        try:
            parts = HttpUrl(link.strip())
        except ValidationError as error:
            where, why = link.partition("?")[0], error.errors()[0]["msg"]
            raise MonitorError(f"{where} is not the http:// address of a monitor. {why}.") from None
        token = token or dict(parts.query_params()).get("token", "")
        url = f"{parts.scheme}://{parts.host}:{parts.port}{(parts.path or '').rstrip('/')}"
        return cls(url=url, token=quote(token.strip()))

    @property
    def link(self) -> str:
        return f"{self.url}/?token={self.token}"

    def write(self, folder: Path) -> Path:
        """To a file that only its owner can read, from its first byte on."""
        with replacing(folder / ADDRESS_FILE, mode=0o600) as file:
            file.write(self.model_dump_json().encode())
        return folder / ADDRESS_FILE


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A bound socket and its URL. Left to bind it, uvicorn would exit on a busy port."""
    require("The monitor", "monitor", "starlette", "uvicorn", "prometheus_client", "httpx2")
    family = socket.AF_INET6 if ":" in str(host) else socket.AF_INET
    try:
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.listen(socket.SOMAXCONN)
        except BaseException:
            listener.close()
            raise
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigurationError(
            f"The monitor cannot listen on host {host!r}, port {port!r}: {error}. "
            "Port 0 takes a free one."
        ) from None
    bound, port = listener.getsockname()[:2]
    if ipaddress.ip_address(bound).is_unspecified:
        host = socket.gethostname()
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{port}"
