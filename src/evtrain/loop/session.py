"""One call of a verb: what its loops share, and how it begins and ends."""

from collections.abc import Callable, Iterable
from typing import Any

from evtrain.bus.aio import EventLoopHost
from evtrain.bus.ambient import activate
from evtrain.bus.core import Bus
from evtrain.bus.subscriber import SubscriberStats, Subscription
from evtrain.device.backends import Device
from evtrain.device.rng import seed_everything
from evtrain.errors import describe
from evtrain.events import AfterRun, Event, MediaLogged, MetricsLogged, Status, Verb
from evtrain.loop.control import Control
from evtrain.loop.hooks import Hooks
from evtrain.loop.run import Run, active_run
from evtrain.loop.settings import Settings
from evtrain.metrics.readout import Readout
from evtrain.metrics.recorder import Recorder, Tally

_STAGES = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class Session:
    def __init__(
        self, verb: Verb, run: Run, settings: Settings, device: Device, bus: Bus, hooks: Hooks
    ) -> None:
        self.verb = verb
        self.run = run
        self.settings = settings
        self.device = device
        self.bus = bus
        self.hooks = hooks
        self.readout = Readout(device, bus)
        tally = run.tally if verb == "fit" else Tally()
        self.recorder = Recorder(_STAGES[verb], self.readout, run.latest, tally, publishes=True)
        self.control = Control(self)
        self.error: BaseException | None = None
        self.statistics: dict[str, SubscriberStats] = {}

    @property
    def status(self) -> Status:
        if self.error is not None and not isinstance(self.error, KeyboardInterrupt):
            return "failed"
        return "stopped" if self.error or self.control.stopping else "finished"

    def prepare(self) -> None:
        self.device.place(self.run.model)
        self.run.device = self.device.torch_device
        if self.settings.seed is not None and not self.run.iter:  # a later fit goes on drawing
            seed_everything(self.settings.seed)

    def emit(self, cls: type[Event], **fields: Any) -> None:
        """Publish an event and run its hooks. If nobody listens, it is not even built."""
        if self.hooks.table[cls]:
            self._call_hooks(self.bus.emit(cls, fields))
        elif self.bus.listeners[cls]:
            self.bus.post(cls, fields)

    def _call_hooks(self, event: Event) -> None:
        recorder = self.recorder
        for function, _, every_n_steps in self.hooks.table[type(event)]:
            if every_n_steps == 1 or event.falls_on(every_n_steps):
                function(event, self.run)
                # After each hook, so that the next one finds the values in `run.metrics`.
                if (recorder.logged or recorder.media) and not recorder.in_batch:
                    self.publish_logged(after_batch=event.frequent)

    def publish_logged(self, after_batch: bool) -> None:
        recorder = self.recorder
        if recorder.logged:
            if not after_batch:
                metrics = recorder.commit_loose()
            elif recorder.stage == "train":
                metrics = recorder.commit_train(closes=True, keep=True, watch=None)
            else:
                recorder.commit_batch()  # only its mean is of use: it has no x of its own
                metrics = None
            if metrics is not None and recorder.publishes and self.bus.listeners[MetricsLogged]:
                fields = {"metrics": metrics, "prog_bar": recorder.tally.prog_bar}
                self.bus.emit(MetricsLogged, fields | {"per_step": after_batch})
        self.publish_media()

    def publish_media(self) -> None:
        media, self.recorder.media = self.recorder.media, []
        for name, (ready, fields) in media if self.bus.listeners[MediaLogged] else ():
            self.bus.emit_later(MediaLogged, ready, fields, name=name)

    def settle(self) -> None:
        """Wait for the device's numbers, and raise if they or another thread fail the run."""
        self.readout.settle()
        if self.bus.inbox.error is not None:
            raise self.bus.inbox.error

    def execute(
        self,
        body: Callable[[], None],
        host: EventLoopHost,
        built_in: Iterable[Subscription],
        **announced: Any,
    ) -> None:
        """Run `body` between `BeforeRun` and `AfterRun`. A failure is left in `error`."""
        run, bus = self.run, self.bus
        run.session, run.stage = self, self.recorder.stage
        token = active_run.set(run)
        with activate(bus):
            try:
                first = bus.begin(host, run, self.settings.drain_timeout, built_in, announced)
                self._attempt(lambda: self._call_hooks(first))
                if self.error is None:
                    self._attempt(body)
                self.recorder.in_batch = False
                self._attempt(self.control.finish)
                self._attempt(self._wait_for_device)
                bus.settle()
                self._attempt(self.settle)
                # Hooks go first here: one that raises changes the status that is published.
                self._attempt(lambda: self._call_hooks(bus.build(AfterRun, self._outcome())))
                self._attempt(self._wait_for_device)
                bus.end(self._outcome())
                self._attempt(self.settle)
            except BaseException as error:  # Ctrl-C while draining
                self.error = error
            finally:
                self.statistics = bus.close()
                active_run.reset(token)
                run.session = run.stage = run.loader = run.batch = None
                run.outputs = {}

    def _wait_for_device(self) -> None:
        self.device.fence().synchronize()

    def _attempt(self, action: Callable[[], None]) -> None:
        """Shutdown goes on after a failure. The first error is raised, with notes of the rest."""
        try:
            action()
        except BaseException as error:
            note = f"Then, while shutting down: {describe(error)}"
            if self.error is None:
                self.error = error
            elif error is not self.error and note not in getattr(self.error, "__notes__", ()):
                self.error.add_note(note)

    def _outcome(self) -> dict[str, Any]:
        return {"status": self.status, "error": self.error and describe(self.error)}
