"""`ev.EMA`: an exponential moving average of the weights."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from evtrain.bus.routes import on
from evtrain.device.shards import laid_out_like, local
from evtrain.errors import ConfigurationError
from evtrain.events import AfterRun, AfterUpdate, BeforeRun, BeforeTrain
from evtrain.loop.hooks import Hook
from evtrain.loop.run import Run
from evtrain.loop.weights import live_state, running_stats


class EMA(Hook):
    """After each update, `average = decay * average + (1 - decay) * weight`.

    Evaluation and a checkpoint's `model.pt` use the average. It covers what trains: parameters
    that require gradients, and norm layers' statistics. `warmup` forgets the first weights sooner.
    """

    def __init__(self, decay: float = 0.999, warmup: bool = False) -> None:
        if not (isinstance(decay, int | float) and 0 <= decay < 1):
            raise ConfigurationError(f"EMA(decay={decay!r}) must be at least 0 and below 1.")
        self.decay = decay
        self.warmup = warmup
        self.updates = 0
        self.weights: dict[str, Tensor] = {}
        self._frozen: list[Tensor] | None = None  # `None` until the model has been looked at
        self._live: list[Tensor] = []
        self._averages: list[Tensor] = []
        self._versions: list[int] = []  # of the live weights, as the last verb ended

    def evaluation_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        if self.weights:  # pruning, for one, renames parameters
            self._follow(model, adopts=False)
        return self.weights

    @on(AfterRun)
    def after_run(self, event: AfterRun, run: Run) -> None:
        self._versions = [each._version for each in self._live]

    @on(BeforeRun)
    def before_run(self, event: BeforeRun, run: Run) -> None:
        """Weights that were written to between verbs, as by `load_state_dict`, are meant."""
        versions, self._versions = self._versions, []
        state = live_state(run.model) if versions else {}
        live = [state.get(name, old) for name, old in zip(self.weights, self._live, strict=False)]
        written = [*map(_is_written, live, self._live, versions)]
        written = run.gather(written)[0]  # the others have just been given rank 0's weights
        for index in itertools.compress(range(len(live)), written):
            self._averages[index].copy_(live[index].detach())

    @on(BeforeTrain)
    def before_train(self, event: BeforeTrain, run: Run) -> None:
        assert run.session is not None
        if not run.iter and not run.session.settings.fast_dev_run:
            self.load_state_dict({"updates": 0, "weights": {}})
        self._follow(run.model)

    @on(AfterUpdate)
    def after_update(self, event: AfterUpdate, run: Run) -> None:
        if self._frozen is None or any(each.requires_grad for each in self._frozen):
            self._follow(run.model)
        self.updates += 1
        decay = self.decay
        if self.warmup:
            decay = min(decay, (1 + self.updates) / (10 + self.updates))
        with torch.no_grad():
            live = [x.float() if x.itemsize < 4 else x for x in map(local, self._live)]
            if live:
                torch._foreach_lerp_([*map(local, self._averages)], live, 1 - decay)

    def _follow(self, model: nn.Module, adopts: bool = True) -> None:
        """Pair each average with its weight. One that is new to training starts as its own."""
        stats = {id(each) for each in running_stats(model)}
        tensors = {id(x): (name, x) for name, x in live_state(model).items() if torch.is_tensor(x)}
        paired = dict(zip(map(id, self._live), self._averages, strict=True))
        frozen, weights, followed = [], {}, []
        for name, live in tensors.values():  # tied weights come once
            if is_lazy(live) or not live.is_floating_point():
                continue
            average = paired.get(id(live), self.weights.get(name))
            if average is not None or (adopts and (live.requires_grad or id(live) in stats)):
                # In half precision, a step of a thousandth of the gap would round to nothing.
                dtype = torch.promote_types(live.dtype, torch.float32)
                start = laid_out_like(live if average is None else average, live).detach()
                weights[name] = start.to(live.device, dtype, copy=average is None)
                followed.append(live)
            elif isinstance(live, nn.Parameter):
                frozen.append(live)
        self.weights, self._live, self._averages = weights, followed, list(weights.values())
        self._frozen = [*frozen, *filter(is_lazy, model.parameters())]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.weights, self._frozen = state["updates"], dict(state["weights"]), None
        self._live, self._averages, self._versions = [], [], []


def _is_written(live: Tensor, old: Tensor, version: int) -> bool:
    """A move to another device replaces buffers too, with equal ones."""
    if live is old:
        return old._version != version
    return live.shape == old.shape and not torch.equal(live, old.to(live))
