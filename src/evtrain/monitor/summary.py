"""Folding a run's events into its status."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from evtrain import events
from evtrain.bus.routes import RouteTable, marked_routes, on
from evtrain.journal.reader import Record
from evtrain.monitor.status import MediaEntry, Notice, RunStatus, SavedCheckpoint
from evtrain.subscribers.tracker import Tracker
from evtrain.values import as_dict

KEPT = 20  # of notices, of checkpoints beside the best, and of each name's media
_PACE_EVERY_S, _PACE_SAMPLES = 0.25, 120


class Summary(Tracker):
    def __init__(self) -> None:
        self.types: set[str] = set()
        self.media: dict[str, deque[events.MediaLogged]] = {}
        self.notices: deque[Notice] = deque(maxlen=KEPT)
        self._facts: dict[str, Any] = {}
        self._metrics: dict[str, float] = {}
        self._checkpoints: list[SavedCheckpoint] = []
        self._newest: events.Event = events.Event()  # the one whose counters are shown
        self._seq = 0
        self._stalled = False
        self._pace: deque[tuple[float, int]] = deque(maxlen=_PACE_SAMPLES)
        self._table = RouteTable(marked_routes(self))

    def add(self, records: Iterable[Record]) -> None:
        table = self._table
        for record in records:
            self._seq = record.seq
            self.types.add(record.type)
            if table[events.BUILT_IN.get(record.type, events.Event)]:
                event = record.event()
                for target in table[type(event)]:
                    target.function(event)

    def status(self) -> RunStatus:
        status = RunStatus(
            **self._facts,
            **self._newest.model_dump(include={"epoch", "iter", "step"}),
            seq=self._seq,
            metrics=self._metrics,
            checkpoints=self._checkpoints,
            notices=[*self.notices],
            media={
                name: MediaEntry(kind=kept[-1].kind, seqs=[each.seq for each in kept])
                for name, kept in self.media.items()
            },
        )
        if status.status == "running" and self._stalled:
            status.status = "stalled"
        if status.status == "running" and self._pace:
            began, step = self._pace[0]
            if self._newest.time > began and status.step > step:
                pace = status.steps_per_second = (status.step - step) / (self._newest.time - began)
                if status.total_steps is not None:
                    status.seconds_left = max(0, status.total_steps - status.step) / pace
        return status

    def add_scalars(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        self._metrics.update(scalars)

    def begin(self, event: events.BeforeRun) -> None:
        self._facts |= {"status": "running", "error": None, "log_dir": event.log_dir}
        self._facts["verb"], self._stalled = event.verb, False
        if event.verb == "fit" or not self._newest.step:  # a test may come from a new trainer
            self._newest, self._facts["hparams"] = event, event.hparams
        self._pace.clear()

    def end(self, event: events.AfterRun) -> None:
        self._facts |= {"status": event.status, "error": event.error}
        if self._facts.get("verb") == "fit":
            self._newest = event
        text = f"The {self._facts.get('verb', 'run')} ended: {event.status}"
        self._tell(event, text, event.error or "", is_trouble=event.status == "failed")

    @on(events.BeforeTrain)
    def before_train(self, event: events.BeforeTrain) -> None:
        self._facts |= {"max_epochs": event.max_epochs, "total_steps": event.total_steps}
        if event.resumed_from is not None:
            self._tell(event, "Resumed from a checkpoint", event.resumed_from)

    @on(events.AfterTrainIter)
    def count_step(self, event: events.AfterTrainIter) -> None:
        self._newest, self._stalled = event, False
        if event.updated:
            if self._every_n_steps > 1:  # the latest values are not thinned as the curves are
                self._metrics.update(as_dict(event.metrics))
            if not self._pace or event.time - self._pace[-1][0] >= _PACE_EVERY_S:
                self._pace.append((event.time, event.step))

    @on(events.BeforeTrain, events.BeforeVal, events.AfterVal, events.BeforeTest)
    def change_stage(self, event: events.Event) -> None:
        stage = {events.BeforeVal: "val", events.BeforeTest: "test"}.get(type(event), "train")
        self._facts["stage"] = stage

    @on(events.AfterValIter, events.AfterTestIter)
    def count_batch(self, event: events.Event) -> None:
        self._stalled = False

    def add_media(self, event: events.MediaLogged) -> None:
        self.media.setdefault(event.name, deque(maxlen=KEPT)).append(event)

    @on(events.CheckpointSaved)
    def checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        kept = [each for each in self._checkpoints if each.path != event.path]
        if event.best:
            kept = [each.model_copy(update={"best": False}) for each in kept]
        kept.append(SavedCheckpoint(**event.model_dump()))
        self._checkpoints = [each for each in kept[:-KEPT] if each.best] + kept[-KEPT:]

    @on(events.CommandApplied)
    def command_applied(self, event: events.CommandApplied) -> None:
        name = event.command.type
        if name in ("pause", "resume"):
            self._facts["status"] = "paused" if name == "pause" else "running"
            self._pace.clear()
        self._stalled = False
        given = event.command.model_dump(exclude={"type"}, exclude_defaults=True)
        self._tell(event, " ".join(["Command:", name, *(f"{k}={v}" for k, v in given.items())]))

    @on(events.SubscriberFailed)
    def subscriber_failed(self, event: events.SubscriberFailed) -> None:
        self._tell(event, f"{event.subscriber} failed: {event.error}", event.traceback, True)

    @on(events.NonFiniteLoss)
    def non_finite_loss(self, event: events.NonFiniteLoss) -> None:
        self._tell(event, f"The loss is {event.loss}" + ", skipped" * event.skipped, "", True)

    @on(events.Stalled)
    def stalled(self, event: events.Stalled) -> None:
        self._stalled = True
        self._tell(event, f"No step has ended for {event.seconds:.0f} s", event.stack, True)

    def _tell(
        self, event: events.Event, text: str, detail: str = "", is_trouble: bool = False
    ) -> None:
        stamp = event.model_dump(include={"seq", "time", "step"})
        text = f"Rank {event.rank}: {text}" if event.rank else text
        self.notices.append(Notice(**stamp, text=text, detail=detail, is_trouble=is_trouble))
