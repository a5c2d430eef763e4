"""A metric that decides something: the best checkpoint, or when to stop."""

from typing import Literal

from evtrain.errors import ConfigurationError
from evtrain.loop.optimization import monitored
from evtrain.loop.session import Session

Mode = Literal["min", "max"]


class Monitor:
    def __init__(self, name: str, mode: Mode, owner: str) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f'{owner}(monitor={name!r}) must be a name, as "val/loss".')
        check_mode(mode, owner)
        self.name, self.mode, self._owner = name, mode, owner
        self.needs_validation = not name.startswith("train/")

    def check_stage(self, session: Session) -> None:
        if self.needs_validation and session.control.validate is None:
            raise ConfigurationError(
                f"{self._owner} monitors {self.name!r}, but this fit does not validate. "
                'Pass validation data, or monitor "train/loss_epoch".'
            )

    def read(self, session: Session) -> float | None:
        """Its latest value. A misspelt name fails the fit, but does not cost the training."""
        try:
            return monitored(session.run.agreed_metrics(), self.name, self._owner)
        except ConfigurationError as error:
            session.control.fail_once_saved(error)
            return None


def rank(value: float, mode: Mode) -> float:
    """Lower is better."""
    return value if mode == "min" else -value


def check_mode(mode: object, owner: str) -> None:
    if mode not in ("min", "max"):
        raise ConfigurationError(f'{owner}(mode={mode!r}) must be "min" or "max".')
