"""Prediction: the outputs themselves, with no metrics and no events of its own."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from evtrain.bus.routes import check_inline
from evtrain.data.batches import holds_samples
from evtrain.data.combined import END
from evtrain.data.feed import Feed, evaluation_feeds
from evtrain.device.tensors import map_leaves
from evtrain.loop.evaluation import Step, evaluating
from evtrain.loop.session import Session


def plan_prediction(data: Any, step: Step | None, session: Session) -> Callable[[], Any]:
    step = step or _forward
    check_inline(step, "The step", "model", "batch")
    step, limit = session.runnable(step), session.settings.fast_dev_run or None
    feeds = evaluation_feeds(data, "prediction", limit, session.divide(trains=False))

    def predict() -> Any:
        with evaluating(session):
            outputs = [_outputs(session, step, feed) for feed in feeds]
        if isinstance(data, Mapping):
            return dict(zip(data, outputs, strict=True))
        return outputs[0] if feeds[0].name is None else outputs

    return predict


def _outputs(session: Session, step: Step, feed: Feed) -> list[Any]:
    run, outputs = session.run, list[Any]()
    run.loader = feed.name

    def idle(batch: Any) -> None:
        with session.recorder.discarding(run.model):
            step(run.model, session.device.move(batch))

    for batch in session.control.paced(feed, idle):
        run.batch = session.device.move(batch)
        outputs.append(map_leaves(step(run.model, run.batch), _to_cpu))
        session.publish_loose()
    if session.job is not None:  # the ranks have taken turns
        rounds = itertools.zip_longest(*run.gather(outputs), fillvalue=END)
        outputs = [each for each in itertools.chain.from_iterable(rounds) if each is not END]
    if not (outputs or session.control.stopping):
        raise feed.empty_error()
    return outputs


def _forward(model: nn.Module, batch: Any) -> Any:
    """Of an `(inputs, targets)` pair, the model gets the inputs. Of a list of samples, all."""
    if isinstance(batch, Mapping):
        return model(**batch)
    has_fields = isinstance(batch, list | tuple) and not holds_samples(batch)
    return model(batch[0] if has_fields else batch)


def _to_cpu(leaf: Any) -> Any:
    """As batches are moved: by their own `to`. A module would move in place, so it stays."""
    movable = callable(getattr(leaf, "to", None)) and not isinstance(leaf, nn.Module | type)
    return leaf.to("cpu") if movable else leaf
