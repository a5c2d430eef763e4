"""What `GET /status` answers."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from evtrain.events import Status, Verb
from evtrain.values import Float

ERROR_FRAME = "evtrain.error"  # ends a stream that cannot go on; no event has this type


class SavedCheckpoint(BaseModel):
    path: str
    step: int
    time: float
    best: bool


class Notice(BaseModel):
    """Something that a person watching should be told. `detail` is a traceback or a stack."""

    seq: int
    time: float
    step: int
    text: str
    detail: str = ""
    is_trouble: bool = False


class MediaEntry(BaseModel):
    kind: str
    seqs: list[int]


class RunStatus(BaseModel):
    """A run as its journal shows it up to `seq`. While `loading`, more is still to be read."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    status: Literal["running", "paused", "stalled", "killed"] | Status = "running"
    error: str | None = None
    loading: bool = False
    seq: int = 0
    verb: Verb = "fit"
    stage: str = "train"
    log_dir: str | None = None
    epoch: int = 0
    iter: int = 0
    step: int = 0
    max_epochs: int | None = None
    total_steps: int | None = None
    steps_per_second: float | None = None
    seconds_left: float | None = None
    metrics: dict[str, Float] = {}
    hparams: dict[str, Any] = {}
    checkpoints: list[SavedCheckpoint] = []
    notices: list[Notice] = []
    media: dict[str, MediaEntry] = {}
    subscribers: dict[str, Any] | None = None  # `None` where the run's process cannot be asked
