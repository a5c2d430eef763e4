"""The way back: what anyone may ask of a run. Commands take effect at a step boundary."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from evtrain.errors import ConfigurationError
from evtrain.values import Message, plain


class Command(Message):
    """The base of the commands. Send one with `trainer.send` or `ev.send`."""


class Stop(Command):
    """End the run with the status "stopped". A fit saves a checkpoint first."""

    reason: Annotated[str, AfterValidator(plain)] = ""  # JSON cannot hold a path's stray bytes


class Pause(Command):
    """Hold the loop until `Resume`. Other commands are still served."""


class Resume(Command):
    """Go on after `Pause`."""


class Save(Command):
    """Write a checkpoint. The ticket resolves once it is whole on disk."""


class Validate(Command):
    """Validate now. The ticket resolves when the validation ends."""


class ScaleLearningRate(Command):
    """Multiply the learning rates of one named optimizer, or of all, from now on."""

    factor: float = Field(gt=0, allow_inf_nan=False)
    optimizer: str | None = None


AnyCommand = Annotated[
    Stop | Pause | Resume | Save | Validate | ScaleLearningRate, Field(discriminator="type")
]


def check_command(command: object) -> Command:
    if not isinstance(command, Command):
        raise ConfigurationError(f"Expected a command such as `ev.Stop()`, got {command!r}.")
    return command


class Outcome(BaseModel):
    """How a command ended. `detail` is the reason for a rejection, or a saved path."""

    model_config = ConfigDict(frozen=True)

    status: Literal["applied", "rejected"]
    step: int | None = None
    detail: str = ""

    @property
    def applied(self) -> bool:
        return self.status == "applied"
