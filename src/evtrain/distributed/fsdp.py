"""`ev.FSDP2`: sharding a model with torch's `fully_shard`."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from evtrain.bus.routes import check_inline
from evtrain.device.autograd import is_in_backward
from evtrain.device.shards import is_sharded, laid_out_like
from evtrain.device.tensors import map_leaves
from evtrain.distributed.ballot import PATHS
from evtrain.distributed.job import Job
from evtrain.errors import ConfigurationError, suggest

_KEPT_AS = "_evtrain_sharding"
_LARGE_LAYER = 1 << 22  # parameters. A smaller one is not worth the limits on code that uses it.
HINT = (
    "Under FSDP2 a sharded part has whole weights only inside its own call. Call that part, or "
    "leave it out with ev.FSDP2(shard=fn). Read and write weights with trainer.load, "
    "ev.load_weights, or `.full_tensor()` on all ranks."
)


class FSDP2:
    """A strategy that shards weights, gradients and optimizer state over the ranks.

    `shard(model)` applies `fully_shard` to the parts that are gathered one at a time. By default
    they are the blocks in the outermost `ModuleList`s and `Sequential`s. What is left over is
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


class _Forwarding(nn.Parameter):
    """A parameter that sharding has replaced. A list that holds it acts on the new one."""

    slot: tuple[nn.Module, str]

    @classmethod
    def take_over(cls, old: Any, model: nn.Module, name: str) -> None:
        if not is_sharded(old):
            old.grad, old.data = None, old.new_empty(0)  # or that list would keep it whole
            path, _, attribute = name.rpartition(".")
            old.__class__, old.slot = cls, (model.get_submodule(path), attribute)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves((args, kwargs or {}), _in_use)
        return func(*args, **kwargs)


def _in_use(value: Any) -> Any:
    return getattr(*value.slot) if type(value) is _Forwarding else value


def sharding_of(model: nn.Module) -> "Sharding | None":
    return vars(model).get(_KEPT_AS)


def _shard(root: _Root, strategy: FSDP2, job: Job, device: torch.device) -> Any:
    """Returns the mesh."""
    from torch.distributed.fsdp import fully_shard

    model = root.model
    if strategy.shard is not None:
        strategy.shard(model)
    sharded: list[Any] = [each for each in model.parameters() if is_sharded(each)]
    mesh = strategy.options.get("mesh") or (
        sharded[0].device_mesh if sharded else dist.DeviceMesh.from_group(job.group, device.type)
    )
    scalars = {each for each in model.parameters() if not each.ndim}  # FSDP refuses them
    options = {"mesh": mesh, "ignored_params": scalars, **strategy.options}
    for block in () if strategy.shard or sharded else _blocks(model):
        fully_shard(block, **options)
    fully_shard(root, **{**options, "reshard_after_forward": False})
    if unmade := [name for name, each in model.named_parameters() if each.is_meta]:
        raise ConfigurationError(
            f"{unmade[0]} is on the meta device. In FSDP2(shard=fn), shard the whole model, "
            "then call its `to_empty` and initialise it."
        )
    for each in scalars:
        each.data = each.data.to(device)
    policy = strategy.options.get("mp_policy")
    if policy and policy.param_dtype and policy.cast_forward_inputs:  # the root sees no inputs
        model.register_forward_pre_hook(partial(_cast_inputs, policy.param_dtype), with_kwargs=True)
    return mesh


