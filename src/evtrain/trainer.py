"""The trainer: wiring, and the verbs in their plain and async forms."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, Unpack

from torch import nn

from evtrain.advice import summarise
from evtrain.built_ins import BuiltIns, FolderClaims
from evtrain.bus.aio import EventLoopHost, run_beside_loop
from evtrain.bus.core import Bus, Counters
from evtrain.bus.inbox import Ticket
from evtrain.bus.routes import Handler, Route, check_inline, interest
from evtrain.bus.stream import EventStream, Resumable
from evtrain.bus.subscriber import (
    DEFAULT_CAPACITY,
    OnRanks,
    Overflow,
    Subscriber,
    SubscriberStats,
    Subscription,
)
from evtrain.checkpoint.options import Checkpoint
from evtrain.checkpoint.reading import weights_to_use
from evtrain.checkpoint.restoring import Part, check_model, load_model, only_copies, parts_left_out
from evtrain.commands import Command, Stop
from evtrain.device.backends import select_device
from evtrain.distributed.checks import check_alike, telling_of_a_wait
from evtrain.distributed.fsdp import sharding_of
from evtrain.distributed.strategy import job_for, local_rank
from evtrain.errors import ConfigurationError, EvtrainError
from evtrain.events import UNRECORDED, Event, Status, Timing, Verb
from evtrain.journal.replay import Selection
from evtrain.journal.stream import NO_JOURNAL, History
from evtrain.loop.evaluation import Evaluation, Step
from evtrain.loop.hooks import Hook, Hooks
from evtrain.loop.optimization import Recipe
from evtrain.loop.prediction import plan_prediction
from evtrain.loop.run import Run
from evtrain.loop.session import Session
from evtrain.loop.settings import Settings, SettingsArguments
from evtrain.loop.training import Training
from evtrain.loop.update import Steps, Update
from evtrain.loop.weights import live_state
from evtrain.subscribers.hub import MessageHub
from evtrain.subscribers.progress import ProgressBar
from evtrain.subscribers.tensorboard import TensorBoardLogger
from evtrain.values import plain, plain_mapping

_logger = logging.getLogger("evtrain")

T = TypeVar("T")

# A verb's own part: given the session, it checks its arguments and returns the work to do.
_Plan = Callable[[Session], Callable[[], T]]
Location = str | os.PathLike[str]


class _Resume(NamedTuple):
    source: Location | None
    without: set[str]


_WHEN_TO_SAVE = "monitor", "mode", "keep", "every_n_steps"
_AFRESH = _Resume(None, set())


@dataclass(frozen=True)
class Result:
    """How a run ended. `metrics` holds the latest value of each."""

    status: Status
    step: int
    epoch: int
    metrics: Mapping[str, float]
    log_dir: Path | None
    checkpoint: Path | None
    skipped_steps: int
    # Left out of the repr, which a notebook shows after each fit.
    subscribers: Mapping[str, SubscriberStats] = field(repr=False)
    timing: Timing = field(repr=False)

    def summary(self) -> str:
        """Throughput, where the time went, and what would help."""
        return summarise(self.timing, self.subscribers)


class Trainer:
    """Trains any `nn.Module` with `step(model, batch)`, which returns a loss or a mapping.

    `logger` and `checkpoint` take `True`, `False`, or an instance of your own.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        step: Steps | None = None,
        *,
        val_step: Step | None = None,
        update: Update | None = None,
        scheduler: Any = None,
        subscribers: Iterable[Subscriber] = (),
        hooks: Iterable[Hook | Checkpoint] = (),
        hparams: Any = None,
        logger: bool | TensorBoardLogger = True,
        checkpoint: bool | Checkpoint = True,
        **settings: Unpack[SettingsArguments],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"model must be an nn.Module instance, got {model!r}.")
        steps = step.values() if isinstance(step, Mapping) else [step]
        for function in (*steps, val_step):
            if function is not None:
                check_inline(function, "The step", "model", "batch")
        if update is not None:
            check_inline(update, "The update function", "run", "closure")
        self.model = model
        self.settings = Settings.parse(settings)
        self.hparams = {} if hparams is None else plain_mapping(hparams, "hparams")
        self.result: Result | None = None  # of the latest verb, also one that raised
        self._recipe = Recipe(optimizer, scheduler)
        self._step, self._update = step, update
        self._val_step = val_step or (None if isinstance(step, Mapping) else step)
        self._run = Run(model)
        self._bus = Bus()
        self._hooks = Hooks()
        self._busy = threading.Lock()
        self._loaded: Counters | None = None  # of the run's own checkpoint, after `load`

        self._built_ins = BuiltIns(self.settings, logger, checkpoint)
        for subscriber in _listed(subscribers, "subscribers"):
            self.subscribe(subscriber)
        for hook in _listed(hooks, "hooks"):
            self.add_hook(hook)

    @property
    def hub(self) -> MessageHub:
        """Scalar histories and the latest facts of the run."""
        return self._built_ins.hub

    @property
    def progress_bar(self) -> ProgressBar | None:
        """The bar in use, unless it is switched off."""
        return self._built_ins.bar

    @property
    def logger(self) -> TensorBoardLogger | None:
        """The TensorBoard logger in use, unless it is switched off."""
        return self._built_ins.logger

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The options for saving, and the best and last paths, unless saving is switched off."""
        return self._built_ins.checkpoint

    @property
    def log_dir(self) -> Path:
        """The run's folder. The first look claims it."""
        return self._built_ins.log_dir

    @property
    def has_fixed_folder(self) -> bool:
        """Whether it is settled where checkpoints go, so that `resume="auto"` can find any."""
        return self._built_ins.checkpoint_directory() is not None

    # Observing and steering

    def on(
        self,
        *types: type[Event],
        every_n_steps: int = 1,
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "spill",
        critical: bool = False,
        process: bool = False,
        ranks: OnRanks = 0,
    ) -> Callable[[Handler], Handler]:
        """Subscribe the decorated `f(event)`, plain or `async def`, with a mailbox of its own."""
        wanted = interest(types, every_n_steps)

        def add(handler: Handler) -> Handler:
            self._bus.subscribe(
                Subscription.of_function(
                    handler,
                    wanted,
                    capacity=capacity,
                    overflow=overflow,
                    critical=critical,
                    process=process,
                    ranks=ranks,
                )
            )
            return handler

        return add

    def hook(self, *types: type[Event], every_n_steps: int = 1) -> Callable[[Handler], Handler]:
        """Call the decorated `f(event, run)` inline, on the training thread."""
        wanted = interest(types, every_n_steps)

        def add(handler: Handler) -> Handler:
            self._hooks.add_routes(handler, [Route(handler, *wanted)])
            return handler

        return add

    def subscribe(self, subscriber: Subscriber) -> None:
        """Add a subscriber, as `subscribers=` does."""
        if not self._built_ins.adopt(subscriber):
            self._bus.subscribe(Subscription.of(subscriber))

    def add_hook(self, hook: Hook | Checkpoint) -> None:
        """Add a hook, to run after those that are there."""
        if not self._built_ins.adopt(hook):
            self._hooks.add(hook)

    def remove(self, handler: object) -> None:
        """Remove a function, subscriber or hook that was added."""
        if not self._bus.unsubscribe(handler) | self._hooks.remove(handler):
            raise ConfigurationError(
                f"{handler!r} is not one of the handlers that were added. The bar, the logger, "
                "the journal and checkpointing are switched off by their settings."
            )

    def events(
        self,
        *types: type[Event],
        since: int | None = None,
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "spill",
    ) -> EventStream:
        """The current or next run's events of these types, or of all, for `async for`.

        With `since`, the journal's events after that `seq` come first, and the stream keeps to
        the types that the journal records.
        """
        bus, built_ins, wanted = self._bus, self._built_ins, interest(types or (Event,))
        if since is None:
            return EventStream(bus.listen(wanted, capacity, overflow), wanted.types)
        selection = Selection(types, since)
        if not (self.settings.journal or built_ins.journal):
            raise ConfigurationError(NO_JOURNAL)
        with bus.lock:
            mailbox = bus.listen(wanted._replace(without=UNRECORDED), capacity, overflow)
            history = History(bus, mailbox, selection, lambda: built_ins.journal)
        return EventStream(mailbox, wanted.types, since, Resumable(history.after, since))

    def publish(self, event: Event) -> None:
        """Publish an event of your own, from any thread. It never waits."""
        self._bus.publish(event)

    def send(self, command: Command) -> Ticket:
        """Send a command, from any thread. It never waits: await the ticket for the outcome."""
        return self._bus.inbox.send(command)

    async def flush(self) -> None:
        """Wait until subscribers have handled everything published so far."""
        if (delivery := self._bus.delivery) is not None:
            await delivery.flush()

    # The verbs

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        resume: Location | None = None,
        resume_without: Part | Collection[Part] = (),
        **settings: Unpack[SettingsArguments],
    ) -> Result:
        """Train up to the limits, which are totals. `settings` hold for this call.

        `resume` is a checkpoint, `"last"`, `"best"`, or `"auto"`: the newest whole one in a fixed
        `log_dir`, or else a fresh start. In outline, with a pair of events around each line:

            for epoch in range(max_epochs):
                for window in batches of train, accumulate_grad_batches at a time:
                    update(run, closure)    # by default: closure(); run.apply()
                    validate, save and serve commands, where due
                validate
        """
        plan = partial(self._plan_fit, train, val)
        self._call("fit", plan, settings, _Resume(resume, parts_left_out(resume_without)))
        return self._last_result()

    async def afit(
        self,
        train: Any,
        val: Any = None,
        *,
        resume: Location | None = None,
        resume_without: Part | Collection[Part] = (),
        **settings: Unpack[SettingsArguments],
    ) -> Result:
        """`fit` on a thread of its own. Cancelling stops, saves, drains and re-raises."""
        plan = partial(self._plan_fit, train, val)
        await self._acall("fit", plan, settings, _Resume(resume, parts_left_out(resume_without)))
        return self._last_result()

    def load(self, checkpoint: Location) -> Path:
        """Give the model the weights of `"best"`, `"last"` or a path, and return that path.

        They are the weights that were validated: with `ev.EMA`, the average. Nothing else changes.
        """
        self._take_turn("load")
        try:
            sharding = sharding_of(self.model)
            mesh = sharding.mesh if sharding else None
            read = partial(weights_to_use, mesh=mesh, mapped=only_copies(self.model))
            saved, weights = self._built_ins.read(checkpoint, self._run, read)
            check_model(self.model, saved, weights)
            if self.checkpoint is not None:
                self.checkpoint.check_base(self._run, saved, weights)
            load_model(self.model, saved, weights)
            own = self._built_ins.checkpoint_directory()
            is_own = own is not None and saved.path.parent.resolve() == own.resolve()
            self._loaded, live = saved.manifest if is_own else None, live_state(self.model)
            for name, average in self._hooks.evaluation_weights(self.model).items():
                average.copy_(live[name].detach())
        finally:
            self._busy.release()
        return saved.path

    def validate(self, data: Any, **settings: Unpack[SettingsArguments]) -> dict[str, float]:
        """The `val/` metrics of a loader, or of a mapping or list of loaders."""
        return self._call("validate", partial(self._plan_evaluation, "val", data), settings)

    async def avalidate(self, data: Any, **settings: Unpack[SettingsArguments]) -> dict[str, float]:
        """`validate` on a thread of its own."""
        return await self._acall("validate", partial(self._plan_evaluation, "val", data), settings)

    def test(self, data: Any, **settings: Unpack[SettingsArguments]) -> dict[str, float]:
        """The `test/` metrics of a loader, or of a mapping or list of loaders."""
        return self._call("test", partial(self._plan_evaluation, "test", data), settings)

    async def atest(self, data: Any, **settings: Unpack[SettingsArguments]) -> dict[str, float]:
        """`test` on a thread of its own."""
        return await self._acall("test", partial(self._plan_evaluation, "test", data), settings)

    def predict(
        self, data: Any, step: Step | None = None, **settings: Unpack[SettingsArguments]
    ) -> Any:
        """A list of what `step(model, batch)` returns, on the CPU; one list for each loader."""
        return self._call("predict", partial(plan_prediction, data, step), settings)

    async def apredict(
        self, data: Any, step: Step | None = None, **settings: Unpack[SettingsArguments]
    ) -> Any:
        """`predict` on a thread of its own."""
        return await self._acall("predict", partial(plan_prediction, data, step), settings)

    def _plan_fit(self, train: Any, val: Any, session: Session) -> Callable[[], None]:
        if not self._recipe.optimizers or not self._step:
            raise ConfigurationError(
                "fit needs an optimizer and a step: `Trainer(model, optimizer, step)`."
            )
        parts = self._recipe, self._step, self._val_step, self._update
        return Training(session, train, val, *parts).fit

    def _plan_evaluation(
        self, stage: Literal["val", "test"], data: Any, session: Session
    ) -> Callable[[], dict[str, float]]:
        evaluation = Evaluation(session, stage, self._val_step, data)

        def evaluate() -> dict[str, float]:
            if (metrics := evaluation.run()) is None:
                _logger.warning("%s was stopped part-way, so it has no metrics.", session.verb)
            return metrics or {}

        return evaluate

    def _last_result(self) -> Result:
        assert self.result is not None
        return self.result

    def _call(
        self, verb: Verb, plan: _Plan[T], overrides: Mapping[str, Any], resume: _Resume = _AFRESH
    ) -> T:
        session = self._claim(verb, overrides)
        with session.signals.held(blocks_caller=True):
            return self._execute(session, plan, resume, EventLoopHost(borrowed=False))

    async def _acall(
        self, verb: Verb, plan: _Plan[T], overrides: Mapping[str, Any], resume: _Resume = _AFRESH
    ) -> T:
        session = self._claim(verb, overrides)
        work = partial(self._execute, session, plan, resume)
        with session.signals.held(blocks_caller=False):
            stop = partial(self.send, Stop(reason="cancelled"))
            return await run_beside_loop(work, stop, lambda: session.signals.hurried)

    def _take_turn(self, verb: str) -> None:
        if not self._busy.acquire(blocking=False):
            raise EvtrainError(
                f"Cannot {verb}: this trainer is running already. To validate in the middle of "
                "a fit, send `ev.Validate()`."
            )

    def _claim(self, verb: Verb, overrides: Mapping[str, Any]) -> Session:
        """What has to happen on the caller's thread."""
        self._take_turn(verb)
        self.result = None
        self._bus.open()
        with self._setting_up():
            settings = self.settings.overridden(overrides).resolved()
            with telling_of_a_wait(verb, settings.stall_timeout):
                job = job_for(settings.strategy)
            # It notes the caller's stream.
            device = select_device(settings.device, self.model, local_rank(job))
            self._built_ins.configure(settings, overrides.keys())
            run = Run(self.model) if settings.fast_dev_run else self._run
            return Session(verb, run, settings, device, self._bus, self._hooks, job)

    def _execute(self, session: Session, plan: _Plan[T], resume: _Resume, host: EventLoopHost) -> T:
        run, values = session.run, list[T]()
        with contextlib.ExitStack() as scope:
            with self._setting_up():
                scope.enter_context(session.device.activate())
                scope.enter_context(session.in_job())
                self._check_alike(session, resume)
                session.prepare(run.optimizers.values() or self._recipe.built())
                if session.settings.fast_dev_run:
                    scope.enter_context(self._recipe.preserved())
                claims = scope.enter_context(FolderClaims())
                resumption = self._built_ins.resumption(session, claims, *resume)
                session.resumption = resumption
                with resumption.previewed() if resumption else contextlib.nullcontext():
                    work = plan(session)
                subscriptions, log_dir = self._built_ins.attach(session, claims, resumption)
                counters, is_outdated = self._standing(session)
            try:
                session.execute(
                    lambda: values.append(work()),
                    host,
                    subscriptions,
                    counters,
                    outdated=is_outdated,
                    verb=session.verb,
                    log_dir=log_dir and str(log_dir),
                    log_every_n_steps=session.settings.log_every_n_steps,
                    fast_dev_run=bool(session.settings.fast_dev_run),
                    hparams=plain(self.hparams),
                )
                saved = self._built_ins.path_of("last", run) if log_dir else None
                self.result = Result(
                    session.status,
                    run.step,
                    run.epoch,
                    dict(run.metrics),  # so that `json.dumps` takes it
                    log_dir,
                    saved,
                    run.skipped_steps,
                    session.statistics,
                    session.timing,
                )
                self._print_summary(session)
            finally:
                claims.close()
                self._busy.release()
            if session.error is not None:
                raise session.error
        return values[0]

    def _check_alike(self, session: Session, resume: _Resume) -> None:
        """Ranks that differ in any of these would wait for each other at different places."""
        if session.job is not None:
            saves = self.checkpoint and [getattr(self.checkpoint, name) for name in _WHEN_TO_SAVE]
            facts = {"the verb": session.verb, "the step": session.run.step, "checkpoint": saves}
            facts |= {"resume": resume.source is not None, **session.settings.shared()}
            facts["the hooks with state"] = [*self._hooks.stateful()]
            with telling_of_a_wait(session.verb, session.settings.stall_timeout):
                check_alike(session.ranks, facts)

    def _standing(self, session: Session) -> tuple[Counters, bool]:
        """The counters that events carry, and whether it validates weights from the run's past."""
        self._loaded = None if session.verb == "fit" else self._loaded
        weights: Counters = self._loaded or session.run
        is_outdated = session.verb == "validate" and self._built_ins.is_past(weights.step)
        return session.run if session.run.iter else weights, is_outdated

    def _print_summary(self, session: Session) -> None:
        shows = self.progress_bar is not None and not session.settings.fast_dev_run
        if shows and session.stopwatch.steps and session.error is None and not session.run.rank:
            with contextlib.suppress(OSError, ValueError):  # a closed stream must not fail the fit
                print(self._last_result().summary(), file=sys.stderr)

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._bus.refuse(error)
            self._busy.release()
            raise


def _listed(given: Any, argument: str) -> list[Any]:
    if not isinstance(given, Iterable):
        raise ConfigurationError(f"{argument} must be a list, as in `{argument}=[{given!r}]`.")
    return list(given)
