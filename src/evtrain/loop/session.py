"""One call of a verb: what its loops share, and how it begins and ends."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from evtrain.bus.aio import EventLoopHost
from evtrain.bus.ambient import activate
from evtrain.bus.core import Bus, Counters
from evtrain.bus.delivery import Delivery
from evtrain.bus.subscriber import SubscriberStats, Subscription
from evtrain.data.feed import Divide
from evtrain.device.backends import Device
from evtrain.device.precision import autocast
from evtrain.device.rng import seed_everything
from evtrain.distributed.data import share_out
from evtrain.distributed.fsdp import HINT, sharding_of
from evtrain.distributed.job import Job
from evtrain.distributed.ranks import ALONE
from evtrain.distributed.strategy import draw_apart, spread
from evtrain.distributed.vigil import Vigil
from evtrain.errors import describe
from evtrain.events import AfterRun, Event, MediaLogged, MetricsLogged, Status, Timing, Verb
from evtrain.loop.agreement import SharedControl
from evtrain.loop.control import Control, Resumption
from evtrain.loop.current import log_traced, made_current
from evtrain.loop.hooks import Hooks
from evtrain.loop.run import Run
from evtrain.loop.settings import Settings
from evtrain.loop.signals import Signals
from evtrain.loop.stopwatch import Stopwatch
from evtrain.loop.watchdog import Watchdog
from evtrain.loop.weights import running_stats
from evtrain.metrics.readout import Readout
from evtrain.metrics.recorder import Recorder, Tally
from evtrain.values import Metrics

_STAGES = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


class Session:
    def __init__(
        self,
        verb: Verb,
        run: Run,
        settings: Settings,
        device: Device,
        bus: Bus,
        hooks: Hooks,
        job: Job | None,
    ) -> None:
        self.verb = verb
        self.run = run
        self.settings = settings
        self.device = device
        self.bus = bus
        self.hooks = hooks
        self.job = job
        self.ranks = job.hosts if job else ALONE
        self.exchange_metrics = partial(job.hosts.exchange, purpose="metrics") if job else None
        self.vigil = Vigil(job, bus) if job else None
        self.readout = Readout(device, bus)
        tally = run.tally if verb == "fit" else Tally()
        self.recorder = Recorder(_STAGES[verb], self.readout, run.latest, tally, publishes=True)
        self.stopwatch = Stopwatch(self)
        self.timing = Timing()
        self.signals = Signals(bus.inbox.send, holds=verb == "fit")
        self.resumption: Resumption | None = None
        self.control = SharedControl(self) if job else Control(self)
        self.finish_copying: Callable[[], None] | None = None  # call before optimizer state changes
        self.error: BaseException | None = None
        self.statistics: dict[str, SubscriberStats] = {}

    @property
    def status(self) -> Status:
        if self.error is not None and not isinstance(self.error, KeyboardInterrupt):
            return "failed"
        if self.signals.preempted and self.control.stopping:
            return "preempted"
        return "stopped" if self.error or self.control.stopping else "finished"

    @contextlib.contextmanager
    def in_job(self) -> Iterator[None]:
        """Around all that involves other ranks, so that an error here leaves none waiting."""
        run = self.run
        run.rank = self.bus.rank = self.ranks.rank
        run.world_size = self.ranks.size
        with self.vigil.kept(lambda: run.iter) if self.vigil else contextlib.nullcontext():
            yield

    def prepare(self, optimizers: Iterable[Optimizer]) -> None:
        run = self.run
        spread(run.model, [*optimizers], self.settings.strategy, self.job, self.device)
        run.device, self.sharding = self.device.torch_device, sharding_of(run.model)
        begins_training = self.verb == "fit" and not run.iter
        if self.settings.seed is not None and (begins_training or not run.seeded):
            seed_everything(self.settings.seed)
            run.seeded = True  # later verbs go on drawing
        draw_apart(self.ranks, run.device)

    def divide(self, trains: bool) -> Divide:
        return partial(share_out, self.ranks, self.settings.shard_data, trains)

    def runnable(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """`step` compiled, at this verb's precision, and with sharded weights gathered."""
        run, options = self.run, self.settings.compile_options
        compiled = step if options is None else torch.compile(step, **options)

        def logging_step(model: Any, batch: Any) -> Any:
            outputs = compiled(model, batch)
            if run.traced_logs:  # the user may have compiled the model, too
                log_traced(run)
            return outputs

        step = autocast(logging_step, self.settings.precision, run.device)
        return self.sharding.around(step) if self.sharding else step

    def share_running_stats(self) -> None:
        """Each rank's norm layers keep their own. Rank 0's are the ones that are saved."""
        if self.job is not None:
            self.job.copy_from_first(running_stats(self.run.model))

    def emit(self, cls: type[Event], is_news: bool = False, /, **fields: Any) -> None:
        """Publish an event and run its hooks. If nobody listens, only news is even built."""
        if self.hooks.table[cls]:
            self._call_hooks(self.bus.emit(cls, fields))
        elif is_news or self.bus.listeners[cls]:
            self.bus.post(cls, fields)

    def _call_hooks(self, event: Event) -> None:
        recorder = self.recorder
        for target in self.hooks.table[type(event)]:
            if target.takes(event):
                if self.finish_copying is not None:
                    self.finish_copying()
                stopwatch = self.stopwatch
                phase, before = stopwatch.enter("hooks"), stopwatch.seconds["hooks"]
                recorder.between_batches = is_loose = not (recorder.in_batch or event.frequent)
                target.function(event, self.run)
                if self.run.traced_logs:
                    log_traced(self.run)
                recorder.between_batches = False
                stopwatch.enter(phase)
                stopwatch.by_hook[target.name] += stopwatch.seconds["hooks"] - before
                # After each hook, so that the next one finds the values in `run.metrics`.
                if is_loose and (recorder.logged or recorder.media):
                    self.publish_loose()

    def publish_loose(self) -> None:
        """Publish what was logged outside any batch that has events."""
        if self.recorder.logged:
            self.publish_scalars(self.recorder.commit_loose(), per_step=False)
        self.publish_media()

    def publish_scalars(self, metrics: Metrics, per_step: bool) -> None:
        recorder = self.recorder
        if recorder.publishes and self.bus.listeners[MetricsLogged]:
            fields = {"metrics": metrics, "prog_bar": recorder.tally.prog_bar, "per_step": per_step}
            self.bus.post(MetricsLogged, fields)

    def publish_media(self) -> None:
        media, self.recorder.media = self.recorder.media, []
        for name, (ready, fields) in media if self.bus.listeners[MediaLogged] else ():
            self.bus.emit_later(MediaLogged, ready, fields, name=name)

    def settle(self) -> None:
        """Wait for the device's numbers, and raise if they or another thread fail the run."""
        self.readout.settle()
        self.control.check()

    def execute(
        self,
        body: Callable[[], None],
        host: EventLoopHost,
        built_in: Iterable[Subscription],
        counters: Counters,
        **announced: Any,
    ) -> None:
        """Run `body` between `BeforeRun` and `AfterRun`. A failure is left in `error`."""
        run, bus = self.run, self.bus
        self.stopwatch.restart()
        run.session, run.stage = self, self.recorder.stage
        watchdog = Watchdog(bus, self.control, self.settings.stall_timeout)
        chores = [watchdog.check, self.stopwatch.report]
        delivery = Delivery(bus, host, self.settings.drain_timeout, chores)
        built_in = [*built_in, Subscription.of(self.vigil)] if self.vigil else built_in
        with activate(bus), made_current(run):
            try:
                self._attempt(
                    lambda: self._call_hooks(delivery.begin(counters, built_in, announced))
                )
                if self.error is None:
                    self._attempt(body)
                self.recorder.in_batch = False
                self._attempt(self.control.finish)
                self._attempt(self._part)
                self.signals.saved = True
                self._attempt(self._wait_for_device)
                chores.clear()  # a drain is no stall, and reports on itself
                self.stopwatch.enter("subscribers")
                delivery.stop_cpu_clocks()
                self._attempt(lambda: delivery.settle(self.signals.hurried))
                self._attempt(self.settle)
                # Hooks go first here: one that raises changes the status that is published.
                if self.hooks.table[AfterRun]:
                    self._attempt(lambda: self._call_hooks(bus.build(AfterRun, self._outcome())))
                self._attempt(self._wait_for_device)
                self._attempt(lambda: delivery.end(self._outcome()))
                self._attempt(self.settle)
            finally:
                run.session = run.stage = run.loader = run.batch = None
                run.outputs, run.traced_logs = {}, None
                self.statistics, self.timing = delivery.close(), self.stopwatch.timing()

    def _part(self) -> None:
        """The ranks' last word with each other, which gives them one status."""
        if self.vigil is not None:
            if self.error is None:
                self._attempt(self.settle)
            self.control.has_parted = True
            if (
                self.sharding
                and isinstance(self.error, RuntimeError)
                and "DTensor" in str(self.error)
            ):
                self.error.add_note(HINT)
            if self.error is not None:
                self.error = self.vigil.explain(self.error)
            self.vigil.stop()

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
