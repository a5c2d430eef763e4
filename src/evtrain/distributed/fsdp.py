"""`ev.FSDP2`: sharding a model with torch's `fully_shard`."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from evtrain.bus.routes import check_inline
from evtrain.device.shards import is_sharded, laid_out_like
from evtrain.device.tensors import map_leaves
from evtrain.distributed.ballot import PATHS
from evtrain.distributed.job import Job
from evtrain.errors import ConfigurationError, suggest

_KEPT_AS = "_evtrain_sharding"


class FSDP2:
    """A strategy that shards weights, gradients and optimizer state over the ranks.

    `shard(model)` applies `fully_shard` to the parts that are gathered one at a time. By default
    they are the items of the outermost `ModuleList`s and `Sequential`s. What is left over is
    gathered for the whole step. `options`, such as `mp_policy`, go to evtrain's own calls.
    """

    def __init__(self, shard: Callable[[Any], object] | None = None, **options: Any) -> None:
        from torch.distributed.fsdp import fully_shard

        if shard is not None:
            check_inline(shard, "FSDP2's shard", "model")
        known = inspect.signature(fully_shard).parameters.keys() - {"module", "ignored_params"}
        for name in options.keys() - known:
            raise ConfigurationError(f"FSDP2 takes no {name!r}. {suggest(name, known)}")
        self.shard, self.options = shard, options


class _Root(nn.Module):
    """FSDP gathers weights around `forward`, and a step may call any part of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


def sharding_of(model: nn.Module) -> "Sharding | None":
    return vars(model).get(_KEPT_AS)


class Sharding:
    """Making one shards the model, for good."""

    def __init__(self, model: nn.Module, strategy: FSDP2, job: Job, device: torch.device) -> None:
        from torch.distributed.fsdp import FSDPModule, fully_shard

        self._before = dict(model.named_parameters(remove_duplicate=False))
        self._model, self._root = model, _Root(model)
        if strategy.shard is not None:
            strategy.shard(model)
        meshes = [each.device_mesh for each in model.parameters() if is_sharded(each)]  # type: ignore[attr-defined]
        self.mesh = strategy.options.get("mesh") or (
            meshes[0] if meshes else torch.distributed.DeviceMesh.from_group(job.group, device.type)
        )
        scalars = {each for each in model.parameters() if not each.ndim}  # FSDP refuses them
        options = {"mesh": self.mesh, "ignored_params": scalars, **strategy.options}
        for block in () if meshes else _blocks(model):
            fully_shard(block, **options)
        fully_shard(self._root, **{**options, "reshard_after_forward": False})
        if unmade := [name for name, each in model.named_parameters() if each.is_meta]:
            raise ConfigurationError(
                f"{unmade[0]} is on the meta device. In FSDP2(shard=fn), shard the whole model, "
                "then call its `to_empty` and initialise it."
            )
        for each in scalars:
            each.data = each.data.to(device)
        self._units: list[Any] = [x for x in self._root.modules() if isinstance(x, FSDPModule)]
        if self.can_fill_gaps():
            self._units[0].set_reduce_scatter_unused_params(True)
        self.path = 0  # a hash of the units that have run, in order
        self.gathered: dict[int, Tensor] = {}  # by a sharded parameter's id, what autograd sees
        self._in_step = False
        for index, unit in enumerate(self._units):
            unit.register_forward_pre_hook(
                partial(self._note, index, list(_slots(unit, FSDPModule)))
            )
        policy: Any = options.get("mp_policy")
        if policy and policy.param_dtype and policy.cast_forward_inputs:  # the root sees no inputs
            model.register_forward_pre_hook(
                partial(_cast_inputs, policy.param_dtype), with_kwargs=True
            )
        model.register_forward_pre_hook(self._before_call, prepend=True)
        model.register_forward_hook(self._after_call, always_call=True)
        vars(model)[_KEPT_AS] = self

    def hand_over(self, optimizers: Iterable[Optimizer]) -> None:
        """Sharding has replaced the parameters that these were built with."""
        after = dict(self._model.named_parameters(remove_duplicate=False))
        successors = {id(each): after.get(name, each) for name, each in self._before.items()}
        self._before = {}
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for index, old in enumerate(group["params"]):
                    new = group["params"][index] = successors.get(id(old), old)
                    if new is not old and old in optimizer.state:
                        state = optimizer.state.pop(old).items()
                        optimizer.state[new] = {key: laid_out_like(x, new) for key, x in state}

    @staticmethod
    def can_fill_gaps() -> bool:
        """Whether this torch reduces a parameter that some ranks have not used."""
        from torch.distributed.fsdp import FSDPModule

        return hasattr(FSDPModule, "set_reduce_scatter_unused_params")

    def _note(self, index: int, slots: list[tuple[nn.Module, str, int]], *_: Any) -> None:
        self.path = (self.path * 31 + index + 1) % PATHS
        while slots:  # FSDP keeps these objects from now on
            owner, name, sharded = slots.pop()
            self.gathered[sharded] = getattr(owner, name)

    def _before_call(self, *_: Any) -> None:
        """So that a hook or the script can call the model too, on all ranks."""
        if not self._in_step:
            with torch.no_grad():
                self._root(lambda: None)

    def _after_call(self, *_: Any) -> None:
        if not self._in_step:
            self.reshard()

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def reset(self) -> None:
        """After a fit, which may have failed in the middle of a pass or a window."""
        getattr(self._root, "reset_iter_state", self.reshard)()
        self.reshard()
        for each in self.gathered.values():
            each.grad = None
        self.path = 0

    def reduce_next(self, reduces: bool) -> None:
        """Whether the next backward pass ends a window."""
        self._units[0].set_requires_gradient_sync(reduces)

    def around(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def sharded_step(model: Any, batch: Any) -> Any:
            outputs = []

            def call() -> Any:
                outputs.append(step(model, batch))
                return outputs[0].get("loss") if isinstance(outputs[0], Mapping) else outputs[0]

            self._in_step = True
            try:
                self._root(call)
            finally:
                self._in_step = False
                if not torch.is_grad_enabled():  # no backward pass will do it
                    self.reshard()
            return outputs[0]

        return sharded_step


def keep_kinds_apart(optimizers: Iterable[Optimizer]) -> None:
    """A `foreach` kernel takes sharded tensors, or others."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if group.get("foreach", False) is None and len({*map(is_sharded, group["params"])}) > 1:
            group["foreach"] = False


def _cast_inputs(dtype: torch.dtype, model: nn.Module, *arguments: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return map_leaves(arguments, cast)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Not those inside another, which a router may skip, nor one whose weights are tied outside."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_item = isinstance(module, nn.ModuleList | nn.Sequential)
            if is_item and type(child).forward is not nn.Module.forward:
                own = uses(child)
                if own and all(everywhere[key] == count for key, count in own.items()):
                    yield child
            elif not isinstance(child, nn.ModuleDict):
                yield from inside(child)

    everywhere = uses(model)
    return inside(model)


def _slots(module: nn.Module, unit_type: type) -> Iterator[tuple[nn.Module, str, int]]:
    """Where a unit's own sharded parameters are."""
    for name, parameter in module.named_parameters(recurse=False):
        if is_sharded(parameter):
            yield module, name, id(parameter)
    for child in module.children():
        if not isinstance(child, unit_type):
            yield from _slots(child, unit_type)
