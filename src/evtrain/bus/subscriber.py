"""What a user tells the bus about an observer."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

from evtrain.bus.routes import Interest, Route, RouteTable, check_signature, marked_routes, name_of
from evtrain.errors import ConfigurationError, suggest
from evtrain.events import Event

if TYPE_CHECKING:
    from evtrain.bus.delivery import Delivery

Overflow = Literal["spill", "drop_oldest", "block"]
OnRanks = Literal["all"] | int | Collection[int]
DEFAULT_CAPACITY = 4096
BUILT_IN_PATIENCE_S = 0.1


class Subscriber:
    """An observer with one mailbox. Mark its handlers with `@ev.on(EventType)`.

    Set the options on the class or the instance. With `patience_s`, events may gather that
    long before it is woken: each waking takes the GIL from the training thread. With
    `precedes_checkpoints`, a checkpoint waits up to a second for it, so a kill leaves it no gap.
    """

    capacity: int = DEFAULT_CAPACITY
    overflow: Overflow = "spill"
    critical: bool = False
    process: bool = False
    ranks: OnRanks = 0
    patience_s: float = 0.0
    precedes_checkpoints: bool = False
    keeps_record: bool = False

    def caught_up(self) -> None:
        """Called when the mailbox runs empty and before a flush ends: write buffers here."""


class Service(Subscriber):
    """A subscriber that holds something for as long as it is served, also from mid-run on."""

    def start(self, delivery: "Delivery") -> None:
        """Called before it gets an event, while nobody can publish one."""

    def stop(self) -> None:
        """Called last of all, on its own thread."""


@dataclass
class SubscriberStats:
    """What became of one subscriber's events in one run."""

    delivered: int = 0  # handled without an error
    failed: int = 0
    dropped: int = 0
    peak_lag: int = 0  # the most events that waited at once
    seconds: float = 0.0  # spent in its handlers
    cpu_seconds: float = 0.0  # of those, computing on its thread of the trainer's process
    abandoned: bool = False
    error: str | None = None  # the first one


class Subscription:
    """A subscriber's routes and mailbox options. It lasts from run to run."""

    def __init__(
        self,
        owner: Any,
        name: str,
        routes: Iterable[Route],
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "spill",
        critical: bool = False,
        process: bool = False,
        ranks: OnRanks = 0,
    ) -> None:
        listed = list(ranks) if isinstance(ranks, Collection) else [ranks]
        if ranks != "all" and not all(type(each) is int and each >= 0 for each in listed):
            raise ConfigurationError(
                f'ranks of {name} must be "all", a rank or a list of them, got {ranks!r}.'
            )
        if type(capacity) is not int or capacity < 1:
            raise ConfigurationError(f"capacity of {name} must be 1 or more, got {capacity!r}.")
        if overflow not in get_args(Overflow):
            hint = suggest(overflow, get_args(Overflow))
            raise ConfigurationError(f"{name} has the unknown overflow {overflow!r}. {hint}")
        self.owner = owner
        self.name = name
        self.table = RouteTable(routes)
        self.demands = self.table.routes  # an event that no subscription demands is not built
        self.capacity = capacity
        self.overflow = overflow
        self.critical = critical
        self.process = process
        self.ranks = None if ranks == "all" else set(listed)
        options = owner if isinstance(owner, Subscriber) else Subscriber
        self.patience_s = options.patience_s
        self.precedes_checkpoints = options.precedes_checkpoints
        self.keeps_record = options.keeps_record
        for route in self.table.routes:
            # Ours are known to fit, and are subscribed again at each verb.
            if not str(getattr(route.function, "__module__", "")).startswith("evtrain."):
                check_signature(route.function, "The subscriber", "event")

    def overhear(self, cls: type[Event]) -> None:
        """Get these events only where they are built for another reason."""
        self.demands = tuple(x._replace(without=(*x.without, cls)) for x in self.demands)

    @classmethod
    def of_function(cls, handler: Any, wanted: Interest, **options: Any) -> "Subscription":
        return cls(handler, name_of(handler), [Route(handler, *wanted)], **options)

    @classmethod
    def of(cls, subscriber: Subscriber) -> "Subscription":
        if not isinstance(subscriber, Subscriber):
            raise ConfigurationError(
                f"A subscriber must be an instance of an ev.Subscriber class, got {subscriber!r}. "
                "Add a function with `@trainer.on(EventType)`, and an ev.Hook with `hooks=`."
            )
        return cls(
            subscriber,
            type(subscriber).__name__,
            marked_routes(subscriber),
            subscriber.capacity,
            subscriber.overflow,
            subscriber.critical,
            subscriber.process,
            subscriber.ranks,
        )
