"""The arithmetic that makes the ranks' windows act as one large batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from evtrain.data.share import Filler
from evtrain.device.shards import is_sharded
from evtrain.distributed import ballot
from evtrain.distributed.ballot import Ballot, Paper
from evtrain.distributed.ddp import Reducer
from evtrain.distributed.strategy import kept_buffers
from evtrain.errors import ConfigurationError
from evtrain.loop.agreement import SharedControl
from evtrain.loop.gradients import masked_unless, parameters, rescale, unless_zero
from evtrain.loop.session import Session
from evtrain.loop.shortcuts import backward
from evtrain.loop.weights import running_stats
from evtrain.metrics.readout import Scalar

_SPARE_REDUCERS = 3  # for a step that freezes and thaws by turns


class Reduction:
    """Weighs each loss by its share of a unit, and mends the sum once the total weight is known.

    `run.terms` holds what the ranks have agreed on: the `"unit"`, a power of two near one rank's
    weight in a window, and the `"names"` of the metrics that have a place on the ballot.
    """

    def __init__(self, session: Session, owns_gradients: bool) -> None:
        assert session.job is not None
        assert isinstance(session.control, SharedControl)
        self._session, self._run, self._job = session, session.run, session.job
        self._control, self._sharding = session.control, session.sharding
        self._owns_gradients = owns_gradients
        model = self._run.model
        is_double = any(each.dtype is torch.float64 for each in model.parameters())
        self.dtype = torch.float64 if is_double else torch.float32
        # As DDP does. A norm layer's statistics do not affect training, so they can wait.
        stats = set(map(id, running_stats(model)))
        self._buffers = [name for name, x in kept_buffers(model).items() if id(x) not in stats]
        self._reducers: dict[tuple[int, ...], Reducer] = {}
        self._hooks: dict[int, Any] = {}
        self._reached: set[int] = set()  # the parameters that the latest backward pass has
        self._seen: set[str | None] = set()  # closures
        self.filler: int | None = None  # its place in the window
        self._ballots: list[Ballot] = []
        session.recorder.passed = []

    def close(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1].close()
        while self._hooks:
            self._hooks.popitem()[1].remove()
        if self._sharding is not None:
            self._sharding.reshard()

    def begin_step(self, window: list[Any]) -> None:
        self._size, self._ballots, self.filler = len(window), [], None
        if type(window[-1]) is Filler:
            window[-1], self.filler = window[-1].batch, len(window) - 1

    def end_step(self) -> None:
        if self._buffers:
            self._job.copy_from_first(map(self._run.model.get_buffer, self._buffers))

    def begin_window(self, optimizers: list[Optimizer]) -> None:
        self._optimizers, self._left = optimizers, self._size
        self._paper, self._used, self._samples = Paper(), set[int](), 0
        self._session.recorder.passed = []
        if self._sharding is not None:
            self._sharding.path = 0

    def backward(
        self,
        loss: Tensor,
        scale: Callable[[Tensor], Tensor] | None,
        value: Any,
        weight: Scalar,
        samples: int,
    ) -> None:
        """Every rank makes every pass, also at weight 0: the model may have collectives."""
        self._left -= 1
        self._samples += samples
        self._paper.add_mean(ballot.LOSS, value, weight)
        share = weight / (self._run.terms.get("unit") or self._agree_on_unit(weight))
        loss = loss if type(share) is float and share == 1 else loss * share
        loss = loss if scale is None else scale(loss)
        # Only now: the step may have frozen or thawed something.
        trained = self._trained = [p for p in parameters(self._optimizers) if p.requires_grad]
        leaves = self._leaves(trained)
        if not self._left:
            self._reducer = self._reducer_for(trained)
        if self._sharding is not None:
            self._sharding.reduce_next(not self._left)
        elif not self._left:
            self._reducer.arm()
        self._reached.clear()
        if isinstance(weight, Tensor) or not weight:
            counts = (
                weight > 0 if isinstance(weight, Tensor) else loss.new_zeros((), dtype=torch.bool)
            )
            with masked_unless(counts, leaves):
                backward(loss)
        else:
            backward(loss)
        if isinstance(weight, Tensor) or weight:
            self._used |= self._reached

    def _agree_on_unit(self, weight: Scalar) -> float:
        """To scale by a power of two rounds nothing, so a poor choice changes no bit."""
        most = max(self._job.hosts.exchange(float(weight) * self._size, "the first step"))
        unit = self._run.terms["unit"] = 2.0 ** round(math.log2(most)) if most > 0 else 1.0
        return unit

    def _leaves(self, trained: list[Tensor]) -> list[Tensor]:
        """Where autograd puts each one's gradient. Each has a hook that notes that."""
        leaves, hooks = trained, self._hooks
        if self._sharding is not None:
            leaves = [self._sharding.gathered.get(id(each), each) for each in trained]
        for parameter, leaf in zip(trained, leaves, strict=True):
            if id(leaf) not in hooks and leaf.requires_grad:
                note = _noter(self._reached, id(parameter))
                hooks[id(leaf)] = leaf.register_post_accumulate_grad_hook(note)
        return leaves

    def _reducer_for(self, trained: list[Tensor]) -> Reducer:
        key, reducers = tuple(map(id, trained)), self._reducers
        if key not in reducers:
            shapes = self._job.hosts.exchange(hash(tuple(x.shape for x in trained)), "a first pass")
            if len(set(shapes)) > 1:
                raise ConfigurationError("The ranks have frozen different parameters.")
            if len(reducers) >= len(self._run.optimizers) + _SPARE_REDUCERS:
                reducers.pop(next(iter(reducers))).close()
            plain = [each for each in trained if not is_sharded(each)]
            blank = Paper().as_tensor(len(trained), self.dtype, self._session.device)
            reducers[key] = Reducer(self._run.model, plain, blank, self._owns_gradients)
        return reducers[key]

    def finish_window(self, name: str | None) -> Scalar:
        """Wait for the gradients, and return the mean loss over all ranks."""
        session, paper, trained = self._session, self._paper, self._trained
        names = self._add_metrics(name)
        unused = [(n, p) for n, p in enumerate(trained, ballot.UNUSED) if id(p) not in self._used]
        paper.numbers.update((slot, 1.0) for slot, _ in unused)
        paper.numbers[ballot.SAMPLES] = self._samples
        paper.numbers[ballot.CALL] = self._control.wants_meeting()
        path = paper.numbers[ballot.PATH] = self._sharding.path if self._sharding else 0
        if self._sharding is None:
            unreached = [each for each in trained if id(each) not in self._reached]
        else:  # after FSDP's collectives, so that they come in one order on every rank
            unreached = [each for each in trained if not is_sharded(each)]
            self._reducer.arm()
        own = paper.as_tensor(len(trained), self.dtype, session.device)
        mean = self._reducer.finish(unreached, own)
        result = Ballot(mean, session.device, names, path)
        self._control.note(result)
        self._ballots.append(result)
        for slot, parameter in unused:  # on a device that lags, only this makes the host wait
            self._drop_if_unused(parameter, result.numbers[slot] * self._job.size)
        numbers: Any = mean if session.device.lags else result.numbers
        weight = unless_zero(numbers[ballot.WEIGHT], 1.0)
        rescale(self._optimizers, self._run.terms["unit"] / weight)
        return numbers[ballot.LOSS] / weight  # type: ignore[no-any-return]

    def _drop_if_unused(self, parameter: Tensor, ranks_without: float) -> None:
        """As in one process, an optimizer leaves alone what no rank has used."""
        if round(ranks_without) == self._job.size:
            parameter.grad = None
        elif is_sharded(parameter) and self._sharding and not self._sharding.fills_gaps:
            raise ConfigurationError(
                "A parameter is used on some ranks only, which this torch's FSDP2 cannot reduce. "
                'Upgrade torch, or use strategy="ddp".'
            )

    def _add_metrics(self, closure: str | None) -> list[str]:
        """A name that comes up later is one rank's own until the next meeting."""
        recorder, control = self._session.recorder, self._control
        assert recorder.passed is not None
        hidden, places = recorder.tally.epoch_only, control.places
        entries = [entry for entry in recorder.passed if entry[0] not in hidden]
        control.propose(name for name, _, _ in entries if name not in places)
        if closure not in self._seen:
            self._seen.add(closure)
            if not self._run.terms.get("names") or not self._run.step:
                control.adopt(self._job.hosts.exchange(control.proposed, "the first step"))
        for name, value, weight in entries:
            if name in places:
                self._paper.add_mean(ballot.METRICS + 2 * places[name], value, weight)
        return self._run.terms["names"]  # type: ignore[no-any-return]

    def means(self, watch: Callable[[float], None] | None) -> Callable[[], dict[str, float]]:
        """The step's metrics over all ranks, once they have arrived. `watch` gets each loss."""
        ballots, session, size = self._ballots, self._session, self._job.size
        recorder = session.recorder

        def read() -> dict[str, float]:
            if watch is not None:
                for each in ballots:
                    watch(each.numbers[ballot.LOSS])
            for first in ballots[:1]:
                session.stopwatch.samples += round(first.numbers[ballot.SAMPLES] * size)
                recorder.tokens += first.numbers[ballot.WEIGHT] * size * recorder.counts_tokens
            return {name: x for each in reversed(ballots) for name, x in each.means().items()}

        return read


def _noter(reached: set[int], key: int) -> Callable[[Tensor], None]:
    return lambda _: reached.add(key)
