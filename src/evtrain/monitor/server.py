"""`ev.MonitorServer`: the trainer's side of the monitor. `process.py` does the serving."""

import contextlib
import dataclasses
import os
import socket
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError

from evtrain import events
from evtrain.bus.child import POLL_S, Child
from evtrain.bus.delivery import Delivery
from evtrain.bus.routes import on
from evtrain.bus.subscriber import Service, Subscription
from evtrain.errors import ConfigurationError, SubscriberError
from evtrain.files import remove_if_possible
from evtrain.journal.writer import Journal
from evtrain.launch import own_rank
from evtrain.monitor.address import Address, listen

_EXIT_S = 15.0  # a bound only: the process leaves by itself, however slow its clients are

_listeners = weakref.WeakSet[socket.socket]()


def _close_listeners() -> None:
    """A loader worker that is forked before the first verb would keep the port from later ones."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_listeners)


class _PassingJournal(Journal, Service):
    """What the monitor serves for a run that keeps no journal."""

    def __init__(self, verb: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="evtrain-monitor-")
        super().__init__(Path(self._folder.name), verb)

    def stop(self) -> None:
        self._folder.cleanup()


class MonitorServer(Service):
    """Serves a run's events, status and dashboard over HTTP, and takes commands.

    The port is bound at once, and answers while a verb runs. The server is a process of its own
    that reads the journal, so its clients never compete with training for the GIL.
    """

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._listener: socket.socket | None = None
        self._endpoint, url = (host, port), f"http://{host}:{port}"
        if own_rank() == 0:  # the others run the same script, and must leave it the port
            self._listener, url = listen(host, port)
            self._endpoint = host, self._listener.getsockname()[1]
            weakref.finalize(self, self._listener.close)
            _listeners.add(self._listener)
        self.address = Address(url=url)
        self._child: Child | None = None
        self._undo = contextlib.ExitStack()
        self._leaving = False
        self._next_report = 0.0
        self._described: set[type[events.Event]] = set()

    @property
    def url(self) -> str:
        return self.address.url

    @property
    def token(self) -> str:
        return self.address.token

    @property
    def link(self) -> str:
        """The dashboard's address. It holds the token."""
        return self.address.link

    def start(self, delivery: Delivery) -> None:
        if self._child is not None:
            raise ConfigurationError("This MonitorServer serves another run. Make one for each.")
        self._delivery, self._leaving = delivery, False
        self._described.clear()
        listener, self._listener = self._listener or listen(*self._endpoint)[0], None
        with listener, contextlib.ExitStack() as undo:
            journal = _prompt_journal(delivery)
            self.address.passing_journal, file = isinstance(journal, _PassingJournal), None
            if log_dir := delivery.announced.get("log_dir"):
                file = self.address.write(Path(log_dir))
                undo.callback(remove_if_possible, file)
            child = self._child = Child(
                "evtrain.monitor.process",
                delivery.bus,
                {},
                self._ended,
                self._report,
                [listener.fileno()],
            )
            child.send(
                "begin", listener.fileno(), self.address, file, journal.log_dir, self._facts()
            )
            self._undo = undo.pop_all()

    @on(events.AfterRun)
    def after_run(self, event: events.AfterRun) -> None:
        if (child := self._child) is not None:
            self._leaving = True
            child.send("facts", self._facts())
            child.send("end")
            child.stop(_EXIT_S)

    def stop(self) -> None:
        self._leaving = True
        if self._child is not None:
            self._child.stop(0)
        self._child = None
        self._undo.close()

    def _ended(self, how: str) -> None:
        if not self._leaving:
            for actor in self._delivery.actors_of(self):
                actor.fail_for_good(SubscriberError(how))

    def _report(self) -> None:
        if self._child is not None and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + POLL_S
            self._child.send("facts", self._facts())

    def _facts(self) -> dict[str, Any]:
        """What the journal does not say: the subscribers' lag, and the user's event types."""
        schemas: dict[str, Any] = {}
        for name, cls in events.event_types().items():
            if cls not in self._described and cls.__module__ != events.__name__:
                self._described.add(cls)
                schemas[name] = {}
                with contextlib.suppress(PydanticUserError):  # a field that has no schema
                    schemas[name] = cls.model_json_schema(mode="serialization")
        subscribers = {
            name: {"lag": actor.mailbox.backlog, **dataclasses.asdict(actor.stats)}
            for name, actor in self._delivery.by_name().items()
        }
        return {"subscribers": subscribers, "schemas": schemas}


def _prompt_journal(delivery: Delivery) -> Journal:
    """The run's journal, from now on written in every round."""
    owners = (actor.mailbox.subscription.owner for actor in delivery.actors)
    journal = next((owner for owner in owners if isinstance(owner, Journal)), None)
    if journal is None:
        journal = _PassingJournal(delivery.announced.get("verb", "fit"))
        journal.begin(delivery.bus.seq)
        delivery.add(Subscription.of(journal))
    for actor in delivery.actors_of(journal):
        actor.mailbox.subscription.patience_s = 0.0
    delivery.bus.set_mailboxes(delivery.bus.mailboxes)
    return journal
