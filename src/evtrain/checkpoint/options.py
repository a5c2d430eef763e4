"""`ev.Checkpoint`: what to save, when and where."""

import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn

from evtrain.bus.routes import check_inline
from evtrain.checkpoint import places
from evtrain.checkpoint.contents import Include
from evtrain.checkpoint.restoring import Resumption
from evtrain.checkpoint.saving import Saving
from evtrain.checkpoint.shelf import Shelf
from evtrain.errors import ConfigurationError, some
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
        self.selection = None if include is None else _selection(include)
        self._shelf: Shelf | None = None
        self._owner: Run | None = None

    @property
    def last_path(self) -> Path | None:
        return self._shelf.last if self._shelf else None

    @property
    def best_path(self) -> Path | None:
        return self._shelf.best if self._shelf else None

    def serves(self, run: Run) -> bool:
        """Whether the paths are of this run. One instance may be given to several trainers."""
        return self._owner is run

    def attach(
        self, session: Session, directory: Path, resumption: Resumption | None, log: object
    ) -> None:
        """Become the saver of one fit. The resumption is applied once nothing can refuse it."""
        run, shelf = session.run, self._shelf
        if self.ranking:
            self.ranking.check_stage(session)
        if self.selection is not None:
            state = live_state(run.model)
            if not any(self.selection(name, value) for name, value in state.items()):
                raise ConfigurationError(
                    f"Checkpoint(include={self.include!r}) picks none of the model's weights, "
                    f"which are {some(list(state))}."
                )
        if resumption or not shelf or shelf.directory != directory or not self.serves(run):
            origin = resumption.saved if resumption else None
            shelf = Shelf(directory, self.keep, self.ranking, origin)
            places.check_writable(directory)
            if resumption:
                resumption.apply()
            if resumption or not run.iter:
                shelf.revision = run.revision
        self._shelf, self._owner = shelf, run
        session.control.saver = Saving(self, session, shelf, log)


def _selection(include: Any) -> Include:
    if callable(include):
        check_inline(include, "Checkpoint's include", "name")
        return lambda name, value: bool(include(name))
    if include == "trainable":
        return lambda name, value: isinstance(value, nn.Parameter) and value.requires_grad
    given = list(include) if isinstance(include, list | tuple | set) else [include]
    if not all(isinstance(pattern, str) for pattern in given):
        raise ConfigurationError(
            f'Checkpoint(include={include!r}) must be "trainable", patterns such as "*lora_*", '
            "or a function of a weight's name."
        )
    patterns = [each for name in given for each in (name, f"{name.removesuffix('.')}.*")]
    return lambda name, value: any(fnmatchcase(name, pattern) for pattern in patterns)
