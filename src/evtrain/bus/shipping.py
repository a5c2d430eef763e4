"""Pickling a subscriber for another process, with the code that could not be imported there."""

import contextlib
import io
import marshal
import sys
from types import CodeType
from typing import Any

import cloudpickle

from evtrain.bus.subscriber import Subscription
from evtrain.errors import ConfigurationError, describe
from evtrain.events import Event, event_types


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, part: object) -> Any:
        if isinstance(part, CodeType):  # cloudpickle would drop the file's name from tracebacks
            return marshal.loads, (marshal.dumps(part),)
        return super().reducer_override(part)


def _dumps(content: object, defined_in: set[str]) -> bytes:
    """A script's and a notebook's code goes by value anyway. So must a module loaded by path."""
    names = (name for name in defined_in if name != "__main__" and name in sys.modules)
    with contextlib.ExitStack() as undo:
        for name in names:
            package = name.partition(".")[0]
            if not any(finder.find_spec(package, None) for finder in sys.meta_path):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        _Pickler(buffer := io.BytesIO()).dump(content)
    return buffer.getvalue()


def pack(subscription: Subscription) -> bytes:
    routes = subscription.table.routes
    parts = subscription.owner, *(route.function for route in routes)
    try:
        return _dumps((subscription.owner, routes), {getattr(p, "__module__", "") for p in parts})
    except Exception as error:
        raise ConfigurationError(
            f"{subscription.name} has process=True, but it or something that it refers to cannot "
            f"be pickled. {describe(error)}. Open files and connections inside the handler, and "
            "use ev.send and ev.publish in place of the trainer."
        ) from error


def pack_event_types(subscription: Subscription) -> dict[str, bytes]:
    """The user's event classes. One that cannot go arrives as an `UnknownEvent`."""
    packed = {}
    for name, cls in event_types().items():
        if cls.__module__ != Event.__module__ and subscription.table[cls]:
            with contextlib.suppress(Exception):
                packed[name] = _dumps(cls, {cls.__module__})
    return packed
