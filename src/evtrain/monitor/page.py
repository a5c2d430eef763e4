"""The dashboard as one page, so that its link is all that a browser needs."""

import base64
import functools
import hashlib
from importlib.resources import files

from starlette.responses import HTMLResponse

_STYLES = "uplot/uPlot.min.css", "dashboard.css"
_SCRIPTS = "uplot/uPlot.iife.min.js", "elements.js", "charts.js", "media.js", "dashboard.js"


def _read(*names: str) -> str:
    folder = files("evtrain.monitor") / "static"
    return "\n".join((folder / name).read_text("utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@functools.cache
def page() -> HTMLResponse:
    style, script = _read(*_STYLES), _read(*_SCRIPTS)
    html = _read("dashboard.html").replace("<style></style>", f"<style>{style}</style>")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return HTMLResponse(
        html.replace("<script></script>", f"<script>{script}</script>"),
        headers={
            "Content-Security-Policy": policy,
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
        },
    )
