"""The step boundary on several ranks: whatever one is told, all do, at the same step.

In training, a rank that has something to say sets a flag that travels with the gradients. Only
then do the hosts meet, in one collective. They also meet where they wait for each other anyway.
"""

import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from queue import Empty
from typing import TYPE_CHECKING, Any, NamedTuple

from evtrain.bus.inbox import Ticket
from evtrain.commands import Command
from evtrain.data.feed import Feed
from evtrain.distributed.ballot import MAX_METRICS, STRAYED, Ballot
from evtrain.distributed.ranks import portable
from evtrain.errors import ConfigurationError
from evtrain.loop.control import CONGESTED_POLL_S, PAUSED_POLL_S, Control
from evtrain.loop.pacing import paced

if TYPE_CHECKING:
    from evtrain.loop.session import Session

LAG = 2  # ballots that a device which lags may be behind by, so that reading one drains no queue


class _Note(NamedTuple):
    """What a rank brings to a meeting."""

    commands: list[tuple[Command, bool]]  # and whether its hook has run before
    is_out_of_time: bool
    wants_save: bool
    is_congested: bool
    names: list[str]
    extra: Any


class SharedControl(Control):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self.proposed: list[str] = []  # metrics that have no place on the ballot yet
        self.places: dict[str, int] = {}
        self._ranks = session.ranks
        self._ballots: deque[Ballot] = deque()
        self._has_voted = self._is_held_up = False
        self._unsaid: list[Ticket] = []
        self._agenda: deque[Ticket] = deque()

    def start_clock(self) -> None:
        super().start_clock()
        self.stopping = any(self._ranks.exchange(self.stopping, "the start of a fit"))
        self.adopt([])

    # The ballot

    def propose(self, names: Iterable[str]) -> None:
        if len(self.places) < MAX_METRICS:
            self.proposed += [name for name in names if name not in self.proposed]

    def adopt(self, proposals: Iterable[list[str]]) -> None:
        terms = self._session.run.terms
        names = dict.fromkeys(itertools.chain(terms.get("names", ()), *proposals))
        terms["names"], self.proposed = list(names)[:MAX_METRICS], []
        self.places.update((name, place) for place, name in enumerate(terms["names"]))

    def wants_meeting(self) -> bool:
        has_news = bool(self.proposed) or not self._queue.empty()
        return has_news or self._is_out_of_time() or self._wants_save() or self._is_congested()

    def note(self, ballot: Ballot) -> None:
        self._ballots.append(ballot)
        self._has_voted = True

    def _is_called(self) -> bool:
        """Without a ballot since the last boundary, nobody has had the chance to call."""
        has_voted, self._has_voted = self._has_voted, False
        return self._count(LAG if self._session.device.lags else 0) or not has_voted

    def _count(self, leave: int) -> bool:
        is_called = False
        while len(self._ballots) > leave:
            ballot = self._ballots.popleft()
            is_called |= ballot.calls_meeting
            if ballot.has_strayed:
                raise ConfigurationError(STRAYED)
        return is_called

    def _is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def _wants_save(self) -> bool:
        return self.saver is not None and self.saver.is_overdue()

    def _is_congested(self) -> bool:
        return bool(self._bus.blocking) and self._bus.congested()

    # Boundaries

    def boundary(self) -> None:
        if self._is_called() or (self.saver is not None and self.saver.is_due()):
            self.meet()
        if self.saver is not None:
            self.saver.save_if_due()
        self.hold()

    def serve(self, waits: bool = True) -> None:
        if self._is_called():
            self.meet()
        if waits:
            self.hold()

    def serve_alone(self) -> None:
        self.served_at = time.monotonic()

    def stop_or_raise(self, error: Exception) -> None:
        raise error  # the others wait in a collective

    def check(self) -> None:
        if self.has_parted:
            return super().check()
        signals, own = self._session.signals, self._bus.inbox.error
        word = signals.received, own and portable(own, self._ranks.rank)
        numbers, errors = zip(*self._ranks.exchange(word, "a step boundary"), strict=True)
        for number in filter(None, numbers):
            signals.adopt(number)
        if error := own or next(filter(None, errors), None):
            raise error

    def hold(self) -> None:
        """While paused the ranks go on meeting, so no collective waits for long."""
        self.served_at = time.monotonic()
        while not self.stopping:
            is_paused = self._paused and not self._pause_lifted
            if not (is_paused or self._is_held_up):
                return
            with self._session.stopwatch.during("paused" if is_paused else "subscribers"):
                self._take(PAUSED_POLL_S if is_paused else CONGESTED_POLL_S)
                notes = self._exchange_notes(None)
            self._act_on(notes)
            if is_paused:
                self.served_at = time.monotonic()

    def paced(
        self, feed: Feed, idle: Callable[[Any], None], at_most: int | None = None
    ) -> Iterator[Any]:
        return paced(self._session, self, feed, idle, at_most)

    # Meetings

    def meet(self, extra: Any = None) -> list[Any]:
        """Returns each rank's `extra`."""
        self._has_voted = False
        notes = self._exchange_notes(extra)
        self._act_on(notes)
        return [note.extra for note in notes]

    def _take(self, wait_s: float) -> None:
        """An error is left to `check`, which finds it in the inbox."""
        with contextlib.suppress(Empty):
            while True:
                if isinstance(item := self._queue.get(timeout=wait_s), Ticket):
                    self._unsaid.append(item)
                wait_s = 0

    def _exchange_notes(self, extra: Any) -> list[_Note]:
        self._take(0)
        self._count(0)  # what they call for is on the table now
        commands = [(each.command, each.repeated) for each in self._unsaid]
        flags = self._is_out_of_time(), self._wants_save(), self._is_congested()
        has_trouble = self._bus.inbox.error is not None
        own = _Note(commands, *flags, self.proposed, extra), has_trouble
        notes, troubles = zip(*self._ranks.exchange(own, "a step boundary"), strict=True)
        if any(troubles):
            self.check()
        return list(notes)

    def _act_on(self, notes: list[_Note]) -> None:
        self._agenda += self._merged(notes)
        self.adopt(note.names for note in notes)
        self.stopping |= any(note.is_out_of_time for note in notes)
        self._is_held_up = any(note.is_congested for note in notes)
        while self._agenda:
            self._serve_ticket(self._agenda.popleft())
        if self.saver and any(note.wants_save for note in notes) and not self.stopping:
            self.saver.save()

    def _merged(self, notes: list[_Note]) -> list[Ticket]:
        """A hook runs on every rank, so a command that several of them bring counts once."""
        tickets: dict[tuple[str, int], Ticket] = {}
        own, self._unsaid = self._unsaid, []
        for rank, note in enumerate(notes):
            counts = Counter[str]()
            for index, (command, repeated) in enumerate(note.commands):
                counts[text := command.model_dump_json()] += 1
                ticket = tickets.setdefault((text, counts[text]), Ticket(command))
                ticket.repeated |= repeated
                if rank == self._ranks.rank:
                    ticket.add_done_callback(own[index].resolve)
        return list(tickets.values())

    def finish(self) -> None:
        while self._unsaid or self._agenda:
            (self._unsaid or self._agenda).pop().reject("the run has ended")
        super().finish()
