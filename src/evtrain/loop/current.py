"""`ev.current_run` and `ev.log`: reaching the run from inside a step or a hook.

`torch.compile` traces both without a graph break.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.compiler import is_dynamo_compiling

from evtrain.device.autograd import is_in_backward
from evtrain.errors import ConfigurationError, EvtrainError
from evtrain.loop.run import Run
from evtrain.metrics.media import Media
from evtrain.metrics.objects import is_metric
from evtrain.values import flatten


class _Thread(threading.local):
    """Not a context variable, which the compiler cannot read."""

    def __init__(self) -> None:
        self.run: Run | None = None


_thread = _Thread()
_active: set[Run] = set()


def _after_fork() -> None:
    """A loader worker's copy of the run is dead: what it logged there would vanish."""
    _thread.run = None
    _active.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def made_current(run: Run) -> Iterator[None]:
    outer, _thread.run = _thread.run, run
    _active.add(run)
    try:
        yield
    finally:
        _active.discard(run)
        _thread.run = outer


def _find_run() -> Run | None:
    run = _thread.run
    if run is None and len(_active) == 1 and is_in_backward():
        (run,) = _active  # on CUDA, backward runs on autograd's thread while ours waits
    return run


def current_run() -> Run:
    """The live `Run`, from inside a step or a hook."""
    run = _find_run()
    if run is None or run.session is None:
        raise EvtrainError("ev.current_run() works only inside a step or a hook.")
    return run


def log(
    name: str,
    value: Any,
    *,
    on_step: bool = True,
    on_epoch: bool = True,
    prog_bar: bool = False,
    weight: Any = None,
) -> None:
    """Log a number, a mapping, a torchmetrics object, `ev.Image`, `ev.Histogram` or `ev.Text`.

    `weight` defaults to the batch's. Outside a step or a hook this only warns, so that a
    model which logs can still be called on its own.
    """
    run = _find_run()
    if run is None or run.session is None:
        if not is_dynamo_compiling():
            warnings.warn(f"ev.log({name!r}) outside a step or a hook logs nothing.", stacklevel=2)
    elif is_dynamo_compiling():  # the compiled code repeats this assignment each time that it runs
        call = name, _as_of_now(value), on_step, on_epoch, prog_bar, _as_of_now(weight)
        run.traced_logs = call, run.traced_logs  # for a list, it would compile anew at each length
    else:
        _log(run, name, value, on_step, on_epoch, prog_bar, weight)


# From code that the compiler has given up on, it would compile `log` anew for each name.
set_code_exec_strategy(log.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def _as_of_now(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_of_now(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else value


def log_traced(run: Run) -> None:
    """Make the calls that compiled code has noted."""
    calls = []
    while run.traced_logs:
        call, run.traced_logs = run.traced_logs
        calls.append(call)
    for call in reversed(calls):
        _log(run, *call)


def _log(
    run: Run, name: str, value: Any, on_step: bool, on_epoch: bool, prog_bar: bool, weight: Any
) -> None:
    assert run.session is not None
    if not (on_step or on_epoch):
        raise ConfigurationError(f"ev.log({name!r}) needs on_step or on_epoch to be true.")
    recorder = run.session.recorder
    if type(value) is Tensor or type(value) is float:  # by far the most common
        recorder.log(name, value, on_step, on_epoch, prog_bar, weight)
        return
    for key, item in flatten(value, f"{name}/") if isinstance(value, Mapping) else [(name, value)]:
        if recorder.between_batches and is_metric(item) and getattr(item, "sync_on_compute", True):
            # It is about to make collectives of its own, in which a lone rank would hang.
            run.session.ranks.exchange(None, f"ev.log({key!r}) of a metric that syncs")
        if not isinstance(item, Media):
            recorder.log(key, item, on_step, on_epoch, prog_bar, weight)
        elif recorder.publishes:
            recorder.media.append((recorder.full_name(key), item.capture(run.session.device)))
