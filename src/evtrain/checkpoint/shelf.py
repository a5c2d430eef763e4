"""One run's checkpoints: adding to them safely, and which of them stay."""

import logging
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from evtrain.checkpoint import format, places
from evtrain.checkpoint.format import Manifest, Saved, Score, Writer
from evtrain.checkpoint.reading import readable
from evtrain.errors import CheckpointError, ConfigurationError, DamagedCheckpointError
from evtrain.loop.monitor import Monitor

logger = logging.getLogger("evtrain")


class Shelf:
    """Keeps the newest `keep`, or with a monitor the best `keep` and the newest.

    Making one changes no file. The loop touches it only between writes.
    """

    def __init__(
        self, directory: Path, keep: int | None, monitor: Monitor | None, origin: Saved | None
    ) -> None:
        self.directory = directory
        self.last = origin.path if origin else None
        self.revision: tuple[int, ...] = ()  # the run's, as it was last saved or loaded
        self.once_finite: set[str] = set()  # parameters, as any of the run's fits began
        self._keep, self._monitor = keep, monitor
        self._run_id = uuid.uuid4().hex
        self._own: list[Saved] = []  # oldest first
        self._overtaken: list[Path] = []
        self._swept = False
        found = places.listing(directory)
        self._known = {path.name for path in found}
        here = _of_same_run(found, origin) if origin else []
        if origin and here:
            self._go_on_from(origin, here, found)
        elif found:
            raise ConfigurationError(
                f"{directory} already holds another run's checkpoints ({found[-1].name}). Pass "
                'resume="auto" to go on with that run, choose another folder, or move them away.'
            )
        elif origin and monitor:  # a run in a folder of its own, which takes the best ones along
            earlier = _of_same_run(places.listing(origin.path.parent), origin) or [origin]
            step = origin.manifest.step
            self._own = [
                x for x in earlier if x.manifest.step <= step and self._rank(x) is not None
            ]

    def _go_on_from(self, origin: Saved, here: list[Saved], found: list[Path]) -> None:
        twins = (each.path for each in here if each.manifest.sha256 == origin.manifest.sha256)
        reached = max(map(places.order, twins), default=(origin.manifest.step, -1))
        self._run_id = origin.manifest.run_id
        self._own = [each for each in here if places.order(each.path) <= reached]
        self._overtaken = [path for path in found if places.order(path) > reached]

    def _rank(self, saved: Saved) -> float | None:
        score, by = saved.manifest.score, self._monitor
        if score is None or by is None or (score.monitor, score.mode) != (by.name, by.mode):
            return None
        return score.rank

    def _ranked(self) -> list[tuple[float, Saved]]:
        latest_revisions = {each.manifest.step: each for each in self._own}.values()
        ranks = ((self._rank(each), each) for each in latest_revisions)
        return sorted(((r, each) for r, each in ranks if r is not None), key=lambda pair: pair[0])

    @property
    def best(self) -> Path | None:
        return next((each.path for _, each in self._ranked()), None)

    def would_keep(self, score: Score) -> bool:
        as_good = sum(rank <= score.rank for rank, _ in self._ranked())
        return self._keep is None or as_good < self._keep

    def add(
        self, manifest: Manifest, writers: Mapping[str, Writer], abandoned: threading.Event
    ) -> Path:
        self._make_way(abandoned)
        step = manifest.step
        replaced = [each for each in self._own if each.manifest.step == step]
        score = manifest.score or (replaced[-1].manifest.score if replaced else None)
        update = {"score": score, "permanent": self._keep is None}
        saved = self._write(manifest.model_copy(update=update), writers, abandoned)
        self._own.append(saved)
        self.last = saved.path
        for each in self._unwanted():
            self._own.remove(each)
            places.remove(each.path)
            self._known.discard(each.path.name)
        plain = saved.path.with_name(places.name_for(step))
        if plain.name not in self._known and places.is_local(plain):
            places.rename(saved.path, plain)
            self._known ^= {saved.path.name, plain.name}
            self._own[-1], self.last = Saved(plain, saved.manifest), plain
        return self.last

    def _write(
        self, manifest: Manifest, writers: Mapping[str, Writer], abandoned: threading.Event
    ) -> Saved:
        """A folder cannot be replaced in one move, so a step saved again gets a revision."""
        taken = (places.order(self.directory / name) for name in self._known)
        revision = max((n + 1 for step, n in taken if step == manifest.step), default=0)
        path = self.directory / places.name_for(manifest.step, revision)
        manifest = manifest.model_copy(update={"run_id": self._run_id})
        with places.committing(path) as folder:
            manifest = format.write(folder, manifest, writers, abandoned)
        self._known.add(path.name)
        return Saved(path, manifest)

    def _make_way(self, abandoned: threading.Event) -> None:
        newest = max((each.manifest.step for each in self._own), default=-1)
        for path in places.listing(self.directory):
            if path.name not in self._known and places.order(path)[0] >= newest:
                raise CheckpointError(f"Another process saves in {self.directory}: {path.name}.")
        if not self._swept:
            places.sweep(self.directory)
            self._swept = True
        while self._overtaken:  # or the next "auto" would take them for the newest
            path = self._overtaken.pop(0)
            self._known.discard(path.name)
            logger.warning(
                "%s is past the resumed step. It is now %s.", path, places.set_aside(path)
            )
        for each in [each for each in self._own if each.manifest.run_id != self._run_id]:
            writers = {name: each.copier_of(name) for name in each.manifest.files}
            try:
                self._own[self._own.index(each)] = self._write(each.manifest, writers, abandoned)
            except DamagedCheckpointError as error:
                logger.warning("%s It no longer counts among the best.", error)
                self._own.remove(each)

    def _unwanted(self) -> list[Saved]:
        """What was kept for good, or as the best by another metric, is not this fit's to remove."""
        by_step = {each.manifest.step: each for each in self._own}
        current = list(by_step.values())
        kept = current[-1 if self._monitor else -(self._keep or 0) :]
        kept += [each for _, each in self._ranked()[: self._keep]]
        for each in current:
            if each.manifest.permanent or (each.manifest.score and self._rank(each) is None):
                kept.append(each)
        paths = {each.path for each in (kept if self._keep else current)}
        return [each for each in self._own if each.path not in paths]


def _of_same_run(found: list[Path], origin: Saved) -> list[Saved]:
    return [each for each in readable(found) if each.manifest.run_id == origin.manifest.run_id]
