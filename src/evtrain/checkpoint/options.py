"""`ev.Checkpoint`: what to save and when."""

from pathlib import Path
from typing import Literal

from evtrain.checkpoint.saving import Saving
from evtrain.checkpoint.shelf import Shelf
from evtrain.errors import ConfigurationError
from evtrain.loop.run import Run
from evtrain.loop.session import Session


class Checkpoint:
    """Saves after each epoch, every so many steps or minutes, and at the end.

    Without `monitor` the newest `keep` stay. With it, the best `keep` and the newest stay.
    `keep=None` keeps all.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep: int | None = 1,
        every_n_steps: int | None = None,
        every_minutes: float | None = 30,
    ) -> None:
        if mode not in ("min", "max"):
            raise ConfigurationError(f'Checkpoint(mode={mode!r}) must be "min" or "max".')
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
        self._shelf: Shelf | None = None
        self._owner: Run | None = None

    @property
    def last_path(self) -> Path | None:
        return self._shelf.last if self._shelf else None

    @property
    def best_path(self) -> Path | None:
        return self._shelf.best if self._shelf else None

    @property
    def judged_by_validation(self) -> bool:
        return self.monitor is not None and not self.monitor.startswith("train/")

    def attach(self, session: Session, directory: Path) -> None:
        """Become the saver of one fit."""
        if self.judged_by_validation and session.control.validate is None:
            raise ConfigurationError(
                f"Checkpoint monitors {self.monitor!r}, but this fit does not validate. "
                'Pass validation data, or monitor "train/loss_epoch".'
            )
        shelf = self._shelf
        if shelf is None or shelf.directory != directory or self._owner is not session.run:
            shelf = self._shelf = Shelf(directory, self.keep, by_score=self.monitor is not None)
            self._owner = session.run
        session.control.saver = Saving(self, session, shelf)
