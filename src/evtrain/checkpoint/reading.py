"""Finding the checkpoint that is meant, and reading its weights."""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from evtrain.checkpoint import places
from evtrain.checkpoint.format import MODEL, TRAINED, Saved
from evtrain.errors import CheckpointError, DamagedCheckpointError

logger = logging.getLogger("evtrain")

T = TypeVar("T")


def load_weights(path: str | os.PathLike[str], *, best: bool = False) -> dict[str, Any]:
    """A checkpoint's plain state dict, verified and on the CPU. With `ev.EMA`, the average.

    `path` may also be a run's folder, which means its newest checkpoint, or its `best`.
    """
    return read(places.locate(path), weights_to_use, best)[1]


def weights_to_use(saved: Saved) -> tuple[Saved, dict[str, Any]]:
    weights = saved.load(MODEL)
    if saved.manifest.left_out:  # the rest of `trained.pt` would only be overridden
        weights.update({n: x for n, x in saved.load(TRAINED).items() if n not in weights})
    return saved, weights


def read(path: Path, load: Callable[[Saved], T], best: bool = False) -> T:
    """`load` the checkpoint at `path`, or the newest or best that it holds."""
    with places.reaching(path):
        names = {child.name for child in places.children(path)}
        if names & {places.MANIFEST, MODEL}:
            if places.MANIFEST not in names and not path.name.startswith("step-"):
                raise _foreign(path, f"it has no {places.MANIFEST}")
            return load(Saved.at(path))
        if found := places.listing(path / "checkpoints" if "checkpoints" in names else path):
            return load(best_of(found)) if best else newest_whole(found, load)
        if not path.exists():
            raise CheckpointError(f"There is no checkpoint at {path}: it does not exist.")
        if not path.is_file():
            raise _foreign(path, f"it has no {places.MANIFEST}, and holds no step-* folder")
        if (path.parent / places.MANIFEST).exists():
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
            saved.append(Saved.at(path))
        except DamagedCheckpointError as error:
            logger.warning("%s It is left out of the ranking, and is not removed.", error)
    return saved


def best_of(found: list[Path]) -> Saved:
    """By the metric that the newest scored one was ranked by."""
    scores = [(each.manifest.score, each) for each in readable(found)]
    ranked = [(score, each) for score, each in scores if score is not None]
    if not ranked:
        raise CheckpointError(
            f"No checkpoint in {found[0].parent} has a score, so none is the best. Train with "
            '`checkpoint=ev.Checkpoint(monitor="val/loss")`, or load "last".'
        )
    by = ranked[-1][0].monitor, ranked[-1][0].mode
    alike = [pair for pair in ranked if (pair[0].monitor, pair[0].mode) == by]
    return min(alike, key=lambda pair: pair[0].rank)[1]