class Sharding:
    """Making one shards the model, for good."""

    def __init__(self, model: nn.Module, strategy: FSDP2, job: Job, device: torch.device) -> None:
        from torch.distributed.fsdp import FSDPModule

        before = dict(model.named_parameters(remove_duplicate=False))
        self._root = _Root(model)
        self.mesh = _shard(self._root, strategy, job, device)
        self.path = 0  # a hash of the units that have run, in order
        self.gathered: dict[int, Tensor] = {}  # by a sharded parameter's id, what autograd sees
        self._versions: dict[int, int] = {}
        self._depth = 0  # of steps, and of calls from outside one
        self._successors, self._gradient_hooks = WeakIdKeyDictionary(), dict[int, Any]()
        for name, new in model.named_parameters(remove_duplicate=False):
            if (old := before.get(name, new)) is not new and type(old) is not _Forwarding:
                self._successors[old], self._gradient_hooks[id(new)] = new, old._backward_hooks
                _Forwarding.take_over(old, model, name)
        self._units: list[Any] = [x for x in self._root.modules() if isinstance(x, FSDPModule)]
        self._fills_gaps_itself = hasattr(self._root, "set_reduce_scatter_unused_params")
        if self._fills_gaps_itself:
            self._units[0].set_reduce_scatter_unused_params(True)
        for index, unit in enumerate(self._units):
            slots = [
                (owner, name, id(each))
                for owner in _territory(unit, FSDPModule)
                for name, each in owner.named_parameters(recurse=False)
                if is_sharded(each)
            ]
            unit.register_forward_pre_hook(partial(self._note, index, slots))
        for part in {model, *_territory(self._root, FSDPModule)} - {self._root}:
            if next(part.parameters(), None) is not None:
                part.register_forward_pre_hook(self._before_call, prepend=True)
                part.register_forward_hook(self._after_call, always_call=True)
        vars(model)[_KEPT_AS] = self

    def hand_over(self, optimizers: Iterable[Optimizer]) -> None:
        """Sharding has replaced the parameters that these were built with."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for index, old in enumerate(group["params"]):
                    new = group["params"][index] = self._successors.get(old, old)
                    if new is not old and old in optimizer.state:
                        state = optimizer.state.pop(old).items()
                        optimizer.state[new] = {key: laid_out_like(x, new) for key, x in state}

    def _note(self, index: int, slots: list[tuple[nn.Module, str, int]], *_: Any) -> None:
        self.path = (self.path * 31 + index + 1) % PATHS
        while slots:  # FSDP keeps these objects from now on
            owner, name, sharded = slots.pop()
            gathered = self.gathered[sharded] = getattr(owner, name)
            self._versions[sharded] = gathered._version
            for hook in (self._gradient_hooks.pop(sharded, None) or {}).values():
                gathered.register_hook(hook)

    def _before_call(self, *_: Any) -> None:
        """So that a hook or the script can call the model or its parts too, on all ranks."""
        self._depth += 1
        if self._depth == 1 and not is_in_backward():  # where activation checkpointing calls it
            with torch.no_grad():
                self._root(lambda: None)

    def _after_call(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth and not is_in_backward():
            self.reshard()

    def _check_unwritten(self) -> None:
        for key, gathered in self.gathered.items():
            if gathered._version != self._versions[key]:
                self._versions = {key: each._version for key, each in self.gathered.items()}
                raise ConfigurationError(
                    "The step has changed a parameter in place. Under FSDP2 that is a copy, so the "
                    "change would be lost. Make it in an AfterUpdate hook."
                )

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def reset(self) -> None:
        """After a fit, which may have failed in the middle of a pass or a window."""
        if self.gathered and hasattr(self._root, "reset_iter_state"):  # it fails before any pass
            self._units[0].reset_iter_state()
        self.reshard()
        for each in self.gathered.values():
            each.grad = None
        self.path = 0

    def before_backward(self, loss: Tensor, ends_window: bool) -> None:
        """Every rank has to bring the same gradients, also of what only another rank has used."""
        self._units[0].set_requires_gradient_sync(ends_window)
        if ends_window and not self._fills_gaps_itself:
            reached = _leaves_of(loss)
            for each in self.gathered.values():
                if each.requires_grad and each.grad is None and id(each) not in reached:
                    each.grad = each.new_zeros(each.shape)

    def around(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def sharded_step(model: Any, batch: Any) -> Any:
            outputs = []

            def call() -> Any:
                outputs.append(step(model, batch))
                return outputs[0].get("loss") if isinstance(outputs[0], Mapping) else outputs[0]

            self._depth += 1
            try:
                self._root(call)
            finally:
                self._depth -= 1
                if not torch.is_grad_enabled():  # no backward pass will do it
                    self.reshard()
            self._check_unwritten()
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


def _leaves_of(loss: Tensor) -> set[int]:
    seen, nodes = set[Any](), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    """Not those inside another, which a router may skip, nor one whose weights are tied outside."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))

    def inside(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_item = isinstance(module, nn.ModuleList | nn.Sequential)
            if is_item and type(child).forward is not nn.Module.forward:
                own = uses(child)
                is_block = [*child.children()] or sum(
                    map(torch.numel, child.parameters())
                ) >= _LARGE_LAYER
                if own and is_block and all(everywhere[key] == count for key, count in own.items()):
                    yield child
            elif not isinstance(child, nn.ModuleDict):
                yield from inside(child)

    everywhere = uses(model)
    return inside(model)


def _territory(module: nn.Module, unit_type: type) -> Iterator[nn.Module]:
    """A unit, and the modules in it that are in no other."""
    yield module
    for child in module.children():
        if not isinstance(child, unit_type):
            yield from _territory(child, unit_type)
