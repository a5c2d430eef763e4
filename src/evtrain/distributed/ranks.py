"""Passing small values between the ranks' hosts. Every call is one that all of them make."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from evtrain.errors import ConfigurationError, EvtrainError, RankError, describe

T = TypeVar("T")
Ask = Callable[[Any], list[Any]]


class _Request(NamedTuple):
    argument: Any


class _Outcome(NamedTuple):
    value: Any
    error: BaseException | None


def portable(error: BaseException, rank: int) -> BaseException:
    """What the other ranks raise for an error on this one."""
    if isinstance(error, EvtrainError):
        return error
    return RankError(rank, f"failed. {describe(error)}", "".join(traceback.format_exception(error)))


def is_broken_link(error: BaseException) -> bool:
    """Whether a collective has failed. Gloo raises a plain `RuntimeError`."""
    from_gloo = type(error) is RuntimeError and any(
        x in str(error) for x in ("gloo/", "pair closure")
    )
    return from_gloo or isinstance(error, dist.DistError)


class Ranks:
    """A process on its own, for which each of these is trivial. `purpose` is for errors."""

    rank = 0
    size = 1

    def exchange(self, value: T, purpose: str) -> list[T]:
        """Each rank's value, in order."""
        return [value]

    def collect(self, value: T) -> list[T]:
        """As `exchange`, but for rank 0 alone."""
        return [value]

    def broadcast(self, value: T, purpose: str) -> T:
        """Rank 0's value."""
        return value

    def extremes(self, count: int) -> tuple[int, int]:
        """The least and the most of any rank."""
        return count, count

    def everywhere(self, work: Callable[[], T], purpose: str) -> list[T]:
        """Each rank's result. If one raises, all do."""
        outcome, error = self._attempt(work)
        outcomes = self.exchange(outcome, purpose)
        if first := error or next((each.error for each in outcomes if each.error), None):
            raise first
        return [each.value for each in outcomes]

    def on_first(self, work: Callable[[], T], purpose: str) -> T:
        """Rank 0 does the work, and all get its result or its error."""
        return self.led(lambda ask: work(), lambda argument: None, purpose)

    def led(self, lead: Callable[[Ask], T], task: Callable[[Any], Any], purpose: str) -> T:
        """As `on_first`, and whenever rank 0 calls `ask(x)`, `task(x)` is done `everywhere`."""

        def ask(argument: Any) -> list[Any]:
            self.broadcast(_Request(argument), purpose)
            return self.everywhere(partial(task, argument), purpose)

        word: Any
        if self.rank == 0:
            word, error = self._attempt(partial(lead, ask))
            self.broadcast(word, purpose)
        else:
            while isinstance(word := self.broadcast(None, purpose), _Request):
                with contextlib.suppress(Exception):  # it is for rank 0 to say what follows
                    self.everywhere(partial(task, word.argument), purpose)
            error = word.error
        if error is not None:
            raise error
        return word.value  # type: ignore[no-any-return]

    def _attempt(self, work: Callable[[], Any]) -> tuple[_Outcome, Exception | None]:
        try:
            return _Outcome(work(), None), None
        except Exception as error:
            if is_broken_link(error):
                raise
            return _Outcome(None, portable(error, self.rank)), error


ALONE = Ranks()


class Channel(Ranks):
    """Over a gloo group, so no device is involved. One thread uses it at a time."""

    def __init__(self, group: Any, on_break: Callable[[], None]) -> None:
        self.group, self._on_break = group, on_break
        self.rank, self.size = group.rank(), group.size()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_broken_link(error):  # or a third rank might wait for this one for ever
                self._on_break()
            raise

    def exchange(self, value: T, purpose: str) -> list[T]:
        pairs: list[Any] = [None] * self.size
        with self._guarded():
            dist.all_gather_object(pairs, (purpose, value), self.group)
        for rank, (other, _) in enumerate(pairs):
            if other != pairs[0][0]:
                raise ConfigurationError(
                    f"The ranks are out of step: rank 0 is at {pairs[0][0]}, and rank {rank} at "
                    f"{other}. Call the verbs and run.gather on every rank, in the same order."
                )
        return [each for _, each in pairs]

    def collect(self, value: T) -> list[T]:
        values: list[Any] = [] if self.rank else [None] * self.size
        with self._guarded():
            dist.gather_object(value, values or None, 0, self.group)
        return values

    def broadcast(self, value: T, purpose: str) -> T:
        self.exchange(None, purpose)  # of the value itself, it would hold a copy for each rank
        box = [value]
        with self._guarded():
            dist.broadcast_object_list(box, 0, self.group)
        return box[0] if self.rank else value

    def extremes(self, count: int) -> tuple[int, int]:
        both = torch.tensor([-count, count], device="cpu")
        with self._guarded():
            dist.all_reduce(both, dist.ReduceOp.MAX, self.group)
        negated, most = both.tolist()
        return -negated, most
