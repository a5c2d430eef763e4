"""What MLflow and W&B share: which of a service's runs a verb belongs to."""

import logging
from pathlib import Path
from typing import ClassVar

from evtrain import events
from evtrain.files import replacing
from evtrain.subscribers.trackers.batching import BatchingTracker

logger = logging.getLogger("evtrain")


class ServiceTracker(BatchingTracker):
    """A folder has one run at the service, until a fit starts there from step 0 again."""

    patience_s = 1.0
    _id_file: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.run_id: str | None = None
        self._verb: events.Verb = "fit"
        self._log_dir: str | None = None
        self._untrained_id: str | None = None  # made here, by a verb that came before any fit

    def _join(self, event: events.BeforeRun, run_id: str | None) -> str:
        """Go on with this run, or make one. Returns its id."""
        raise NotImplementedError

    def _describe(self, event: events.BeforeRun) -> None:
        """Store the hyperparameters."""
        raise NotImplementedError

    def _write_media(self, event: events.MediaLogged) -> None:
        raise NotImplementedError

    def begin(self, event: events.BeforeRun) -> None:
        try:
            super().begin(event)
        finally:  # a call of its own, so that repeating it does not make another run
            self._then(self._describe, event)

    def add_media(self, event: events.MediaLogged) -> None:
        self._then(self._write_media, event)

    def _open(self, event: events.BeforeRun) -> None:
        # Without the TensorBoard logger and the journal, only a fit has a folder.
        has_moved = self._log_dir and event.log_dir and event.log_dir != self._log_dir
        earlier = None if has_moved else self.run_id
        path = Path(event.log_dir, self._id_file) if event.log_dir and not event.replayed else None
        if earlier is None and path and path.exists():
            earlier = path.read_text("utf-8").strip() or None
        if event.verb == "fit" and not event.step and earlier != self._untrained_id:
            earlier = None
        self.run_id = self._join(event, earlier)
        self._verb, self._log_dir = event.verb, event.log_dir or self._log_dir
        if event.verb == "fit":
            self._untrained_id = None
        elif self.run_id != earlier:
            self._untrained_id = self.run_id
        if path:
            try:
                with replacing(path) as file:
                    file.write(f"{self.run_id}\n".encode())
            except OSError as error:  # trying again would make another run
                logger.warning("A resume will not find the run %s: %s", self.run_id, error)
