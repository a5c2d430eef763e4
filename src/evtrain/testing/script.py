"""The events of a fit, without a model or torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from evtrain import events
from evtrain.errors import ConfigurationError
from evtrain.metrics.means import Means

Values = float | Mapping[str, float]


def _named(values: Values, stage: str) -> dict[str, float]:
    named = values if isinstance(values, Mapping) else {"loss": values}
    return {f"{stage}/{name.removeprefix(f'{stage}/')}": float(x) for name, x in named.items()}


def scripted_run(
    train: Sequence[Values],
    val: Sequence[Values] = (),
    *,
    epochs: int | None = None,
    lr: float = 0.1,
    stopped: Callable[[], bool] = lambda: False,
    **announced: Any,
) -> Iterator[events.Event]:
    """What a fit publishes if its steps return `train` and its epochs validate to `val`.

    A value is a loss or a mapping of metrics. `stopped` is asked after each step and epoch.
    Further arguments are fields of `BeforeRun`, such as `log_dir` and `hparams`.
    """
    epochs = (len(val) or 1) if epochs is None else epochs
    if epochs < 1 or not len(train) or len(train) % epochs or len(val) not in (0, epochs):
        raise ConfigurationError(
            f"{len(train)} steps and {len(val)} validations do not make {epochs} equal epochs."
        )
    return _Script(train, val, epochs, lr, stopped).run(announced)


class _Script:
    def __init__(
        self,
        train: Sequence[Values],
        val: Sequence[Values],
        epochs: int,
        lr: float,
        stopped: Callable[[], bool],
    ) -> None:
        self._train, self._val, self._epochs, self._stopped = train, val, epochs, stopped
        self._rates = {"train/lr": lr}
        self._epoch = self._step = 0

    def _event(self, cls: type[events.Event], **fields: Any) -> events.Event:
        return cls(epoch=self._epoch, iter=self._step, step=self._step, **fields)

    def run(self, announced: dict[str, Any]) -> Iterator[events.Event]:
        event, steps = self._event, len(self._train)
        yield event(events.BeforeRun, **announced)
        yield event(events.BeforeTrain, max_epochs=self._epochs, max_iters=steps, total_steps=steps)
        while self._epoch < self._epochs and not self._stopped():
            yield from self._train_epoch(steps // self._epochs)
        yield event(events.AfterTrain)
        yield event(events.AfterRun, status="stopped" if self._stopped() else "finished")

    def _train_epoch(self, batches: int) -> Iterator[events.Event]:
        event, means, done = self._event, Means(), 0
        yield event(
            events.BeforeTrainEpoch, total_batches=batches, val_batches=min(1, len(self._val))
        )
        while done < batches and not self._stopped():
            batch = {"batch_idx": done, "learning_rates": self._rates}
            metrics = _named(self._train[self._step], "train")
            means.add([(name, value, 1) for name, value in metrics.items()])
            yield event(events.BeforeTrainIter, **batch)
            yield event(events.BeforeUpdate)
            self._step, done = self._step + 1, done + 1
            yield event(events.AfterUpdate)
            yield event(events.AfterTrainIter, **batch, metrics=metrics, prog_bar=("train/loss",))
        complete = not self._stopped()
        if complete and len(self._val):
            yield from self._validation(_named(self._val[self._epoch], "val"))
        metrics = {f"{name}_epoch": mean for name, mean in means.compute(()).items()}
        yield event(events.AfterTrainEpoch, total_batches=done, complete=complete, metrics=metrics)
        self._epoch += complete

    def _validation(self, metrics: dict[str, float]) -> Iterator[events.Event]:
        event, measured = self._event, {"metrics": metrics, "prog_bar": ("val/loss",)}
        yield event(events.BeforeVal)
        yield event(events.BeforeValEpoch, total_batches=1)
        yield event(events.BeforeValIter)
        yield event(events.AfterValIter, **measured)
        yield event(events.AfterValEpoch, total_batches=1, **measured)
        yield event(events.AfterVal)
