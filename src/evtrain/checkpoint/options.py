"""`ev.Checkpoint`: what to save, when and where."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from evtrain.checkpoint import places
from evtrain.checkpoint.format import Saved
from evtrain.checkpoint.restoring import Resumption
from evtrain.checkpoint.saving import Saving
from evtrain.checkpoint.selection import Selection, parse_include
from evtrain.checkpoint.shelf import Shelf
from evtrain.distributed.ranks import Ask
from evtrain.errors import ConfigurationError
from evtrain.loop.monitor import Mode, Monitor, check_mode
from evtrain.loop.run import Run
from evtrain.loop.session import Session
from evtrain.loop.weights import live_state


class Checkpoint:
    """Saves after each epoch, every so many steps or minutes, and at the end.

    Without `monitor` the newest `keep` stay. With it, the best `keep` and the newest stay.
    `keep=None` keeps all. `include` picks the weights to save: `"trainable"`, patterns of
    names, or `f(name)`. `directory` is a folder or an fsspec URL, in place of the run's own.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Mode = "min",
        keep: int | None = 1,
        every_n_steps: int | None = None,
        every_minutes: float | None = 30,
        include: str | Sequence[str] | Callable[[str], bool] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        check_mode(mode, "Checkpoint")
        for name, count in (("keep", keep), ("every_n_steps", every_n_steps)):
            if count is not None and (type(count) is not int or count < 1):
                raise ConfigurationError(
                    f"Checkpoint({name}={count!r}) must be 1 or more, or None."
                )
        if every_minutes is not None and not (
            isinstance(every_minutes, int | float) and every_minutes > 0
        ):
            raise ConfigurationError(
                f"Checkpoint(every_minutes={every_minutes!r}) must be above 0, or None."
            )
        self.monitor = monitor
        self.mode = mode
        self.keep = keep
        self.every_n_steps = every_n_steps
        self.every_minutes = every_minutes
        self.include = include
        self.directory = None if directory is None else places.locate(directory)
        self.ranking = None if monitor is None else Monitor(monitor, mode, "Checkpoint")
        self._includes = None if include is None else parse_include(include)
        self._shelf: Shelf | None = None
        # By run, because one instance may be given to several trainers.
        self.shelves = weakref.WeakKeyDictionary[Run, Shelf]()
        self._selections = weakref.WeakKeyDictionary[Run, Selection]()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for another process, has the options and none of the runs."""
        timing = self.keep, self.every_n_steps, self.every_minutes
        return type(self), (self.monitor, self.mode, *timing, self.include, self.directory)

    @property
    def last_path(self) -> Path | None:
        return self._shelf.last if self._shelf else None

    @property
    def best_path(self) -> Path | None:
        return self._shelf.best if self._shelf else None

    def check_base(self, run: Run, saved: Saved, weights: Mapping[str, Any]) -> None:
        if run in self._selections:
            self._selections[run].check_base(saved, weights, live_state(run.model))

    def attach(self, session: Session, directory: Path, resumption: Resumption | None) -> None:
        """Become the saver of one fit. The resumption is applied once nothing can refuse it."""
        run, ranks, shelf = session.run, session.ranks, self.shelves.get(session.run)
        if self.ranking:
            self.ranking.check_stage(session)
        if self._includes is not None and run not in self._selections:
            self._selections[run] = Selection(self._includes, live_state(run.model))
        if resumption or not shelf or shelf.directory != directory:
            origin = resumption.saved if resumption else None
            make = partial(self._new_shelf, directory, origin)
            shelf = ranks.led(make, partial(_check_seen, session), "the checkpoints' folder")
            if resumption:
                self.check_base(run, resumption.saved, resumption.weights)
                resumption.apply()
                ranks.on_first(shelf.open, "resuming")
            if resumption or not run.iter:
                shelf.revision = run.revision
        self._shelf = self.shelves[run] = shelf
        session.control.saver = Saving(self, session, shelf, self._selections.get(run))

    def _new_shelf(self, directory: Path, origin: Saved | None, ask: Ask) -> Shelf:
        shelf = Shelf(directory, self.keep, self.ranking, origin)
        places.check_writable(directory, ask)
        return shelf


def _check_seen(session: Session, probe: Path) -> None:
    if session.sharding and probe not in places.children(probe.parent):
        raise ConfigurationError(
            f"Rank {session.run.rank} does not see rank 0's {probe.parent}. With FSDP2 every rank "
            "writes there: use a shared folder, or a URL as ev.Checkpoint(directory=...)."
        )
