"""Finding the checkpoint that is meant, and reading its weights."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from evtrain.checkpoint import places, shards
from evtrain.checkpoint.format import Saved
from evtrain.checkpoint.places import MANIFEST, MODEL, TRAINED
from evtrain.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger("evtrain")

T = TypeVar("T")

_ATTEMPTS = 5


def load_weights(path: str | os.PathLike[str], *, best: bool = False) -> dict[str, Any]:
    """A checkpoint's plain state dict, verified and on the CPU. With `ev.EMA`, the average.

    `path` may also be a run's folder, which means its newest checkpoint, or its `best`.
    """
    return read(places.locate(path), weights_to_use, best)[1]


def weights_to_use(
    saved: Saved, mesh: Any = None, mapped: bool = False
) -> tuple[Saved, dict[str, Any]]:
    # Unless something is left out, all of `trained.pt` would only be overridden.
    names = [MODEL, TRAINED] if saved.manifest.left_out else [MODEL]
    files = shards.load(saved, names, mesh, mapped=mapped)
    weights = files[MODEL]
    weights.update({n: x for n, x in files.get(TRAINED, {}).items() if n not in weights})
    return saved, weights


def read(path: Path, load: Callable[[Saved], T], best: bool = False) -> T:
    """`load` the checkpoint at `path`, or the newest or best that it holds."""
    with places.reaching(path):
        names = {child.name for child in places.children(path)}
        directory = path / "checkpoints" if "checkpoints" in names else path
        if found := places.listing(directory):
            for _ in range(_ATTEMPTS):  # a live run may remove the one that is being read
                try:
                    return load(best_of(found)) if best else newest_whole(found, load)
                except CheckpointError:
                    if found == (found := places.listing(directory)):
                        raise
            raise CheckpointError(f"The checkpoints in {path} change faster than they are read.")
        if MANIFEST in names or (names and path.name.startswith("step-")):
            return load(Saved.at(path))
        if not path.exists():
            raise CheckpointError(f"There is no checkpoint at {path}: it does not exist.")
        if not path.is_file():
            raise _foreign(path, f"it has no {MANIFEST}, and holds no step-* folder")
        if (path.parent / MANIFEST).exists():
            raise CheckpointError(f"A checkpoint is a folder. Pass {path.parent}, not its file.")
        raise _foreign(path, "it is a file, and not a folder")


def _foreign(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is not an evtrain checkpoint: {reason}. Read another program's weights with "
        "`model.load_state_dict(torch.load(...))`."
    )


def newest_whole(found: list[Path], load: Callable[[Saved], T]) -> T:
    """Only damage makes it fall back. To start afresh instead would throw the run away."""
    faults: list[str] = []
    for path in reversed(found):
        try:
            loaded = load(Saved.at(path))
        except DamagedCheckpointError as error:
            faults.append(str(error))
            continue
        if faults:
            logger.warning("%s Falling back to %s.", " ".join(faults), path.name)
        return loaded
    raise DamagedCheckpointError(f"{' '.join(faults)} There is no earlier one to fall back to.")


def readable(found: Iterable[Path]) -> list[Saved]:
    saved = []
    for path in found:
        try:
            if (each := Saved.at(path)).manifest.score:
                each.check_sizes()
            saved.append(each)
        except DamagedCheckpointError as error:
            logger.warning("%s It is left out of the ranking, and is not removed.", error)
    return saved


def ranked(saved: Iterable[Saved], monitor: str, mode: str) -> list[Saved]:
    """Those with a score by this metric, the best first. Of equals, the earlier step."""
    scores = ((each.manifest.score, each) for each in saved)
    alike = [each for by, each in scores if by and (by.monitor, by.mode) == (monitor, mode)]
    return sorted(alike, key=lambda each: each.rank)


def best_of(found: list[Path]) -> Saved:
    """By the metric that the newest scored one was ranked by."""
    saved = readable(found)
    if scores := [each.manifest.score for each in saved if each.manifest.score]:
        return ranked(saved, scores[-1].monitor, scores[-1].mode)[0]
    raise CheckpointError(
        f"No checkpoint in {found[0].parent} has a score, so none is the best. Train with "
        '`checkpoint=ev.Checkpoint(monitor="val/loss")`, or load "last".'
    )
