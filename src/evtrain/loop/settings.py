"""The trainer's settings."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

import torch
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationError,
)

from evtrain.bus.delivery import DRAIN_TIMEOUT_S
from evtrain.device.backends import Device
from evtrain.distributed.fsdp import FSDP2
from evtrain.distributed.strategy import Strategy
from evtrain.errors import ConfigurationError, suggest
from evtrain.values import local_only

_PRECISION_ALIASES = {
    "32": "fp32",
    "32-true": "fp32",
    "bf16-mixed": "bf16",
    "16": "fp16",
    "16-mixed": "fp16",
}
_OWN_TO_A_RANK = {
    "max_time",
    "device",
    "compile",
    "seed",
    "log_every_n_steps",
    "progress_bar_refresh_rate",
    "journal",
    "drain_timeout",
    "stall_timeout",
    "default_root_dir",
    "log_dir",
}

_Count = Annotated[int, Field(strict=True, ge=0)]
_Batches = _Count | Annotated[float, Field(ge=0, le=1)]
_Folder = Annotated[
    Path,
    BeforeValidator(local_only),
    AfterValidator(lambda path: path.expanduser().absolute()),
]
_Precision = Annotated[
    Literal["fp32", "bf16", "fp16"],
    BeforeValidator(lambda value: _PRECISION_ALIASES.get(str(value), value)),
]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def _compile_options(options: dict[str, Any]) -> dict[str, Any]:
    try:
        torch.compile(lambda: None, **options)  # it compiles nothing until it is called
    except (TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
    return options


class Settings(BaseModel):
    """Validated settings. docs/trainer.md says what each one does."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", arbitrary_types_allowed=True, validate_default=True
    )

    max_epochs: NonNegativeInt | None = None
    max_steps: NonNegativeInt | None = None
    max_time: Annotated[timedelta, Field(gt=timedelta(0))] | None = None
    limit_train_batches: _Batches | None = None
    limit_val_batches: _Batches | None = None
    limit_test_batches: _Batches | None = None
    val_every_n_steps: PositiveInt | None = None
    val_every_n_epochs: PositiveInt | None = None
    num_sanity_val_steps: NonNegativeInt = 2
    fast_dev_run: NonNegativeInt = 0
    overfit_batches: _Batches = 0
    accumulate_grad_batches: PositiveInt = 1
    gradient_clip_val: PositiveFloat | None = None
    on_nonfinite: Literal["stop", "skip"] = "stop"
    precision: _Precision = "fp32"
    device: str | torch.device | Device = "auto"
    strategy: Strategy = "auto"
    shard_data: Literal["auto"] | StrictBool = "auto"
    compile: (
        StrictBool | CompileMode | Annotated[dict[str, Any], AfterValidator(_compile_options)]
    ) = False
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    log_every_n_steps: PositiveInt = 1
    progress_bar_refresh_rate: NonNegativeInt | None = None
    journal: bool = True
    drain_timeout: PositiveFloat = DRAIN_TIMEOUT_S
    stall_timeout: PositiveFloat | None = 300.0
    default_root_dir: _Folder = Path()
    log_dir: _Folder | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            problems: dict[str, list[str]] = {}
            for problem in error.errors():
                problems.setdefault(str(problem["loc"][0]), []).append(problem["msg"])
            lines = [
                f"{name}={given[name]!r}: {', or '.join(dict.fromkeys(messages))}."
                if name in cls.model_fields
                else f"There is no setting {name!r}. {suggest(name, cls.model_fields)}"
                for name, messages in problems.items()
            ]
            raise ConfigurationError("\n".join(lines)) from None

    def overridden(self, given: Mapping[str, Any]) -> Self:
        return self.parse({**dict(self), **given}) if given else self

    @property
    def compile_options(self) -> dict[str, Any] | None:
        """The arguments for `torch.compile`, or `None` if it is off."""
        if isinstance(self.compile, bool):
            return {} if self.compile else None
        return {"mode": self.compile} if isinstance(self.compile, str) else self.compile

    def shared(self) -> dict[str, Any]:
        """Those that all ranks must have alike."""
        fields = {name: value for name, value in self if name not in _OWN_TO_A_RANK}
        return fields | {"strategy": "fsdp2" if isinstance(self.strategy, FSDP2) else self.strategy}

    def resolved(self) -> Self:
        """With the defaults that depend on other settings filled in."""
        update: dict[str, Any] = {}
        if (self.max_epochs, self.max_steps, self.max_time) == (None, None, None):
            update["max_epochs"] = 1
        if self.val_every_n_steps is None and self.val_every_n_epochs is None:
            update["val_every_n_epochs"] = 1
        if self.overfit_batches:
            update["limit_train_batches"] = self.overfit_batches
        if self.fast_dev_run:
            update |= {
                "max_epochs": 1,
                "max_steps": None,
                "val_every_n_steps": None,
                "val_every_n_epochs": 1,
                "num_sanity_val_steps": 0,
                "limit_train_batches": self.fast_dev_run,
                "limit_val_batches": 0 if self.limit_val_batches == 0 else self.fast_dev_run,
                "limit_test_batches": self.fast_dev_run,
            }
        return self.model_copy(update=update)


class SettingsArguments(TypedDict, total=False):
    """`Settings` as keyword arguments, for editors. A test keeps the two in step."""

    max_epochs: int | None
    max_steps: int | None
    max_time: float | str | timedelta | None
    limit_train_batches: float | None
    limit_val_batches: float | None
    limit_test_batches: float | None
    val_every_n_steps: int | None
    val_every_n_epochs: int | None
    num_sanity_val_steps: int
    fast_dev_run: int
    overfit_batches: float
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    on_nonfinite: Literal["stop", "skip"]
    precision: Literal["fp32", "bf16", "fp16", "32-true", "bf16-mixed", "16-mixed", 32, 16]
    device: str | torch.device | Device
    strategy: Strategy
    shard_data: Literal["auto"] | bool
    compile: bool | CompileMode | dict[str, Any]
    seed: int | None
    log_every_n_steps: int
    progress_bar_refresh_rate: int | None
    journal: bool
    drain_timeout: float
    stall_timeout: float | None
    default_root_dir: str | os.PathLike[str]
    log_dir: str | os.PathLike[str] | None
