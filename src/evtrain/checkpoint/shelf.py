"""One run's checkpoints: adding to them safely, and which of them stay."""

import logging
import threading
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from evtrain.checkpoint import format, places
from evtrain.checkpoint.format import FileEntry, Manifest, Saved, Score
from evtrain.checkpoint.reading import ranked, readable
from evtrain.errors import CheckpointError, ConfigurationError, DamagedCheckpointError
from evtrain.loop.monitor import Monitor

logger = logging.getLogger("evtrain")

Fill = Callable[[Path], dict[str, FileEntry]]  # writes a checkpoint's files into a folder


class Shelf:
    """Keeps the newest `keep`, or with a monitor the best `keep` and the newest.

    Making one changes no file. The loop touches it only between writes. On ranks other than the
    first it is a copy, which writes nothing.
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
        self._overtaken: list[Path] = []  # past the resumed step
        self._holds_origin = self._swept = False
        found = places.listing(directory)
        self._known = {path.name for path in found}
        if origin and (here := _of_same_run(found, origin)):
            self._go_on_from(origin, here, found)
        elif found:
            raise ConfigurationError(
                f"{directory} already holds another run's checkpoints ({found[-1].name}). Pass "
                'resume="auto" to go on with that run, choose another folder, or move them away.'
            )
        elif origin:  # a run in a folder of its own, which takes the best ones along
            earlier = _of_same_run(places.listing(origin.path.parent), origin) or [origin]
            self._own = [each for each in earlier if each.manifest.step <= origin.manifest.step]
            self._own = sorted(self._ranked()[: keep or 1], key=lambda each: each.manifest.step)

    def _go_on_from(self, origin: Saved, here: list[Saved], found: list[Path]) -> None:
        here = [each for each in here if places.order(each.path)[0] == each.manifest.step]
        twins = [each.path for each in here if each.manifest.sha256 == origin.manifest.sha256]
        reached = max(map(places.order, twins), default=(origin.manifest.step, -1))
        self._run_id, self._holds_origin = origin.manifest.run_id, bool(twins)
        self._own = [each for each in here if places.order(each.path) <= reached]
        self._overtaken = [path for path in found if places.order(path) > reached]

    def open(self) -> None:
        """Once the run is sure to start. Later ones stay until there is an earlier one."""
        if self._holds_origin:
            with places.reaching(self.directory):
                self._set_aside_overtaken()

    def _set_aside_overtaken(self) -> None:
        """Or the next "auto" would take them for the newest."""
        while self._overtaken:
            path = self._overtaken.pop(0)
            self._known.discard(path.name)
            if path.exists() or path.is_symlink():
                target = places.set_aside(path)
                logger.warning("%s is past the resumed step. It is now %s.", path.name, target)

    def _ranked(self) -> list[Saved]:
        by = self._monitor
        return ranked(self._own, by.name, by.mode) if by else []

    @property
    def best(self) -> Path | None:
        return next((each.path for each in self._ranked()), None)

    def would_keep(self, score: Score) -> bool:
        as_good = sum(each.rank <= score.rank for each in self._ranked())
        return self._keep is None or as_good < self._keep

    def add(self, manifest: Manifest, fill: Fill, abandoned: threading.Event) -> Path:
        """Nothing that is there is touched until the new checkpoint is whole."""
        self._look_around()
        manifest.permanent = self._keep is None
        newest = self._write(manifest, fill, abandoned)
        self._own.append(newest)
        self.last = newest.path
        self._set_aside_overtaken()
        for each in self._unwanted():
            self._own.remove(each)
            if each.manifest.run_id == self._run_id and places.discard(each.path):
                self._known.discard(each.path.name)
        plain = newest.path.with_name(places.name_for(manifest.step))
        if plain.name not in self._known and places.is_local(plain):
            places.rename(newest.path, plain)
            self._known ^= {newest.path.name, plain.name}
            self._own[-1], self.last = Saved(plain, newest.manifest), plain
        self._copy_inherited(abandoned)
        return self.last

    def standing(self) -> tuple[Path | None, list[Saved]]:
        """What the other ranks' copies have to `follow`."""
        return self.last, self._ranked()[: self._keep or 1]

    def follow(self, last: Path | None, best: list[Saved]) -> None:
        self.last, self._own = last, best

    def _look_around(self) -> None:
        found = places.listing(self.directory)
        newest = max((each.manifest.step for each in self._own), default=-1)
        for path in found:
            if path.name not in self._known and places.order(path)[0] >= newest:
                raise CheckpointError(f"Another process saves in {self.directory}: {path.name}.")
        self._known = {path.name for path in found}  # the user may have moved some away
        self._own = [
            each
            for each in self._own
            if each.path.name in self._known or each.manifest.run_id != self._run_id
        ]
        if not self._swept:
            places.make_ready(self.directory, self._known)
            self._swept = True

    def _write(self, manifest: Manifest, fill: Fill, abandoned: threading.Event) -> Saved:
        """A folder cannot be replaced in one move, so a step saved again gets a revision."""
        taken = (places.order(Path(name)) for name in self._known)
        revision = max((n + 1 for step, n in taken if step == manifest.step), default=0)
        path = self.directory / places.name_for(manifest.step, revision)
        with places.committing(path) as folder:
            manifest = format.seal(folder, self._completed(manifest, fill(folder)), abandoned)
        self._known.add(path.name)
        return Saved(path, manifest)

    def _completed(self, manifest: Manifest, files: dict[str, FileEntry]) -> Manifest:
        manifest = manifest.model_copy(update={"run_id": self._run_id, "files": files})
        for each in self._own:
            if _replaces(manifest, each.manifest):
                manifest.score = manifest.score or each.manifest.score
                manifest.permanent |= (
                    each.manifest.permanent and each.manifest.run_id == self._run_id
                )
        return manifest

    def _copy_inherited(self, abandoned: threading.Event) -> None:
        for each in [each for each in self._own if each.manifest.run_id != self._run_id]:
            writers = {name: each.copier_of(name) for name in each.manifest.files}
            manifest = each.manifest.model_copy(update={"permanent": self._keep is None})
            try:
                if manifest.step == self._own[-1].manifest.step:  # the copy would pass for newer
                    self._own.remove(each)
                else:
                    fill = partial(format.write_all, writers, abandoned)
                    self._own[self._own.index(each)] = self._write(manifest, fill, abandoned)
            except DamagedCheckpointError as error:
                logger.warning("%s It no longer counts among the best.", error)
                self._own.remove(each)

    def _unwanted(self) -> list[Saved]:
        """What was kept for good, or as the best by another metric, is not this fit's to remove."""
        latest = {each.manifest.step: each for each in self._own}
        replaced = {
            each.path
            for each in self._own
            if (last := latest[each.manifest.step]) is not each
            and _replaces(last.manifest, each.manifest)
        }
        best = [each.path for each in self._ranked() if each.path not in replaced]
        count = self._keep or len(self._own)
        newest = list(latest.values())[-1 if self._monitor and self._keep else -count :]
        kept = {*best[:count], *(each.path for each in newest)}
        for each in self._own:
            scored_otherwise = each.manifest.score is not None and each.path not in best
            if each.manifest.permanent or scored_otherwise:
                kept.add(each.path)
        return [each for each in self._own if each.path not in kept or each.path in replaced]


def _replaces(new: Manifest, old: Manifest) -> bool:
    """At one step there may be other weights, after `load` or a hook, or another monitor."""
    if new.step != old.step:
        return False
    if new.weights != old.weights:
        return old.score is None and not old.permanent
    criteria = {(each.monitor, each.mode) for each in (new.score, old.score) if each}
    return len(criteria) < 2


def _of_same_run(found: list[Path], origin: Saved) -> list[Saved]:
    return [each for each in readable(found) if each.manifest.run_id == origin.manifest.run_id]
