"""With `EVTRAIN_TEST_LAG` set, one kind of thread is late, so that a race shows each time."""

import asyncio
import functools
import threading
import time

from evtrain.bus.actor import Actor
from evtrain.bus.core import Bus
from evtrain.bus.delivery import Delivery
from evtrain.loop.session import Session


def delay(cls, name, seconds, applies=lambda *args: True):
    method = getattr(cls, name)

    @functools.wraps(method)
    def late(*args, **kwargs):
        if applies(*args):
            time.sleep(seconds)
        return method(*args, **kwargs)

    setattr(cls, name, late)


def is_built_in(actor):
    return type(actor.mailbox.subscription.owner).__module__.startswith("evtrain.")


def built_ins():
    delay(Actor, "_deliver_waiting", 0.04, is_built_in)


def handlers():
    delay(Actor, "_deliver_waiting", 0.04, lambda actor: not is_built_in(actor))


def bus():
    delay(Bus, "dispatch", 0.04, lambda bus: threading.current_thread().name == "evtrain-bus")


def training():
    delay(Session, "execute", 0.04)
    delay(Session, "_part", 0.04)
    delay(Delivery, "close", 0.04)
    delay(Session, "emit", 0.002, lambda session, cls, *news: not cls.frequent)


def event_loop():
    delay(asyncio.Event, "set", 0.04, lambda event: not event.is_set())


KINDS = {kind.__name__: kind for kind in (built_ins, handlers, bus, training, event_loop)}
