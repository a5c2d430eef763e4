"""Which function handles which events, checked once, when it is added."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from evtrain.errors import ConfigurationError
from evtrain.events import Event

Handler = TypeVar("Handler", bound=Callable[..., Any])
_MARK = "__evtrain_on__"


class Interest(NamedTuple):
    types: tuple[type[Event], ...]
    every_n_steps: int = 1
    without: tuple[type[Event], ...] = ()


class Route(NamedTuple):
    function: Callable[..., Any]
    types: tuple[type[Event], ...]
    every_n_steps: int
    without: tuple[type[Event], ...] = ()


class Target(NamedTuple):
    """A function that gets one class of event, once, however many of its routes lead there."""

    function: Callable[..., Any]
    intervals: tuple[int, ...]  # its `every_n_steps`; none if it gets every event
    name: str

    def takes(self, event: Event) -> bool:
        return not self.intervals or any(map(event.falls_on, self.intervals))


class RouteTable(dict[type[Event], tuple[Target, ...]]):
    """The targets for each event class, worked out at its first event."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self.routes = tuple(routes)

    def __missing__(self, cls: type[Event]) -> tuple[Target, ...]:
        functions: dict[int, Callable[..., Any]] = {}
        intervals: dict[int, set[int]] = {}
        for function, types, every_n_steps, without in self.routes:
            if issubclass(cls, types) and not issubclass(cls, without):
                functions[id(function)] = function
                intervals.setdefault(id(function), set()).add(every_n_steps)
        found = self[cls] = tuple(
            Target(functions[key], () if 1 in each else tuple(each), _owners_name(functions[key]))
            for key, each in intervals.items()
        )
        return found


def interest(types: Sequence[Any], every_n_steps: int = 1) -> Interest:
    for candidate in types or [None]:
        if not (isinstance(candidate, type) and issubclass(candidate, Event)):
            raise ConfigurationError(
                f"Expected an event class, got {candidate!r}. Name the events in brackets, "
                "as in `(ev.AfterTrainIter)`, or `(ev.Event)` for all of them."
            )
    if type(every_n_steps) is not int or every_n_steps < 1:
        raise ConfigurationError(f"every_n_steps must be 1 or more, got {every_n_steps!r}.")
    if every_n_steps > 1 and not any(cls.frequent for cls in types):
        raise ConfigurationError(
            f"every_n_steps thins per-step events only, and {types[0].__name__} is not one. "
            "Remove it, or test `event.step` in the handler."
        )
    return Interest(tuple(types), every_n_steps)


def on(
    *types: type[Event], every_n_steps: int = 1, without: tuple[type[Event], ...] = ()
) -> Callable[[Handler], Handler]:
    """Mark a method of an `ev.Subscriber` or `ev.Hook` as the handler of these events."""
    wanted = interest(types, every_n_steps)._replace(without=without)

    def mark(method: Handler) -> Handler:
        setattr(method, _MARK, (*getattr(method, _MARK, ()), wanted))
        return method

    return mark


def marked_routes(owner: object, required: bool = True) -> list[Route]:
    """The routes of `@ev.on` methods. An unmarked override keeps its parent's events."""
    marks: dict[str, tuple[Interest, ...]] = {}
    for cls in reversed(type(owner).__mro__):
        for name, member in vars(cls).items():
            if callable(member) and hasattr(member, _MARK):
                marks[name] = getattr(member, _MARK)
    if required and not marks:
        raise ConfigurationError(
            f"{type(owner).__name__} handles no event. Mark a method with `@ev.on(EventType)`."
        )
    methods = {name: getattr(owner, name) for name in marks}
    return [Route(methods[name], *each) for name, mark in marks.items() for each in mark]


def is_same(handler: object, other: object) -> bool:
    """Identity, except for methods: each look-up of one makes a new object."""
    return handler is other or (inspect.isroutine(handler) and handler == other)


def name_of(function: object) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def _owners_name(function: object) -> str:
    return name_of(getattr(function, "__self__", function))


def check_signature(function: Any, role: str, *parameters: str) -> None:
    """Refuse a `function` that cannot be called with these positional arguments."""
    wanted = f"({', '.join(parameters)})"
    if not callable(function):
        raise ConfigurationError(f"{role} must be a function of {wanted}, got {function!r}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(
            f"{role} `{name_of(function)}` is a generator, so calling it would run nothing. "
            "Remove its `yield`."
        )
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # a built-in that does not say
        return
    try:
        signature.bind(*parameters)
    except TypeError as error:
        raise ConfigurationError(
            f"{role} `{name_of(function)}{signature}` is called with {wanted}: {error}. "
            f"Write `def {name_of(function).replace('<lambda>', 'f')}{wanted}`."
        ) from None


def check_inline(function: Any, role: str, *parameters: str) -> None:
    """As `check_signature`, for a function that the training thread calls."""
    check_signature(function, role, *parameters)
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(
            f"{role} `{name_of(function)}` runs on the training thread and cannot be "
            "`async def`. Use a plain `def`, or `@trainer.on` to observe asynchronously."
        )
