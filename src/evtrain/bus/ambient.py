"""`ev.send` and `ev.publish`: finding the bus without being handed the trainer."""

import contextlib
import contextvars
import io
import os
import sys
from collections.abc import Iterator

from evtrain.bus.actor import current_actor
from evtrain.bus.core import Bus
from evtrain.bus.inbox import Ticket
from evtrain.bus.stdio import swap_stream
from evtrain.commands import Command
from evtrain.errors import EvtrainError
from evtrain.events import Event

_training_bus: contextvars.ContextVar[Bus | None] = contextvars.ContextVar(
    "evtrain_bus", default=None
)
_active: list[Bus] = []
_inherited_streams: list[object] = []


def send(command: Command) -> Ticket:
    """Send a command to the run that this step, hook or subscriber belongs to."""
    return _find("send").inbox.send(command)


def publish(event: Event) -> None:
    """Publish an event in the run that this step, hook or subscriber belongs to."""
    _find("publish").publish(event)


def _find(verb: str) -> Bus:
    actor, active = current_actor.get(), list(_active)
    bus = _training_bus.get() or (actor.delivery.bus if actor else None)
    if bus is not None:
        return bus
    if len(active) == 1:  # any other thread: there is no doubt which run it means
        return active[0]
    raise EvtrainError(
        f"ev.{verb} cannot tell which run is meant: {len(active)} are active in this process. "
        f"Use `trainer.{verb}`."
    )


@contextlib.contextmanager
def activate(bus: Bus) -> Iterator[None]:
    token = _training_bus.set(bus)
    _active.append(bus)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a forked child has cleared the list
            _active.remove(bus)
        _training_bus.reset(token)


def _after_fork() -> None:
    """A loader worker has the buses' memory, with any lock that was held, but no threads."""
    if not _active:
        return
    for bus in _active:
        bus.detach()
    _active.clear()
    _training_bus.set(None)
    # A subscriber may have been half-way through a print. The worker would hang on that
    # stream's lock, or write its buffer a second time, when it prints, logs or exits.
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(getattr(stream, "buffer", None), io.BufferedWriter):
            _inherited_streams.append(stream)  # collecting it would flush it
            raw = io.FileIO(stream.fileno(), "w", closefd=False)
            fresh = io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)
            swap_stream(name, stream, fresh)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
