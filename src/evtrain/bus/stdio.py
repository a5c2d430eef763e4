"""Replacing stdout or stderr everywhere that it is held."""

import logging
import sys
from typing import Any


def swap_stream(name: str, old: Any, new: Any) -> None:
    if getattr(sys, name) is old:
        setattr(sys, name, new)
    # Handlers hold on to the stream that they were made with.
    for logger in [logging.root, *list(logging.root.manager.loggerDict.values())]:
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is old:
                handler.stream = new
