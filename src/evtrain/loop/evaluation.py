"""Validation, test and prediction: passes over data that leave training as it was."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from evtrain import events
from evtrain.data.batches import batch_size
from evtrain.data.feed import evaluation_feeds, total_length
from evtrain.device.rng import data_generators
from evtrain.errors import ConfigurationError
from evtrain.loop.session import Session
from evtrain.loop.weights import replaced
from evtrain.metrics.recorder import Recorder, Tally

Step = Callable[[Any, Any], Any]


class _Events(NamedTuple):
    before: type[events.Event]
    before_epoch: type[events.Event]
    before_iter: type[events.Event]
    after_iter: type[events.Event]
    after_epoch: type[events.Event]
    after: type[events.Event]


_EVENTS = {
    "val": _Events(
        events.BeforeVal,
        events.BeforeValEpoch,
        events.BeforeValIter,
        events.AfterValIter,
        events.AfterValEpoch,
        events.AfterVal,
    ),
    "test": _Events(
        events.BeforeTest,
        events.BeforeTestEpoch,
        events.BeforeTestIter,
        events.AfterTestIter,
        events.AfterTestEpoch,
        events.AfterTest,
    ),
}


@contextlib.contextmanager
def evaluating(session: Session) -> Iterator[None]:
    """Eval mode without gradients, on averaged weights if any. Afterwards all is as it was."""
    model = session.run.model
    averaged = replaced(model, session.hooks.evaluation_weights(model), session.run.trained_weights)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        # Not inference mode: a tensor that the model caches here could not be trained with.
        with torch.no_grad(), averaged:
            session.share_running_stats()
            yield
    finally:
        for module, training in modes:  # parents first, and through their own `train`
            if module.training != training:
                module.train(training)


class Evaluation:
    def __init__(
        self, session: Session, stage: Literal["val", "test"], step: Step | None, data: Any
    ) -> None:
        if step is None:
            raise ConfigurationError(
                "Evaluation needs one step function. Pass `val_step=f(model, batch)` to Trainer."
            )
        settings = session.settings
        limit = settings.limit_val_batches if stage == "val" else settings.limit_test_batches
        role = "validation" if stage == "val" else "test"
        self.feeds = evaluation_feeds(data, role, limit, session.divide(trains=False))
        self._session = session
        self._stage = stage
        self._step = session.runnable(step)
        self._events = _EVENTS[stage]

    def run(
        self, sanity_batches: int | None = None, scheduled: bool = True
    ) -> dict[str, float] | None:
        """One pass over every loader. Returns its metrics, or `None` if it was stopped."""
        session, run = self._session, self._session.run
        sanity = sanity_batches is not None
        flags = {"sanity": sanity, "scheduled": scheduled} if self._stage == "val" else {}
        session.readout.settle()
        outer = session.recorder
        latest = dict(run.latest) if sanity else run.latest
        recorder = Recorder(self._stage, session.readout, latest, Tally(), publishes=not sanity)
        recorder.tally.objects.known = run.tally.objects.known
        session.recorder, run.stage, run.sanity = recorder, self._stage, sanity
        # A fit's are among the run's own.
        sources = [] if session.verb == "fit" else [feed.source for feed in self.feeds]
        try:
            with (
                session.stopwatch.during("validation"),
                run.tally.objects.parked(run.model),
                run.detour(data_generators(sources)),
                evaluating(session),
            ):
                try:
                    session.emit(self._events.before, **flags)
                    whole = self._epoch(sanity_batches, flags)
                    session.emit(self._events.after, **flags)
                finally:
                    recorder.tally.objects.reset()
        finally:
            session.recorder, run.stage, run.sanity, run.loader = outer, outer.stage, False, None
        session.readout.settle()
        return {name: latest[name] for name in recorder.reported} if whole else None

    def _epoch(self, at_most: int | None, flags: dict[str, bool]) -> bool:
        session, recorder = self._session, self._session.recorder
        total = total_length(self.feeds, at_most)
        session.emit(self._events.before_epoch, total_batches=total, **flags)
        done = 0
        for feed in self.feeds:
            session.run.loader = feed.name
            recorder.prefix = f"{self._stage}/" + (f"{feed.name}/" if feed.name else "")
            batch_idx = -1
            for batch_idx, batch in enumerate(session.control.paced(feed, self._idle, at_most)):
                self._batch(batch, {"batch_idx": batch_idx, "loader": feed.name, **flags})
            if session.control.stopping:
                return False
            if session.ranks.extremes(batch_idx)[1] < 0 and feed.limit != 0:
                raise feed.empty_error()
            done += batch_idx + 1
            recorder.tally.objects.compute(session.exchange_metrics)
            if feed is not self.feeds[-1]:  # the last one's stay for the hooks that follow
                recorder.tally.objects.reset()
        session.run.loader, recorder.prefix = None, f"{self._stage}/"
        metrics = recorder.epoch_means(session.exchange_metrics)
        session.settle()
        shown = recorder.tally.prog_bar
        session.emit(
            self._events.after_epoch, total_batches=done, metrics=metrics, prog_bar=shown, **flags
        )
        return True

    def _idle(self, batch: Any) -> None:
        session, run = self._session, self._session.run
        with session.recorder.discarding(run.model):
            run.batch = session.device.move(batch)
            session.recorder.record(_as_outputs(self._step(run.model, run.batch)), 0)

    def _batch(self, batch: Any, fields: dict[str, Any]) -> None:
        session, run, recorder = self._session, self._session.run, self._session.recorder
        recorder.in_batch, run.outputs = True, {}
        run.batch = session.device.move(batch)
        session.emit(self._events.before_iter, **fields)
        size = batch_size(run.batch)  # first: the step may take the batch apart
        run.outputs = _as_outputs(self._step(run.model, run.batch))
        recorder.record(run.outputs, size)
        metrics, recorder.in_batch = recorder.commit_batch(), False
        session.emit(
            self._events.after_iter, metrics=metrics, prog_bar=recorder.tally.prog_bar, **fields
        )

        if recorder.logged:  # by a hook. Only its mean is of use: it has no x of its own.
            recorder.commit_batch()
        if recorder.media:
            session.publish_media()


def _as_outputs(returned: Any) -> Mapping[str, Any]:
    if isinstance(returned, Mapping):
        return returned
    if returned is None:
        return {}
    if isinstance(returned, int | float) or (
        isinstance(returned, Tensor) and returned.numel() == 1
    ):
        return {"loss": returned}
    raise ConfigurationError(
        f"An evaluation step returns a loss, a mapping or None, not a {type(returned).__name__}. "
        'Name the values, as in `{"loss": loss, "logits": logits}`.'
    )
