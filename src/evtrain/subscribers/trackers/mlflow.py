"""MLflow, through its client: the fluent API's active run is the user's."""

import functools
import importlib
import io
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evtrain import events
from evtrain.errors import ConfigurationError, require
from evtrain.subscribers.trackers.batching import Row
from evtrain.subscribers.trackers.service import ServiceTracker
from evtrain.values import flatten

_STATUSES = {
    "finished": "FINISHED",
    "stopped": "FINISHED",  # as by early stopping
    "preempted": "KILLED",
    "failed": "FAILED",
}
_MAX_KEY_LENGTH = 250
_MAX_PARAM_LENGTH = 6000


@functools.lru_cache(maxsize=4096)
def _key(name: str, flags: int = 0) -> str:
    """The name if MLflow takes it. Otherwise a checksum keeps it apart from its likes."""
    parts = re.sub(r"[^\w./ -]", "_", name, flags=flags).split("/")
    key = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
    if key == name and len(key) <= _MAX_KEY_LENGTH:
        return name
    return f"{key[: _MAX_KEY_LENGTH - 9]}-{zlib.crc32(name.encode()):08x}"


class MLflowLogger(ServiceTracker):
    """Logs to an MLflow run. `run` is one of your own, or its id, and is left running."""

    _id_file = "mlflow_run_id"

    def __init__(
        self,
        experiment_name: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        run: Any = None,
    ) -> None:
        require("ev.MLflowLogger", "mlflow", "mlflow")
        super().__init__()
        self._mlflow = importlib.import_module("mlflow")  # now, and not while training competes
        if not isinstance(run, str | self._mlflow.entities.Run | None):
            raise ConfigurationError(f"run must be an MLflow run or its id, got {run!r:.80}.")
        self._given_id: str | None = run if isinstance(run, str | None) else run.info.run_id
        self._tracking_uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._experiment = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        self._run_name = run_name
        self._tags = {_key(str(name)): str(value) for name, value in (tags or {}).items()}

    @functools.cached_property
    def client(self) -> Any:
        """The `MlflowClient`, for whatever else belongs in the run `run_id`."""
        return self._mlflow.MlflowClient(self._tracking_uri)

    def _join(self, event: events.BeforeRun, run_id: str | None) -> str:
        self._kept_status: str | None = None
        if self._given_id:
            return self._given_id
        client = self.client
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        # The run may have been deleted since, or be in another store.
        if run_id and (runs := client.search_runs([experiment], f"attributes.run_id = '{run_id}'")):
            if event.verb != "fit" and runs[0].info.status in ("FAILED", "KILLED"):
                self._kept_status = runs[0].info.status  # a test does not make up for that
            client.update_run(run_id, status="RUNNING")
            return run_id
        # MLflow would draw a missing name from `random`, and so change the training's numbers.
        name = self._run_name or Path(event.log_dir or "evtrain").name
        return str(client.create_run(experiment, int(event.time * 1000), run_name=name).info.run_id)

    def _describe(self, event: events.BeforeRun) -> None:
        entities, stored = self._mlflow.entities, self.client.get_run(self.run_id).data
        params, tags = {}, dict(self._tags)
        for name, value in flatten(event.hparams):
            key, text = _key(name), str(value)[:_MAX_PARAM_LENGTH]
            tag = _key(f"changed/{key}")
            if key not in stored.params:
                params[key] = text
            elif event.verb == "fit" and text != stored.tags.get(tag, stored.params[key]):
                tags[tag] = text  # a param cannot change
        self._log(
            params=[entities.Param(*item) for item in params.items()],
            tags=[entities.RunTag(*item) for item in tags.items()],
        )

    def _write(self, rows: list[Row]) -> None:
        metric = self._mlflow.entities.Metric
        self._log(
            metrics=[
                metric(_key(name), value, int(time * 1000), step)
                for step, time, scalars in rows
                for name, value in scalars.items()
            ]
        )

    def _log(self, **entries: list[Any]) -> None:
        self.client.log_batch(self.run_id, synchronous=True, **entries)  # it splits long lists

    def _write_media(self, event: events.MediaLogged) -> None:
        import PIL.Image

        key = _key(event.name, re.ASCII)
        if event.kind == "image":
            image, time = PIL.Image.open(io.BytesIO(event.png)), int(event.time * 1000)
            self.client.log_image(
                self.run_id, image, key=key, step=event.step, timestamp=time, synchronous=True
            )
        elif event.kind == "text":
            self.client.log_text(self.run_id, event.text, f"texts/{key}/{event.step:08}.txt")
        else:
            bins = {"edges": event.edges, "counts": event.counts}
            self.client.log_dict(self.run_id, bins, f"histograms/{key}/{event.step:08}.json")

    def _close(self, event: events.AfterRun) -> None:
        self._log(tags=[self._mlflow.entities.RunTag(f"{self._verb}_status", event.status)])
        if not self._given_id:
            status = self._kept_status or _STATUSES[event.status]
            self.client.set_terminated(self.run_id, status, int(event.time * 1000))
