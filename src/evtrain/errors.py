"""Everything evtrain raises on its own account."""

import difflib
import importlib.util
import shlex
import sys
from collections.abc import Iterable, Sequence


class EvtrainError(Exception):
    """The base of evtrain's exceptions. Errors from a step or a hook are never wrapped."""


class ConfigurationError(EvtrainError, ValueError):
    """A setting, step, loader or handler cannot work as given."""


class NonFiniteLossError(EvtrainError):
    """The loss became NaN or infinite after `step` whole updates."""

    def __init__(self, loss: float, step: int, advice: str) -> None:
        super().__init__(loss, step, advice)
        self.loss, self.step, self.advice = loss, step, advice

    def __str__(self) -> str:
        return f"The loss is {self.loss} in step {self.step + 1}. {self.advice}"


class CheckpointError(EvtrainError):
    """A checkpoint could not be written or read."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not what was written."""


class JournalError(EvtrainError):
    """A journal is missing, damaged or too new."""


class MonitorError(EvtrainError):
    """A run cannot be reached, or its monitor refuses a request."""


class SubscriberError(EvtrainError):
    """A subscriber failed where that counts: it is `critical`, or was fed a replay."""


class RankError(EvtrainError):
    """Another rank of the job has failed or is gone. `trace` is its traceback."""

    def __init__(self, rank: int, what: str, trace: str = "") -> None:
        super().__init__(rank, what, trace)
        self.rank, self.what, self.trace = rank, what, trace

    def __str__(self) -> str:
        return f"Rank {self.rank} {self.what}"


def closest(name: object, known: Iterable[object], cutoff: float = 0.6) -> str:
    """A question to add to a sentence, or nothing."""
    close = difflib.get_close_matches(str(name), sorted(map(str, known)), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence that follows "there is no such name"."""
    names = sorted(known)
    return f"{closest(name, names)} Known names: {', '.join(names) or 'none'}.".lstrip()


def inert(text: str) -> str:
    """Without what a terminal would act on."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def require(feature: str, extra: str, *modules: str) -> None:
    """Refuse a feature whose optional libraries are missing."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        # The libraries are named, because an index may hold a stranger's package called evtrain.
        command = [sys.executable, "-m", "pip", "install", *(_requirements(extra) or missing)]
        raise ConfigurationError(
            f"{feature} needs {some(missing)}, of the `{extra}` extra. Run: {shlex.join(command)}"
        )


def _requirements(extra: str) -> list[str]:
    """Nothing where evtrain runs from its source without being installed."""
    from importlib import metadata  # slow to import, and every helper process loads this module

    installed = next(iter(metadata.distributions(name="evtrain")), None)
    lines = (line.partition(";") for line in (installed and installed.requires) or ())
    return [name.strip() for name, _, marker in lines if marker.strip() == f"extra == '{extra}'"]


def some(items: Sequence[str], shown: int = 5) -> str:
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + more


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
