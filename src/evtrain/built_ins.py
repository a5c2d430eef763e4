"""What a trainer has by default, and the folder that they write to."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from evtrain.bus.subscriber import Subscription
from evtrain.checkpoint.options import Checkpoint
from evtrain.device.rng import forked_rng
from evtrain.errors import ConfigurationError
from evtrain.loop.session import Session
from evtrain.loop.settings import Settings
from evtrain.subscribers.hub import MessageHub
from evtrain.subscribers.progress import ProgressBar
from evtrain.subscribers.tensorboard import TensorBoardLogger, claim_version

_KINDS = (ProgressBar, TensorBoardLogger, Checkpoint)


class BuiltIns:
    """The hub, the bar, the logger and checkpointing. One that the user passes wins."""

    def __init__(self, settings: Settings, logger: Any, checkpoint: Any) -> None:
        self.hub = MessageHub()
        self._given: dict[type, Any] = {}
        self._folder = settings.log_dir, settings.default_root_dir
        self._claimed: Path | None = None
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
        if TensorBoardLogger in self._given:
            return Path(self._given[TensorBoardLogger].log_dir)
        if self._claimed is None:
            fixed, root = self._folder[0], self._folder[1] / "runs"
            self._claimed = fixed or root / f"version_{claim_version(root)}"
        return self._claimed

    def configure(self, settings: Settings, overridden: Collection[str]) -> None:
        """Follow one call's settings. A folder that it names is kept for later calls."""
        self._default_bar.refresh_rate = ProgressBar(
            settings.progress_bar_refresh_rate
        ).refresh_rate
        folder = settings.log_dir, settings.default_root_dir
        if ("log_dir" in overridden or "default_root_dir" in overridden) and folder != self._folder:
            self._check_one_folder(settings.log_dir)
            self._folder, self._claimed, self._default_logger = folder, None, None

    def attach(self, session: Session) -> tuple[list[Subscription], Path | None]:
        """The subscriptions for one run, and the folder that it writes to, if any."""
        logger = log_dir = None
        checkpoint = self.checkpoint if session.verb == "fit" else None
        logs = self._logs or TensorBoardLogger in self._given
        if (logs or checkpoint) and not session.settings.fast_dev_run:
            try:
                log_dir, logger = self.log_dir, self.logger
                log_dir.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigurationError(f"Cannot make the run's folder: {error}") from error
            if checkpoint:
                checkpoint.attach(session, log_dir / "checkpoints")
        if logger and logger.logs_graph and session.verb == "fit" and not session.run.iter:
            model = session.run.model
            with forked_rng(session.run.device):
                example = session.device.move(getattr(model, "example_input_array", None))
                logger.log_graph(model, example)
        return [Subscription.of(each) for each in (self.hub, self.bar, logger) if each], log_dir
