"""One run's checkpoints: adding to them safely, and which of them stay."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evtrain.checkpoint import format
from evtrain.errors import CheckpointError, ConfigurationError


class Shelf:
    """Keeps the newest `keep`, or with scores the best `keep` and the newest. Lower is better.

    Only the writer's thread changes it, and the loop reads it between writes.
    """

    def __init__(self, directory: Path, keep: int | None, by_score: bool) -> None:
        if found := format.existing(directory):
            raise ConfigurationError(
                f"{directory} already holds another run's checkpoints ({found[-1].name}). "
                "Choose another log_dir, or move them away."
            )
        self.directory = directory
        self.position = (0, 0)  # epoch and iter of the newest
        self._keep = keep
        self._by_score = by_score
        self._steps: list[int] = []
        self._scores: dict[int, float] = {}
        self._finite: set[str] = set()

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
        finite = {name for name, value in contents["model.pt"].items() if _is_finite(value)}
        # A finite loss can have a NaN gradient. What was never finite (a mask) is no concern.
        if spoilt := sorted(self._finite & contents["model.pt"].keys() - finite):
            raise CheckpointError(
                f"{spoilt[0]} is no longer finite at step {step}, so {self.last} stays the latest "
                "checkpoint. Lower the learning rate, or look for a NaN gradient."
            )
        format.write(path, manifest, contents, replace=step in self._steps)
        self._finite, self.position = finite, (manifest.epoch, manifest.iter)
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


def _is_finite(value: Any) -> bool:
    if type(value) is not Tensor or value.layout is not torch.strided or not value.numel():
        return True
    if value.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return True
    return all(extreme.isfinite() for extreme in value.aminmax())  # both carry a NaN along
