"""The arithmetic that makes the ranks' windows act as one large batch."""

import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from evtrain.data.batches import Filler
from evtrain.device import rng
from evtrain.device.shards import is_sharded
from evtrain.distributed import ballot
from evtrain.distributed.ballot import STRAYED, Ballot, Paper
from evtrain.distributed.ddp import Reducer
from evtrain.distributed.fsdp import keep_kinds_apart
from evtrain.distributed.strategy import kept_buffers
from evtrain.errors import ConfigurationError
from evtrain.loop.agreement import SharedControl
from evtrain.loop.gradients import masked_unless, parameters, rescale, unless_zero
from evtrain.loop.session import Session
from evtrain.loop.shortcuts import backward
from evtrain.loop.weights import running_stats
from evtrain.metrics.readout import Scalar

logger = logging.getLogger("evtrain")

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
        self._reducers: dict[tuple[int, ...], tuple[Reducer, int]] = {}
        self._key: tuple[int, ...] | None = None  # the ids of the parameters that train
        self._hooks: dict[int, Any] = {}
        self._reached: set[int] = set()  # the parameters that the latest backward pass has
        self._has_warned = False
        self._group_counts: dict[Optimizer, int] = {}
        self._seen: set[str | None] = set()  # closures
        self.fillers: list[int] = []  # their places in the window
        self._ballots: list[Ballot] = []
        session.recorder.passed = []

    def close(self) -> None:
        while self._reducers:
            self._reducers.popitem()[1][0].close()
        while self._hooks:
            self._hooks.popitem()[1].remove()
        if self._sharding is not None:
            self._sharding.reset()

    def begin_step(self, window: list[Any]) -> None:
        self._size, self._ballots = len(window), []
        self.fillers = [place for place, each in enumerate(window) if type(each) is Filler]
        for place in self.fillers:
            window[place] = window[place].batch

    def end_step(self) -> None:
        if self._buffers:
            self._job.copy_from_first(map(self._run.model.get_buffer, self._buffers))

    def begin_window(self, optimizers: list[Optimizer]) -> None:
        self._optimizers, self._left = optimizers, self._size
        self._paper, self._samples = Paper(), 0
        self._used, self._run_through = set[int](), set[int]()  # at a weight, and at 0
        self._session.recorder.passed = []
        if self._sharding is not None:
            self._sharding.path = 0
            for each in optimizers:  # a new group may come from a list that was taken early
                if self._group_counts.get(each) != len(each.param_groups):
                    self._group_counts[each] = len(each.param_groups)
                    self._sharding.hand_over([each])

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
        if (key := tuple(map(id, trained))) != self._key or self._sharding is not None:
            self._key, self._leaves = key, self._hooked_leaves(trained)
        if not self._left:
            self._reducer, self._choice = self._reducers.get(key) or self._new_reducer(key)
        if self._sharding is not None:
            self._sharding.before_backward(loss, ends_window=not self._left)
        elif not self._left:
            self._reducer.arm()
        self._reached.clear()
        if type(weight) is Tensor or not weight:
            counts = weight > 0 if type(weight) is Tensor else loss.new_zeros((), dtype=torch.bool)
            with masked_unless(counts, self._leaves):
                backward(loss)
        else:
            backward(loss)
        noted = self._used if type(weight) is Tensor or weight else self._run_through
        noted |= self._reached

    def _agree_on_unit(self, weight: Scalar) -> float:
        """To scale by a power of two rounds nothing, so a poor choice changes no bit."""
        most = max(self._job.hosts.exchange(float(weight) * self._size, "the first step"))
        unit = self._run.terms["unit"] = 2.0 ** round(math.log2(most)) if most > 0 else 1.0
        return unit

    def _hooked_leaves(self, trained: list[Tensor]) -> list[Tensor]:
        """Where autograd puts each one's gradient. Each has a hook that notes that."""
        leaves, hooks = trained, self._hooks
        if self._sharding is not None:
            leaves = [self._sharding.gathered.get(id(each), each) for each in trained]
        for parameter, leaf in zip(trained, leaves, strict=True):
            if id(leaf) not in hooks and leaf.requires_grad:
                note = _noter(self._reached, id(parameter))
                hooks[id(leaf)] = leaf.register_post_accumulate_grad_hook(note)
        return leaves

    def _new_reducer(self, key: tuple[int, ...]) -> tuple[Reducer, int]:
        """With a hash of which parameters it is for."""
        run, reducers, trained = self._run, self._reducers, self._trained
        everything, ids = enumerate(parameters(run.optimizers.values())), {*key}
        chosen = [(index, tuple(x.shape)) for index, x in everything if id(x) in ids]
        choice = rng.derive_seed(chosen)
        if len({*self._job.hosts.exchange(choice, "a first backward pass")}) > 1:
            raise ConfigurationError(STRAYED)
        if len(reducers) >= len(run.optimizers) + _SPARE_REDUCERS:
            reducers.pop(next(iter(reducers)))[0].close()
        if self._sharding is not None:
            keep_kinds_apart(self._optimizers)
        blank = torch.zeros(ballot.UNUSED + len(trained), dtype=self.dtype, device=run.device)
        plain = [each for each in trained if not is_sharded(each)]
        reducers[key] = Reducer(run.model, plain, blank, self._owns_gradients), choice
        return reducers[key]

    def finish_window(self, name: str | None) -> Scalar:
        """Wait for the gradients, and return the mean loss over all ranks."""
        session, trained, sharding = self._session, self._trained, self._sharding
        names, own = self._add_metrics(name), self._paper.numbers
        unused = [id(each) not in self._used and self._is_unused(each) for each in trained]
        own += unused
        own[ballot.SAMPLES], own[ballot.CALL] = self._samples, self._control.wants_meeting()
        rates = (group["lr"] for each in self._optimizers for group in each.param_groups)
        known_rates = hash(tuple(rate for rate in rates if type(rate) is float))
        path = (self._choice + known_rates + (sharding.path if sharding else 0)) % ballot.PATHS
        own[ballot.PATH] = path
        if sharding is None:
            unreached = [each for each in trained if id(each) not in self._reached]
        else:  # after FSDP's collectives, so that they come in one order on every rank
            unreached = [each for each in trained if not is_sharded(each)]
            self._reducer.arm()
        mean = self._reducer.finish(unreached, self._paper.as_tensor(self.dtype, session.device))
        result = Ballot(mean, session.device, names, path)
        self._control.note(result)
        self._ballots.append(result)
        if True in unused:  # on a device that lags, only this makes the host wait
            shares = zip(trained, result.numbers[ballot.UNUSED :], strict=True)
            for parameter, share in itertools.compress(shares, unused):
                self._drop_if_unused(parameter, share * self._job.size)
        numbers: Any = mean if session.device.lags else result.numbers
        weight = unless_zero(numbers[ballot.WEIGHT], 1.0)
        rescale(self._optimizers, self._run.terms["unit"] / weight)
        return numbers[ballot.LOSS] / weight  # type: ignore[no-any-return]

    def _is_unused(self, parameter: Tensor) -> bool:
        """Of one that no weighted pass has reached. The step may have given it a gradient."""
        return parameter.grad is None or id(parameter) in self._run_through or is_sharded(parameter)

    def _drop_if_unused(self, parameter: Tensor, ranks_without: float) -> None:
        """As in one process, an optimizer leaves alone what no rank has used."""
        is_missed = id(parameter) not in self._run_through
        if is_missed and self._session.device.lags and not self._has_warned:
            self._has_warned = True
            names = (n for n, each in self._run.model.named_parameters() if each is parameter)
            logger.warning(
                "%s is not used, so this step waits for the device. Freeze what never trains.",
                next(names, "A parameter"),
            )
        if round(ranks_without) == self._job.size:
            parameter.grad = None

    def _add_metrics(self, closure: str | None) -> list[str]:
        """A name that comes up later is one rank's own until the next meeting."""
        recorder, control = self._session.recorder, self._control
        assert recorder.passed is not None
        hidden, places = recorder.tally.epoch_only, control.places
        entries = [entry for entry in recorder.passed if entry[0] not in hidden]
        if new := [entry[0] for entry in entries if entry[0] not in places]:
            control.propose(new)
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
