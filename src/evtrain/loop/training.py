"""The training loop: epochs, windows of batches, and when to validate."""

import contextlib
import itertools
import logging
import threading
import time
from typing import Any

import torch

from evtrain.data.batches import Filler
from evtrain.data.feed import Feed, total_length
from evtrain.data.sources import set_epoch
from evtrain.device import rng
from evtrain.distributed.audit import Audit
from evtrain.distributed.checks import check_alike, find_drift
from evtrain.errors import ConfigurationError, NonFiniteLossError
from evtrain.events import (
    AfterTrain,
    AfterTrainEpoch,
    BeforeTrain,
    BeforeTrainEpoch,
    DataReplayed,
    NonFiniteLoss,
)
from evtrain.loop.evaluation import Evaluation, Step
from evtrain.loop.forecast import Forecast, validates_after
from evtrain.loop.optimization import Optimization, Recipe
from evtrain.loop.session import Session
from evtrain.loop.update import Steps, Update, Updater
from evtrain.values import plain_mapping

logger = logging.getLogger("evtrain")

_REPLAY_REPORT_S = 0.1


class _ReplayStopped(BaseException):
    """Not an `Exception`, which could pass for the data's own."""


class Training:
    """One `fit`. Making it checks the data and builds the optimizers; `fit` then trains."""

    def __init__(
        self,
        session: Session,
        train: Any,
        val: Any,
        recipe: Recipe,
        steps: Steps,
        val_step: Step | None,
        update: Update | None,
    ) -> None:
        self._session = session
        run = self._run = session.run
        settings = self._settings = session.settings
        self._control = session.control
        feed = Feed(train, "training", settings.limit_train_batches, session.divide(trains=True))
        metainfo = getattr(feed.dataset, "metainfo", None)
        self._meta = None if metainfo is None else plain_mapping(metainfo, "The dataset's metainfo")
        if settings.overfit_batches:  # kept, so that shuffling cannot swap them for others
            firsts = session.ranks.exchange(self._first_batches(feed), "overfit_batches")
            in_turn = itertools.chain.from_iterable(zip(*firsts, strict=False))
            chosen = [batch for batch in in_turn if type(batch) is not Filler]
            feed = Feed(chosen, "training", None, session.divide(trains=True))
            val = val if val is None else feed.source
        if feed.one_shot and feed.limit is None and (settings.max_epochs or 0) > run.epoch + 1:
            raise ConfigurationError(
                f"{feed.label} is an iterator, which can be read only once, but max_epochs is "
                f"{settings.max_epochs}. Pass a DataLoader, or set max_steps instead."
            )
        self._feed = feed
        self._counts_batches = feed.share is not None and not feed.share.is_even
        self._audit = Audit(session.ranks, feed)
        self._evaluation = self._plan_validation(val, val_step)
        self._validation_feeds = self._evaluation.feeds if self._evaluation else []
        if self._evaluation is not None:
            self._control.validate = lambda: self._validate(scheduled=False)

        self._next_report = 0.0
        self._forecast = Forecast(run, settings, feed.length)
        run.total_steps = self._forecast.total_steps()
        self._optimization = run.optimization or self._build(recipe)
        self._optimization.follow_parameters(run.device)
        if val is None and any(s.interval == "validation" for s in self._optimization.schedules):
            raise ConfigurationError(
                'A schedule with interval="validation" would never step. Pass validation data.'
            )
        if session.job is not None:
            check_alike(session.ranks, self._optimization.outline())
        self._updater = Updater(session, self._optimization, steps, update)

    def _first_batches(self, feed: Feed) -> list[Any]:
        """Later fits and resumed ones choose the same."""
        run = self._run
        generators = {**run.generators(), **rng.data_generators(feed.source)}
        if run.overfit_start is None:
            run.overfit_start = rng.read(generators)
            return list(feed.batches())
        if feed.share is not None:
            feed.share.random = self._session.ranks.broadcast(run.overfit_start, "overfit_batches")
        with rng.forked(generators):
            rng.restore(generators, run.overfit_start)
            return list(feed.batches())

    def _plan_validation(self, val: Any, val_step: Step | None) -> Evaluation | None:
        if val is None or self._settings.limit_val_batches == 0:
            return None
        evaluation = Evaluation(self._session, "val", val_step, val)
        for feed in evaluation.feeds:
            if feed.one_shot and feed.limit is None:
                raise ConfigurationError(
                    f"{feed.label} is an iterator, which can be read only once, and fit validates "
                    "more often. Pass a DataLoader or a list."
                )
            feed.forget_between_passes(self._run.device)
        return evaluation

    def _build(self, recipe: Recipe) -> Optimization:
        run = self._run
        run.optimization = Optimization(recipe, run.model)  # scheduler factories may look here
        try:
            run.optimization.build_schedules(run)
        except BaseException:
            run.optimization = None
            raise
        return run.optimization

    def fit(self) -> None:
        session, run, settings = self._session, self._run, self._settings
        resumption = session.resumption
        run.tally.objects.take_up()
        self._get_ready()
        session.emit(
            BeforeTrain,
            max_epochs=settings.max_epochs,
            max_steps=settings.max_steps,
            max_iters=self._forecast.max_iters(),
            total_steps=run.total_steps,
            dataset_meta=self._meta,
            **{"resumed_from": resumption.origin, "metrics": run.metrics} if resumption else {},
        )
        run.switches.start()
        try:
            with torch.enable_grad():
                if not (run.batches_in_epoch and self._has_work()):
                    self._take_up()
                self._sanity_check()
                while self._has_work() and self._epoch():
                    self._control.boundary()
        except NonFiniteLossError as error:
            session.emit(NonFiniteLoss, loss=error.loss, step=error.step)
            raise
        finally:
            self._updater.close()
            run.tally.objects.put_aside()
            run.position.park(run.batches_in_epoch)
            for feed in self._validation_feeds:
                feed.close()
        session.share_running_stats()
        session.emit(AfterTrain)

    def _get_ready(self) -> None:
        run = self._run
        if not any(module.training for module in run.model.modules()):
            run.model.train()  # as pretrained models arrive; a part that was frozen stays so
        elif not run.model.training:
            logger.warning(
                "The model is in eval mode but for a part. `model.train()` wakes it all."
            )
        if run.batches_in_epoch:  # a sampler's length may depend on the epoch
            set_epoch(self._feed.source, run.epoch)
        run.epoch_length = self._feed.length
        run.validation_data = [feed.source for feed in self._validation_feeds]
        done = run.position.follow(self._feed, run.device, run.batches_in_epoch)
        if self._session.ranks.extremes(done)[0] == 0 and run.batches_in_epoch:
            done = run.position.begin_anew()
            run.tally.end_epoch()
        run.batches_in_epoch = done
        run.total_steps = self._forecast.total_steps()
        self._control.start_clock()
        if run.iter and not self._has_work():
            logger.warning("There is nothing to train: limits are totals, and they are reached.")

    def _take_up(self) -> None:
        """Stand where the run was left. Inside an epoch, that is after `BeforeTrainEpoch`."""
        if (resumption := self._session.resumption) is not None:
            self._session.resumption = None
            resumption.reinstate()
        self._control.serve()
        if self._goes_on() or self._epoch_may_be_over():
            try:
                with (
                    contextlib.suppress(_ReplayStopped),
                    self._run.detour({}),
                    self._session.stopwatch.during("data"),
                ):
                    self._run.position.catch_up(self._report_replay)
            except Exception as error:
                self._control.stop_or_raise(error)

    def _report_replay(self, done: int, total: int) -> None:
        if done == total or time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPLAY_REPORT_S
            self._session.emit(DataReplayed, done=done, total=total)
        self._control.serve_alone()
        if self._control.stopping:
            raise _ReplayStopped

    def _sanity_check(self) -> None:
        run, batches = self._run, self._settings.num_sanity_val_steps
        # Lazy modules would draw their first weights here, from the forked generators.
        is_lazy = any(map(torch.nn.parameter.is_lazy, run.model.parameters()))
        if self._evaluation and batches and not run.iter and not is_lazy and self._goes_on():
            self._evaluation.run(batches, scheduled=False)

    def _has_work(self) -> bool:
        """A run that was saved at its last step may still have to validate or end its epoch."""
        run = self._run
        owes_validation = self._evaluation is not None and (
            run.validation_due or (run.looked_at != run.iter and self._validates_at_limit())
        )
        owes_validation = owes_validation and run.batches_in_epoch > 0 and self._may_work()
        return self._goes_on() or self._epoch_may_be_over() or owes_validation

    def _may_work(self) -> bool:
        max_epochs = self._settings.max_epochs
        epochs_left = max_epochs is None or self._run.epoch < max_epochs
        return epochs_left and self._feed.limit != 0 and not self._control.stopping

    def _goes_on(self) -> bool:
        return self._may_work() and not self._at_max_steps()

    def _epoch_may_be_over(self) -> bool:
        return self._may_work() and self._run.batches_in_epoch == self._feed.length

    def _validates_at_limit(self) -> bool:
        """Or a run inside one epoch would never validate."""
        return self._at_max_steps() and self._settings.val_every_n_steps is None

    def _at_max_steps(self) -> bool:
        return self._settings.max_steps is not None and self._run.step >= self._settings.max_steps

    def _epoch(self) -> bool:
        """Train to the end of the epoch or until cut short. Says whether another can follow."""
        session, run, feed = self._session, self._run, self._feed
        set_epoch(feed.source, run.epoch)
        session.bus.inbox.repeating = threading.get_ident() if run.batches_in_epoch else None
        session.emit(
            BeforeTrainEpoch,
            total_batches=self._forecast.batches_in_epoch(),
            batch_idx=run.batches_in_epoch,
            val_batches=self._validation_batches_ahead(),
        )
        session.bus.inbox.repeating = None
        if run.batches_in_epoch:
            self._take_up()
        if run.validation_due:
            self._validate()
            self._control.boundary()
        with session.stopwatch.during("other"):
            complete = self._train()
        ran_dry = complete and feed.one_shot and run.batches_in_epoch != feed.limit
        if complete and not run.batches_in_epoch:
            if not (feed.one_shot and run.iter):
                raise feed.empty_error()
            complete = False
        if complete and validates_after(run.epoch, self._settings):
            complete = self._validate_once(scheduled=True)
        elif self._validates_at_limit():
            self._validate_once(scheduled=False)
        if not complete and self._control.saver is not None:
            # Now, because an unbroken run would not call the hooks that follow at this point.
            self._control.saver.save_if_changed()

        metrics = session.recorder.epoch_means(session.exchange_metrics, "_epoch")
        if session.job is not None and (drift := find_drift(session.ranks, run.model)):
            self._control.fail_once_saved(drift)
        session.settle()
        shown = (f"{name}_epoch" for name in run.tally.prog_bar if name in run.tally.epoch_only)
        session.emit(
            AfterTrainEpoch,
            total_batches=run.batches_in_epoch,
            complete=complete,
            metrics=metrics,
            prog_bar=tuple(shown),
        )
        if complete:
            self._optimization.step_schedules("epoch", run, self._is_stale)
            session.readout.settle()  # what hooks have just logged belongs to this epoch
            run.epoch, run.batches_in_epoch = run.epoch + 1, 0
            run.tally.end_epoch()
            run.position.end_epoch()
        if ran_dry and self._goes_on():
            logger.warning("Training ends at step %d: its data is used up.", run.step)
        return complete and not ran_dry

    def _train(self) -> bool:
        """Step through the epoch's batches. Says whether they ran out."""
        run, control, position = self._run, self._control, self._run.position
        size = self._settings.accumulate_grad_batches
        val_every = self._settings.val_every_n_steps if self._evaluation else None
        # The epoch's own save follows at once, and would have to wait for one made before it.
        saved_at_epoch_end = None if self._evaluation else self._feed.length
        step = self._watched_step if position.chance.matters else self._updater.step
        enter = self._session.stopwatch.enter
        if not run.batches_in_epoch and not control.stopping:
            enter("data")
            position.begin()
        while not control.stopping:
            at_limit = self._at_max_steps()
            if at_limit and run.batches_in_epoch != self._feed.length:
                return False
            enter("data")
            try:
                # No look-ahead past the window: a loader may draw from the global generators.
                window = position.take(size)
            except Exception as error:
                control.stop_or_raise(error)
                return False
            if self._counts_batches:
                window = self._as_far_as_all_have(window)
            if not window or at_limit:
                return not window
            if step(window) and val_every and run.step % val_every == 0:
                self._validate()
            if run.batches_in_epoch == saved_at_epoch_end:
                control.serve()
            else:
                control.boundary()
            if len(window) < size and not control.stopping:
                return True
        return False

    def _as_far_as_all_have(self, window: list[Any]) -> list[Any]:
        """A stream does not say when it will end, so the hosts compare before each step."""
        ranks, label = self._session.ranks, self._feed.label
        least, most = ranks.extremes(len(window))
        if least < most:
            logger.warning("%s has run out on one rank, so data is left on others.", label)
        if least and (error := self._audit.first(window[0])):
            raise error
        ends = least < self._settings.accumulate_grad_batches
        if error := self._audit.follow(window[:least], ends):
            self._control.fail_once_saved(error)
        return window[:least]

    def _watched_step(self, window: list[Any]) -> bool:
        """To look is slow, so generators that the data is not known to use get ever fewer looks."""
        chance = self._run.position.chance
        names = chance.used if self._run.step.bit_count() > 1 else chance.generators.keys()
        with chance.noting_draws(chance.shared, names):
            return self._updater.step(window)

    def _validate_once(self, scheduled: bool) -> bool:
        """Validate, unless these very weights have just been."""
        if self._evaluation is None or self._run.validated_at == (self._run.epoch, self._run.iter):
            return True
        return self._validate(scheduled)

    def _validate(self, scheduled: bool = True) -> bool:
        """Says whether the pass was whole. A scheduled one that was not is due in the next fit."""
        run = self._run
        if self._evaluation is None:
            return True
        run.validation_due |= scheduled
        try:
            if self._control.stopping or self._evaluation.run(scheduled=scheduled) is None:
                return False
        except Exception as error:
            self._control.stop_or_raise(error)
            return False
        run.validations, run.looked_at = run.validations + 1, run.iter
        if scheduled:  # only these move a schedule, so that looking never changes the result
            run.validation_due, run.validated_at = False, (run.epoch, run.iter)
            self._optimization.step_schedules("validation", run)
        return True

    def _is_stale(self, monitor: str) -> bool:
        """Whether `monitor` comes from validation, and this epoch had none."""
        validated = (
            self._run.validated_at is not None and self._run.validated_at[0] == self._run.epoch
        )
        return monitor.startswith("val/") and self._evaluation is not None and not validated

    def _validation_batches_ahead(self) -> int | None:
        passes = self._forecast.validations_in_epoch() if self._evaluation else 0
        if not passes or self._evaluation is None:
            return passes
        length = total_length(self._evaluation.feeds)
        return None if length is None else passes * length
