"""Trouble on another rank. Word of it goes through the store, where collectives may be stuck."""

import contextlib
import hashlib
import json
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator

import torch.distributed as dist

from evtrain.bus.core import Bus
from evtrain.bus.routes import on
from evtrain.bus.subscriber import Subscriber
from evtrain.distributed.job import Job
from evtrain.distributed.ranks import is_broken_link
from evtrain.errors import EvtrainError, RankError, describe, some
from evtrain.events import Stalled, SubscriberFailed, parse_event

logger = logging.getLogger("evtrain")

POLL_S = 0.5
ROLL_CALL_S = 3.0
_ROLL_POLL_S = 0.02


class Vigil(Subscriber):
    """For one verb: passes stalls and subscribers' failures to rank 0, and ends a broken job."""

    ranks = "all"

    def __init__(self, job: Job, bus: Bus) -> None:
        self._job, self._bus, self._pid = job, bus, os.getpid()
        self._store = dist.PrefixStore(f"verb-{next(job.verbs)}", job.store)
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="evtrain-ranks", daemon=True)
        self._news_read = 0
        self._has_explained = False

    @contextlib.contextmanager
    def kept(self, progress: Callable[[], int]) -> Iterator[None]:
        """An error that leaves this block is explained first."""
        if not self._job.turn.acquire(blocking=False):
            raise EvtrainError("With several ranks, a process can run only one verb at a time.")
        self._progress = progress
        logger.addFilter(self._say_once)
        self._thread.start()
        try:
            yield
        except BaseException as error:
            if (explained := self.explain(error)) is error:
                raise
            raise explained from error
        finally:
            self.stop()
            self._job.turn.release()

    def stop(self) -> None:
        """Before any rank can exit, because rank 0 may be the store's host."""
        logger.removeFilter(self._say_once)
        self._over.set()
        self._thread.join(ROLL_CALL_S)

    def _is_first_to_say(self, text: str) -> bool:
        if self._over.is_set() or os.getpid() != self._pid:
            return True
        key = hashlib.sha256(text.encode(errors="replace")).hexdigest()
        with contextlib.suppress(dist.DistError):
            own = str(self._job.rank)
            return self._store.compare_set(f"said/{key}", "", own).decode() == own
        return True

    def _say_once(self, record: logging.LogRecord) -> bool:
        is_new = self._is_first_to_say(record.getMessage())
        if self._job.rank:
            record.msg = f"[rank {self._job.rank}] {record.msg}"
        return is_new

    @on(Stalled, SubscriberFailed)
    def pass_on(self, event: Stalled | SubscriberFailed) -> None:
        """When one rank stalls, all do. Of those that stand at the same line, one speaks."""
        if event.rank == self._job.rank and not self._over.is_set():
            gist = event.model_dump_json(include={"step", "stack", "subscriber", "error"})
            if self._is_first_to_say(gist) and event.rank:
                text = event.model_dump_json(exclude={"seq", "epoch", "iter", "step"})
                self._store.set(f"news/{self._store.add('news', 1)}", text)

    def _watch(self) -> None:
        with contextlib.suppress(dist.DistError):  # the store is gone, and collectives will say so
            while not self._over.wait(POLL_S):
                self._read_news()
                if self._job.store.check(["alarm"]):
                    self._answer()
                    self._job.close()
                    return
            self._read_news()

    def _read_news(self) -> None:
        while self._job.rank == 0 and self._store.check([key := f"news/{self._news_read + 1}"]):
            self._news_read += 1
            self._bus.publish(parse_event(self._store.get(key)))

    def _answer(self) -> None:
        self._job.store.append("alive", f"{self._job.rank} ")

    def _alive(self) -> set[int]:
        return set(map(int, self._job.store.get("alive").split()))

    def explain(self, error: BaseException) -> BaseException:
        """Let the other ranks know of an error here. Returns the one that this rank raises."""
        if self._has_explained:
            return error
        self._has_explained, is_own = True, not is_broken_link(error)
        try:
            if is_own and isinstance(error, Exception) and self._all_have_failed():
                return error
            cause = self._find_cause(error if is_own else None)
        except dist.DistError:
            cause = RankError(0, "or its node is gone: the job's store does not answer.")
        self._job.close()
        if is_own or cause is None:
            error.add_note(f"This happened on rank {self._job.rank}.")
            return error
        cause.__cause__ = error
        return cause

    def _all_have_failed(self) -> bool:
        """Then nobody waits in a collective, and the groups can serve another verb."""
        key = f"failed/{self._progress()}/{self._job.group._get_sequence_number_for_group()}"
        self._store.add(key, 1)
        _wait_until(lambda: self._job.is_closed or self._store.add(key, 0) == self._job.size)
        return not self._job.is_closed and self._store.add(key, 0) == self._job.size

    def _find_cause(self, own: BaseException | None) -> RankError | None:
        job, store = self._job, self._job.store
        if own is not None:
            trace = "".join(traceback.format_exception(own))
            store.compare_set("cause", "", json.dumps([job.rank, describe(own), trace]))
        self._answer()
        store.set("alarm", "1")
        job.close()
        _wait_until(lambda: store.check(["cause"]) or len(self._alive()) >= job.size - 1)
        _wait_until(lambda: store.check(["cause"]) or len(self._alive()) == job.size, 2 * POLL_S)
        if store.check(["cause"]):
            rank, what, trace = json.loads(store.get("cause"))
            return RankError(rank, f"failed. {what}", trace)
        if missing := sorted({*range(job.size)} - self._alive()):
            others = f" So do: {some([*map(str, missing[1:])])}." if missing[1:] else ""
            return RankError(missing[0], f"gives no answer: it was killed, or has left.{others}")
        return None


def _wait_until(condition: Callable[[], bool], timeout_s: float = ROLL_CALL_S) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(_ROLL_POLL_S)
