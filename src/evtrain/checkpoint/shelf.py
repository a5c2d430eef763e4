"""One run's checkpoints: adding to them safely, and which of them stay."""

from pathlib import Path
from typing import Any

from evtrain.checkpoint import format
from evtrain.errors import ConfigurationError


class Shelf:
    """Keeps the newest `keep`, or with scores the best `keep` and the newest. Lower is better.

    The loop touches it only between writes.
    """

    def __init__(self, directory: Path, keep: int | None, by_score: bool) -> None:
        if found := format.existing(directory):
            raise ConfigurationError(
                f"{directory} already holds another run's checkpoints ({found[-1].name}). "
                "Choose another log_dir, or move them away."
            )
        self.directory = directory
        self.position = (0, 0)  # epoch and iter of the newest
        self.once_finite: set[str] = set()  # parameters, as any of the run's fits began
        self._keep = keep
        self._by_score = by_score
        self._steps: list[int] = []
        self._scores: dict[int, float] = {}

    @property
    def last(self) -> Path | None:
        return format.folder_for(self.directory, self._steps[-1]) if self._steps else None

    @property
    def best(self) -> Path | None:
        return format.folder_for(self.directory, self._ranked()[0]) if self._scores else None

    def _ranked(self) -> list[int]:
        return sorted(self._scores, key=lambda step: (self._scores[step], step))

    def would_keep(self, score: float) -> bool:
        as_good = sum(other <= score for other in self._scores.values())
        return self._keep is None or as_good < self._keep

    def add(self, manifest: format.Manifest, contents: dict[str, Any], score: float | None) -> Path:
        step, path = manifest.step, format.folder_for(self.directory, manifest.step)
        format.write(path, manifest, contents, replace=step in self._steps)
        self.position = manifest.epoch, manifest.iter
        self._steps = [*(other for other in self._steps if other != step), step]
        if score is not None:
            self._scores[step] = score
        self._prune()
        return path

    def _prune(self) -> None:
        if self._keep is None:
            return
        newest = self._steps[-1 if self._by_score else -self._keep :]
        kept = {*newest, *self._ranked()[: self._keep]}
        for step in [step for step in self._steps if step not in kept]:
            self._steps.remove(step)
            self._scores.pop(step, None)
            format.remove(format.folder_for(self.directory, step))
