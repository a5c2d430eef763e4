"""Handlers that run inline on the training thread and may change the run."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from evtrain import events
from evtrain.bus.routes import Route, RouteTable, check_inline, is_same, marked_routes, name_of
from evtrain.errors import ConfigurationError

_INLINE = [
    cls
    for name, cls in vars(events).items()
    if name.startswith(("Before", "After")) or name in ("NonFiniteLoss", "CommandApplied")
]


class Hook:
    """Mark its methods with `@ev.on(EventType)`. They are called with `(event, run)`.

    Give it `state_dict()` and `load_state_dict(state)`, and checkpoints hold its state.
    """

    def evaluation_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Values, by state dict name, that evaluation and `model.pt` use for the model's own."""
        return {}


class Hooks:
    """A trainer's hooks, in the order in which they were added."""

    def __init__(self) -> None:
        self.table = RouteTable(())
        self._owned: list[tuple[object, Route]] = []
        self._instances: list[Hook] = []

    def add(self, hook: object) -> None:
        if not isinstance(hook, Hook):
            raise ConfigurationError(
                f"A hook must be an instance of an ev.Hook class, got {hook!r}. Add a function "
                "with `@trainer.hook(EventType)`, and an ev.Subscriber with `subscribers=`."
            )
        if hasattr(hook, "state_dict") != hasattr(hook, "load_state_dict"):
            raise ConfigurationError(
                f"{type(hook).__name__} needs both state_dict and load_state_dict, or neither."
            )
        self.add_routes(hook, marked_routes(hook, required=not hasattr(hook, "state_dict")))
        self._instances = [*(each for each in self._instances if each is not hook), hook]

    def stateful(self) -> dict[str, Any]:
        """By class name. A second of one class is `Name#2`."""
        found: dict[str, Any] = {}
        for hook in self._instances:
            if hasattr(hook, "state_dict"):
                name = type(hook).__name__
                earlier = sum(type(other).__name__ == name for other in found.values())
                found[f"{name}#{earlier + 1}" if earlier else name] = hook
        return found

    def evaluation_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Those of the first hook that has any."""
        offers = (hook.evaluation_weights(model) for hook in self._instances)
        return next(filter(None, offers), {})

    def add_routes(self, owner: object, routes: Iterable[Route]) -> None:
        added = [(owner, route) for route in routes]
        for _, route in added:
            check_inline(route.function, "The hook", "event", "run")
            for cls in route.types:
                if not any(issubclass(inline, cls) for inline in _INLINE):
                    raise ConfigurationError(
                        f"The hook `{name_of(route.function)}` would never be called: the loop "
                        f"does not publish {cls.__name__} itself. Use `@trainer.on`."
                    )
        self._set([*self._owned, *added])

    def remove(self, owner: object) -> bool:
        before = len(self._owned) + len(self._instances)
        self._instances = [each for each in self._instances if each is not owner]
        self._set([pair for pair in self._owned if not is_same(pair[0], owner)])
        return len(self._owned) + len(self._instances) < before

    def _set(self, owned: list[tuple[object, Route]]) -> None:
        self._owned = owned
        self.table = RouteTable(route for _, route in owned)
