"""What a trainer has by default, and the folder that they write to."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import filelock

from evtrain.bus.subscriber import Subscription
from evtrain.checkpoint import places, reading
from evtrain.checkpoint.format import Saved
from evtrain.checkpoint.options import Checkpoint
from evtrain.checkpoint.restoring import Resumption
from evtrain.device import rng
from evtrain.distributed.ranks import Ask
from evtrain.distributed.strategy import claim_once
from evtrain.errors import CheckpointError, ConfigurationError
from evtrain.events import BeforeTrainIter
from evtrain.files import LOCK
from evtrain.journal.writer import Journal
from evtrain.loop.run import Run
from evtrain.loop.session import Session
from evtrain.loop.settings import Settings
from evtrain.subscribers.hub import MessageHub
from evtrain.subscribers.progress import ProgressBar
from evtrain.subscribers.tensorboard import TensorBoardLogger, claim_version

_logger = logging.getLogger("evtrain")

T = TypeVar("T")

_CLAIM_WAIT_S = 0.2  # a monitor that looks at the lock holds it for an instant
_KINDS = (ProgressBar, TensorBoardLogger, Checkpoint)
_folders = itertools.count()  # the ranks make their trainers in the same order


class FolderClaims(contextlib.ExitStack):
    """The folders that one verb has to itself. The system frees those of a killed process."""

    def __init__(self) -> None:
        super().__init__()
        self._held: set[Path] = set()

    def claim(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.resolve() in self._held:
            return
        try:
            self.enter_context(filelock.FileLock(folder / LOCK, timeout=_CLAIM_WAIT_S))
        except filelock.Timeout:
            raise ConfigurationError(
                f"{folder} is in use by another process or trainer. Wait for that run to end, or "
                "choose another log_dir."
            ) from None
        self._held.add(folder.resolve())


class BuiltIns:
    """The hub, the bar, the logger, the journal and checkpointing. The user's own one wins."""

    def __init__(self, settings: Settings, logger: Any, checkpoint: Any) -> None:
        self.hub = MessageHub()
        self.journal: Journal | None = None  # of the latest verb
        self._given: dict[type, Any] = {}
        self._folder = settings.log_dir, settings.default_root_dir
        self._claimed: Path | None = None
        self._of_first_rank: Path | None = None  # a name with the time in it differs between ranks
        self._strategy = settings.strategy
        self._number = None if settings.strategy == "single" else next(_folders)
        self._default_logger: TensorBoardLogger | None = None
        self._logs = bool(logger)
        self._default_checkpoint = Checkpoint() if checkpoint else None
        self._default_bar = ProgressBar(settings.progress_bar_refresh_rate)
        for argument, given, kind in (
            ("logger", logger, TensorBoardLogger),
            ("checkpoint", checkpoint, Checkpoint),
        ):
            if isinstance(given, kind):
                self.adopt(given)
            elif not isinstance(given, bool | None):
                raise ConfigurationError(
                    f"{argument} must be True, False or an ev.{kind.__name__}(), got {given!r}."
                    + (" Other loggers go in `subscribers=[...]`." if argument == "logger" else "")
                )

    def adopt(self, candidate: object) -> bool:
        """Let `candidate` replace a default, if it is of a default's kind."""
        kind = next((kind for kind in _KINDS if isinstance(candidate, kind)), None)
        if kind is None:
            return False
        if kind in self._given:
            raise ConfigurationError(f"A trainer has one {kind.__name__}, and was given two.")
        self._given[kind] = candidate
        self._check_one_folder(self._folder[0])
        return True

    def _check_one_folder(self, log_dir: Path | None) -> None:
        if log_dir is not None and TensorBoardLogger in self._given:
            raise ConfigurationError(
                "log_dir and the logger both name the run's folder. Pass only one of them."
            )

    @property
    def bar(self) -> ProgressBar | None:
        bar: ProgressBar = self._given.get(ProgressBar, self._default_bar)
        return bar if bar.refresh_rate else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        checkpoint: Checkpoint | None = self._given.get(Checkpoint, self._default_checkpoint)
        return checkpoint

    @property
    def logger(self) -> TensorBoardLogger | None:
        if TensorBoardLogger not in self._given and self._logs and not self._default_logger:
            self._default_logger = TensorBoardLogger.at(self.log_dir)
        logger: TensorBoardLogger | None = self._given.get(TensorBoardLogger, self._default_logger)
        return logger

    @property
    def log_dir(self) -> Path:
        if self._of_first_rank is not None:
            return self._of_first_rank
        if (logger := self._given.get(TensorBoardLogger)) is not None:
            if not logger.has_version:
                logger.version = self._one_version(logger.root_dir, lambda: logger.version)
            return Path(logger.log_dir)
        if self._claimed is None:
            fixed, root = self._folder[0], self._folder[1] / "runs"
            claim = partial(claim_version, root)
            self._claimed = fixed or root / f"version_{self._one_version(root, claim)}"
        return self._claimed

    def _one_version(self, root: Path, claim: Callable[[], int]) -> int:
        """For the whole job, whichever of its ranks looks first."""
        return claim_once(self._strategy, f"folder/{self._number}/{root}", claim)

    def configure(self, settings: Settings, overridden: Collection[str]) -> None:
        """Follow one call's settings. A folder that it names is kept for later calls."""
        self._default_bar.refresh_rate = ProgressBar(
            settings.progress_bar_refresh_rate
        ).refresh_rate
        self._strategy, folder = settings.strategy, (settings.log_dir, settings.default_root_dir)
        if ("log_dir" in overridden or "default_root_dir" in overridden) and folder != self._folder:
            self._check_one_folder(settings.log_dir)
            self._folder, self._claimed, self._default_logger = folder, None, None
            self._of_first_rank = None

    def checkpoint_directory(self) -> Path | None:
        """`None` where it would be in a `version_N` that is yet to be claimed."""
        if self.checkpoint and self.checkpoint.directory:
            return self.checkpoint.directory
        logger = self._given.get(TensorBoardLogger)
        is_settled = logger.has_version if logger else self._claimed or self._folder[0]
        return self.log_dir / "checkpoints" if is_settled or self._of_first_rank else None

    def is_past(self, step: int) -> bool:
        """Whether the run's own folder has a checkpoint from after `step`."""
        directory = self.checkpoint_directory()
        found = places.listing(directory) if directory and places.is_local(directory) else []
        return bool(found) and places.order(found[-1])[0] > step

    def path_of(self, which: str, run: Run) -> Path | None:
        shelf = self.checkpoint.shelves.get(run) if self.checkpoint else None
        return None if shelf is None else shelf.best if which == "best" else shelf.last

    def read(self, which: Any, run: Run, load: Callable[[Saved], T]) -> T:
        """`load` this trainer's "last" or "best" checkpoint, or the one at a path."""
        if not isinstance(which, str) or which not in ("last", "best"):
            return reading.read(places.locate(which), load)
        if path := self.path_of(which, run):
            return reading.read(path, load)
        directory = self.checkpoint_directory()
        if directory is None or not places.listing(directory):
            where = f"in {directory}" if directory else "yet"
            raise CheckpointError(
                f"This trainer has no checkpoint {where}, so none is the {which}. Pass a path, or "
                "make the trainer with the earlier run's log_dir."
            )
        return reading.read(directory, load, best=which == "best")

    def resumption(
        self, session: Session, claims: FolderClaims, resume: Any, without: set[str]
    ) -> Resumption | None:
        """Read and verify what `resume` means. Nothing is changed yet."""
        if resume is None:
            return None
        if session.settings.fast_dev_run:
            _logger.warning("fast_dev_run does not resume.")
            return None
        loaded: list[Resumption] = []

        def load(saved: Saved) -> None:
            if session.run.rank and not places.children(saved.path):
                raise CheckpointError(
                    f"Rank {session.run.rank} does not see {saved.path}. To resume, every rank "
                    "reads it: use a shared folder or a URL, or copy it to each node."
                )
            loaded[:] = [Resumption(session, without, saved)]

        # Rank 0 chooses, and falls back if any rank finds its own files damaged.
        is_found = session.ranks.led(
            partial(self._find, session.run, claims, resume), load, "resuming"
        )
        return loaded[0] if is_found else None

    def _find(self, run: Run, claims: FolderClaims, resume: Any, load: Ask) -> object:
        directory = self.checkpoint_directory()
        found = places.listing(directory) if directory else []
        if directory and found and self.checkpoint:  # before reading: a live run removes old ones
            self._claim_folders(claims, saves=True)
            found = places.listing(directory)
        if resume != "auto":
            return self.read(resume, run, load)
        if directory is None:
            _logger.warning('resume="auto" starts afresh each time unless log_dir is fixed.')
        return reading.newest_whole(found, load) if found else None

    def _claim_folders(self, claims: FolderClaims, saves: bool) -> None:
        try:
            claims.claim(self.log_dir)
            directory = self.checkpoint_directory()
            if saves and directory and places.is_local(directory):
                real = directory.resolve()
                in_a_run = real.name == "checkpoints" and (real.parent / LOCK).exists()
                if directory.is_symlink() and not real.exists():
                    raise FileNotFoundError(f"{directory} links to {real}, which is not there")
                claims.claim(real.parent if in_a_run else real)
        except OSError as error:
            raise ConfigurationError(
                f"Cannot make or write to the run's folder: {error}. Choose another log_dir, or "
                "write nothing with logger=False, checkpoint=False and journal=False."
            ) from error

    def _claim_if_written(
        self, settings: Settings, claims: FolderClaims, saves: bool
    ) -> tuple[Path | None, Path | None]:
        """The run's folder and that of its checkpoints, unless nothing goes there."""
        logs = self._logs or TensorBoardLogger in self._given
        if settings.fast_dev_run or not (logs or saves or settings.journal):
            return None, None
        self._claim_folders(claims, saves)
        return self.log_dir, self.checkpoint_directory()

    def attach(
        self, session: Session, claims: FolderClaims, resumption: Resumption | None
    ) -> tuple[list[Subscription], Path | None]:
        """The subscriptions for one run, and the folder that it writes to, if any."""
        logger = journal = None
        settings, run, bus = session.settings, session.run, session.bus
        checkpoint = self.checkpoint if session.verb == "fit" else None
        claim = partial(self._claim_if_written, settings, claims, checkpoint is not None)
        log_dir, directory = session.ranks.on_first(claim, "claiming the run's folder")
        if log_dir and run.rank:
            self._of_first_rank = log_dir
        elif log_dir:
            logger = self.logger
            if self.journal is not None:
                self.journal.try_to_complete()
            journal = Journal(log_dir, session.verb) if settings.journal else None
        if checkpoint and directory:
            checkpoint.attach(session, directory, resumption)
        elif resumption:
            resumption.apply()
        if (
            logger
            and logger.logs_graph
            and session.verb == "fit"
            and not (run.iter or session.sharding)
        ):
            model = run.model
            with rng.forked(run.generators()):
                example = session.device.move(getattr(model, "example_input_array", None))
                logger.log_graph(model, example)
        seq = resumption.saved.manifest.seq if resumption else bus.seq
        bus.seq = max(bus.seq, seq)
        self.journal = self.journal if settings.fast_dev_run else journal
        if journal:  # last of all: a fit that is refused must roll nothing back
            origin = journal.origin(run.epoch, run.iter, seq) if session.verb == "fit" else None
            journal.begin(bus.seq, origin)
            bus.seq = journal.seq
        hub = Subscription.of(self.hub)
        hub.overhear(BeforeTrainIter)  # unless a rate changes, it tells the hub nothing new
        others = self.bar, logger, journal
        return [hub, *(Subscription.of(each) for each in others if each)], log_dir
