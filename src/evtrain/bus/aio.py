"""Where threads meet an event loop."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, InvalidStateError, wait
from typing import Any, Protocol, TypeVar

import anyio
from anyio.from_thread import BlockingPortal
from anyio.lowlevel import current_token

logger = logging.getLogger("evtrain")

T = TypeVar("T")

# A signal that comes just before a wait, or on another thread, does not end that wait.
SIGNAL_POLL_S = 0.05


async def completion(future: Future[Any], given_up: Callable[[], bool] | None = None) -> None:
    """Wait for `future` on whichever loop is running. Cancelling leaves the future alone."""
    if future.done():
        return
    token, done = current_token(), anyio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(anyio.RunFinishedError):  # the waiter gave up long ago
            token.try_run_sync_soon(done.set)

    future.add_done_callback(wake)
    while not (done.is_set() or (given_up and given_up())):
        with anyio.move_on_after(SIGNAL_POLL_S if given_up else None):
            await done.wait()


class Host(Protocol):
    """Where `async def` handlers run."""

    def call(self, function: Callable[..., Awaitable[T]], *args: object) -> T: ...

    def close(self, timeout_s: float) -> None: ...


class EventLoopHost:
    """The loop that one run's `async def` handlers share.

    With `borrowed`, the caller awaits `serve()` on its own loop. Otherwise the first
    handler starts a thread, so a run that has none pays nothing.
    """

    def __init__(self, borrowed: bool) -> None:
        self._borrowed = borrowed
        self._portal: Future[tuple[BlockingPortal, Future[None]]] = Future()  # and its end
        self._closed: Future[None] = Future()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def closed(self) -> bool:
        return self._closed.done()

    async def serve(self) -> None:
        ended = Future[None]()
        # Shielded: a cancelled `afit` still drains its subscribers here.
        with anyio.CancelScope(shield=True), contextlib.ExitStack() as scope:
            scope.callback(ended.set_result, None)
            async with BlockingPortal() as portal:
                self._portal.set_result((portal, ended))
                try:
                    await completion(self._closed)
                finally:
                    if not self.closed:  # see `lend`: there will be another
                        self._portal = Future()
                    await portal.stop(cancel_remaining=True)

    def call(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        with self._lock:
            if not self._borrowed and self._thread is None:
                self._thread = threading.Thread(
                    target=anyio.run, args=(self.serve,), name="evtrain-loop", daemon=True
                )
                self._thread.start()
        started = False

        def start() -> Awaitable[T]:
            nonlocal started
            started = True
            return function(*args)

        while True:
            portal, ended = self._portal.result()
            try:
                call = portal.start_task_soon(start)
                # A task that asyncio cancels before its first step never answers.
                either: list[Future[Any]] = [call, ended]
                wait(either, return_when=FIRST_COMPLETED)
                call.cancel()
                return call.result()
            except (RuntimeError, CancelledError):
                if started or self.closed:
                    raise

    def close(self, timeout_s: float) -> None:
        """Cancel what still runs. A handler that blocks the loop is left behind."""
        with contextlib.suppress(InvalidStateError):
            self._closed.set_result(None)
        if self._thread is not None:
            self._thread.join(timeout_s)


async def run_beside_loop(
    work: Callable[[EventLoopHost], T], stop: Callable[[], object], hurried: Callable[[], bool]
) -> T:
    """Do `work` on a thread of its own, lending it this loop.

    When cancelled, call `stop` and go on lending the loop until the work has ended, or
    until the user is in a hurry to leave, which raises `KeyboardInterrupt`.
    """
    host, outcome = EventLoopHost(borrowed=True), Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work(host))
        except BaseException as error:
            outcome.set_exception(error)
        finally:
            host.close(0)

    # As it ends, `asyncio.run` cancels every task, shield or not, and waits for them.
    cancelled = anyio.get_cancelled_exc_class()

    async def lend() -> None:
        while not (host.closed or hurried()):
            with contextlib.suppress(cancelled):
                await host.serve()

    async def see_out() -> None:
        while not (outcome.done() or hurried()):
            with contextlib.suppress(cancelled), anyio.CancelScope(shield=True):
                await completion(outcome, hurried)
        host.close(0)

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(run,), name="evtrain-training", daemon=True
    )
    thread.start()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lend)
            tasks.start_soon(see_out)
            try:
                await completion(outcome, hurried)
            finally:
                if not outcome.done():
                    stop()
    except BaseException:
        if outcome.done() and (error := outcome.exception()) is not None:
            logger.error("The run failed while it was being cancelled.", exc_info=error)
        raise
    finally:
        if outcome.done():
            thread.join()
        if hurried():
            raise KeyboardInterrupt from None
    return outcome.result()
