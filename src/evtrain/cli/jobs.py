"""`fit`, `validate`, `test`, `config` and `demo`."""

import contextlib
import json
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from evtrain.cli.console import AsJson, Port, announce, one_line_errors
from evtrain.errors import CheckpointError, ConfigurationError, EvtrainError, describe
from evtrain.launch import own_rank

if TYPE_CHECKING:
    from evtrain.experiment import Experiment
    from evtrain.monitor.server import MonitorServer
    from evtrain.trainer import Trainer

_Config = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A YAML or Python file, or a run's folder.")
]
_Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides.")
]
_Monitor = Annotated[bool, typer.Option("--monitor", help="Serve the dashboard.")]
_Traceback = Annotated[
    bool, typer.Option("--traceback", help="Show it for an error in building the config.")
]
_Weights = Annotated[
    str | None,
    typer.Option(
        "--checkpoint",
        "--resume",
        help="A path, `best` or `last`. By default the run's best, or else its last.",
    ),
]


class FitCommand(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--resume" in args:
            index = args.index("--resume")
            value, others = "".join(args[index + 1 : index + 2]), args[:index] + args[index + 2 :]
            is_override = re.match(r"~\w|[^=]+=", value) and not Path(value).exists()
            is_config = not any(Path(each).exists() for each in others)
            if not value or value.startswith("-") or is_override or is_config:
                args = [*args[:index], "--resume=auto", *args[index + 1 :]]
        return super().parse_args(ctx, args)


@contextlib.contextmanager
def _building(show_traceback: bool) -> Iterator[None]:
    """Here, what a constructor raises is a mistake in the config far more often than a bug."""
    try:
        yield
    except Exception as error:
        if show_traceback:
            traceback.print_exc()
        if isinstance(error, EvtrainError):
            raise
        last = traceback.extract_tb(error.__traceback__)[-1]
        notes = "".join(f"{note}: " for note in getattr(error, "__notes__", ())[-1:])
        raise ConfigurationError(
            f"{notes}{describe(error)} (at {last.filename}:{last.lineno}; see --traceback)"
        ) from None


def _server(wanted: bool, port: int) -> "MonitorServer | None":
    from evtrain.monitor.server import MonitorServer

    return MonitorServer(port=port) if wanted else None


def _watch(trainer: "Trainer", server: "MonitorServer | None") -> None:
    from evtrain.events import BeforeRun
    from evtrain.monitor.address import ADDRESS_FILE

    if server is not None and own_rank() == 0:
        trainer.subscribe(server)
        trainer.hook(BeforeRun)(
            lambda event, run: announce(
                server.address, event.log_dir and Path(event.log_dir, ADDRESS_FILE)
            )
        )


def _say(text: str, err: bool = False) -> None:
    """Once for the job."""
    if own_rank() == 0:
        typer.echo(text, err=err)


def _print_metrics(metrics: Mapping[str, float], as_json: bool = False) -> None:
    from evtrain.values import json_number

    if as_json:
        _say(json.dumps({name: json_number(value) for name, value in metrics.items()}))
    else:
        width = max(map(len, metrics), default=0)
        _say("\n".join(f"{name:<{width}}  {x:.6g}" for name, x in sorted(metrics.items())))


def _experiment(path: Path, overrides: list[str] | None) -> "Experiment":
    from evtrain.experiment import Experiment

    return Experiment(path, overrides or ())


def fit(
    path: _Config,
    overrides: _Overrides = None,
    resume: Annotated[
        str | None,
        typer.Option(help="A checkpoint. With no value: the newest in the run's folder, if any."),
    ] = None,
    resume_without: Annotated[
        list[str] | None, typer.Option(help="optimizer, scheduler, hooks or data: start it afresh.")
    ] = None,
    monitor: _Monitor = False,
    port: Port = 0,
    show_traceback: _Traceback = False,
) -> None:
    """Train as a config says, and save the config in the run's folder. A config runs code."""
    with one_line_errors():
        with _building(show_traceback):
            server, experiment = _server(monitor, port), _experiment(path, overrides)
            trainer, data = experiment.build(
                "train", in_own_folder=resume in ("auto", "last", "best")
            )
        if resume == "auto" and not trainer.has_fixed_folder:
            raise ConfigurationError(
                "--resume needs to know the run. Pass its folder as CONFIG, or set log_dir."
            )
        without: Any = resume_without or ()
        if resume and resume not in ("auto", "last", "best"):
            experiment.check_resumable(Path(resume), without)
        elif (
            resume and trainer.has_fixed_folder and any(trainer.log_dir.glob("checkpoints/step-*"))
        ):
            experiment.check_resumable(trainer.log_dir, without)
        _watch(trainer, server)
        result = trainer.fit(data["train"], data.get("val"), resume=resume, resume_without=without)
    _print_metrics(result.metrics)
    where = f" in {result.log_dir}" if result.log_dir else ""
    _say(f"{result.status.capitalize()} at step {result.step}{where}")


def _load(trainer: "Trainer", checkpoint: str | None) -> None:
    if checkpoint in (None, "auto"):
        if not trainer.has_fixed_folder:
            _say("No checkpoint is given: the weights are as the config makes them.", err=True)
            return
        checkpoint = "best" if trainer.checkpoint and trainer.checkpoint.monitor else "last"
    try:
        _say(f"Weights: {trainer.load(checkpoint or 'last')}", err=True)
    except CheckpointError as error:
        error.add_note("Choose the weights with --checkpoint.")
        raise


def _evaluation(verb: str, split: str) -> Any:
    def evaluate(
        path: _Config,
        overrides: _Overrides = None,
        checkpoint: _Weights = None,
        as_json: AsJson = False,
        monitor: _Monitor = False,
        port: Port = 0,
        show_traceback: _Traceback = False,
    ) -> None:
        with one_line_errors():
            with _building(show_traceback):
                server, experiment = _server(monitor, port), _experiment(path, overrides)
                trainer, data = experiment.build(split, in_own_folder=True)
            _load(trainer, checkpoint)
            _watch(trainer, server)
            _print_metrics(getattr(trainer, verb)(data[split]), as_json)

    evaluate.__name__ = verb
    evaluate.__doc__ = f"Evaluate on a config's `{split}` data, and print the metrics."
    return evaluate


validate, test = _evaluation("validate", "val"), _evaluation("test", "test")


def config(path: _Config, overrides: _Overrides = None, show_traceback: _Traceback = False) -> None:
    """Print a config: merged, overridden and resolved."""
    from evtrain.config.saving import config_text

    with one_line_errors(), _building(show_traceback):
        typer.echo(config_text(_experiment(path, overrides).config), nl=False)


def demo(
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the text.")] = 4,
    steps: Annotated[int | None, typer.Option(min=1, help="End after this many updates.")] = None,
    root: Annotated[Path, typer.Option(help="Where the `runs` folder goes.")] = Path(),
    monitor: _Monitor = False,
    port: Port = 0,
) -> None:
    """Train a small character-level transformer on Python's own help text."""
    from evtrain.demo import Demo

    with one_line_errors():
        server, job = _server(monitor, port), Demo(epochs, steps, root)
        _watch(job.trainer, server)
        job.run()
