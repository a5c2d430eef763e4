"""The process of a subscriber with `process=True`: a bus of its own, fed by the trainer's."""

import contextlib
import io
import pickle
import sys
import traceback
from typing import Any

from evtrain.bus.actor import Actor
from evtrain.bus.aio import EventLoopHost
from evtrain.bus.ambient import activate
from evtrain.bus.core import Bus, check_publishable
from evtrain.bus.delivery import Delivery
from evtrain.bus.parent import Parent
from evtrain.bus.subscriber import Subscription
from evtrain.errors import ConfigurationError
from evtrain.events import Event, read_event, register, to_json


class _Output(io.RawIOBase):
    """The trainer does the printing: above its bars, or into its notebook."""

    def __init__(self, parent: Parent, stream: str) -> None:
        self._parent, self._stream = parent, stream

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._stream == "stdout" else 2

    def write(self, data: Any) -> int:
        self._parent.tell("write", self._stream, str(data, "utf-8", "replace"))
        return len(data)


class _Bus(Bus):
    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self.inbox = self.parent = parent

    def publish(self, event: Event) -> None:
        check_publishable(event)
        unset = Event.model_fields.keys() - event.model_fields_set - {"type"}
        self.parent.tell("publish", event.type, to_json(event, exclude=unset))


class _Delivery(Delivery):
    bus: _Bus

    def report(self, actor: Actor, error: BaseException) -> None:
        _tell_error(self.bus.parent, error)


def _tell_error(parent: Parent, error: BaseException) -> None:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)  # cloudpickle would write classes over the trainer's own
    trace = "".join(traceback.format_exception(error)).rstrip()
    parent.tell("error", pickled, type(error).__name__, str(error), trace)


def _unpack(subscriber: bytes, event_types: dict[str, bytes]) -> Subscription:
    owner, routes = pickle.loads(subscriber)
    for packed in event_types.values():
        with contextlib.suppress(Exception):  # it arrives as an `UnknownEvent`
            register(pickle.loads(packed))
    subscription = Subscription(owner, "worker", routes)
    subscription.patience_s = 0.0  # the trainer's side has waited already
    return subscription


def main() -> None:
    parent = Parent()
    for name in ("stdout", "stderr"):
        output: Any = _Output(parent, name)
        setattr(sys, name, io.TextIOWrapper(output, "utf-8", "replace", line_buffering=True))
    messages = parent.listen()
    _, *packed = next(filter(None, messages))
    bus = _Bus(parent)
    delivery = _Delivery(bus, EventLoopHost(borrowed=False))
    try:
        delivery.start([_unpack(*packed)])
    except BaseException as error:
        _tell_error(parent, error)
        sys.exit(1)
    (actor,) = delivery.actors
    parent.tell("ready")

    def tell_progress(batch_done: bool) -> None:
        stats = actor.stats
        parent.tell("progress", stats.delivered, stats.failed, stats.seconds, batch_done)

    def read(line: tuple[str, bytes]) -> Event | None:
        try:
            return read_event(*line, must_fit=True)
        except ConfigurationError as error:
            actor.stats.failed += 1
            _tell_error(parent, error)
            return None

    marker = None
    with activate(bus):
        for message in messages:
            match message:
                case "events", lines:
                    actor.stats.error = None  # each batch tells of its first error
                    bus.queue([*filter(None, map(read, lines))])
                    bus.dispatch()
                    marker = actor.mailbox.mark()
                    marker.add_done_callback(lambda _: tell_progress(True))
                case ("end",):
                    break
                case () if marker is not None and not marker.done():
                    tell_progress(False)
    delivery.close()


if __name__ == "__main__":
    main()
