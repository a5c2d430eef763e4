"""`runs` and `inspect`. Neither runs any code from the files that it reads."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from evtrain.cli.console import AsJson, one_line_errors
from evtrain.errors import ConfigurationError, JournalError, inert, suggest

_MAX_DEPTH = 4
_MAX_COLUMNS = 6  # of hyperparameters, and of metrics


def _print_table(rows: list[list[Any]]) -> None:
    texts = [[f"{x:.5g}" if isinstance(x, float) else inert(str(x)) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _run_folders(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    from evtrain.journal.reader import has_journal

    if has_journal(folder):
        yield folder
    elif depth:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _run_folders(child, depth - 1)


def _describe_run(folder: Path) -> dict[str, Any]:
    from evtrain.files import is_in_use
    from evtrain.journal.reader import Reader
    from evtrain.monitor.summary import Summary
    from evtrain.values import flatten

    summary, alive = Summary(), is_in_use(folder)
    began, state, is_fit, has_fit = 0.0, "killed", False, False  # a later test hides no fit's end
    row = {"run": str(folder), "time": began, "step": 0, "hparams": {}, "metrics": {}}
    try:
        for records in iter(Reader(folder).read, None):
            steps = [each for each in records if each.type == "after_train_iter"]
            skipped = {each.seq for each in steps[:-1]}  # only the latest values are shown
            for record in records:
                if record.type == "before_run":
                    verb, began = getattr(event := record.event(), "verb", ""), began or event.time
                    is_fit, has_fit = verb == "fit", has_fit or verb == "fit"
                    state = ("running" if alive else "killed") if is_fit or not has_fit else state
                elif record.type == "after_run" and (is_fit or not has_fit):
                    state = getattr(record.event(), "status", state)
            summary.add(each for each in records if each.seq not in skipped)
    except JournalError as error:
        typer.echo(f"Warning: {error}", err=True)
        return row | {"status": "unreadable"}
    status = summary.status().model_dump(mode="json")
    row |= {"time": began, "status": state, "step": status["step"], "metrics": status["metrics"]}
    return row | {"hparams": dict(flatten(status["hparams"]))}


def runs(
    folders: Annotated[
        list[Path] | None, typer.Argument(help="Runs, or folders that hold them. Default: runs")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(help="Show these metrics.")] = None,
    sort: Annotated[
        str | None, typer.Option(help="A metric; with a leading -, descending.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, with the hyperparameters in which they differ and their latest metrics."""
    with one_line_errors():
        roots = [each.expanduser() for each in folders or [Path("runs")]]
        found = [_describe_run(run) for root in roots for run in _run_folders(root)]
        if not found:
            raise ConfigurationError(f"No run with a journal is in {', '.join(map(str, roots))}.")
        names = dict.fromkeys(name for run in found for name in run["metrics"])
        chosen = [*dict.fromkeys([*([sort.removeprefix("-")] if sort else []), *(metric or ())])]
        for name in {*chosen} - names.keys():
            raise ConfigurationError(f"No run has the metric {name!r}. {suggest(name, names)}")

    def rank(run: dict[str, Any]) -> float:
        if not sort:
            return float(run["time"])
        value = float(run["metrics"].get(chosen[0], math.nan))
        return math.inf if math.isnan(value) else -value if sort.startswith("-") else value

    found.sort(key=rank)
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    evaluated = [name for name in names if not name.startswith("train/")]
    usual = evaluated or [name for name in names if name.endswith("loss")]
    shown = chosen if metric else [*dict.fromkeys([*chosen, *usual[:_MAX_COLUMNS]])]
    keys = dict.fromkeys(key for run in found for key in run["hparams"])
    differing = [key for key in keys if len({repr(run["hparams"].get(key)) for run in found}) > 1]
    differing = [key for key in differing if not key.endswith("log_dir")]
    columns = differing[:_MAX_COLUMNS]
    table: list[list[Any]] = [["run", "status", "step", "began", *columns, *shown]]
    for run in found:
        began = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["time"]))
        values = [f"{run['hparams'].get(key, '-')!s:.40}" for key in columns]
        values += [run["metrics"].get(name, "-") for name in shown]
        table.append([run["run"], run["status"], run["step"], began, *values])
    _print_table(table)
    if left := len(differing) - len(columns):
        typer.echo(f"They differ in {left} more hyperparameters: see --json.")


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint, or a run's folder.")],
    best: Annotated[bool, typer.Option("--best", help="Of a run: not the newest.")] = False,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every weight.")] = False,
    as_json: AsJson = False,
) -> None:
    """Verify a checkpoint, and say what it holds."""
    from evtrain.checkpoint import places, reading, shards

    def load(saved: Any) -> tuple[Any, dict[str, Any]]:
        contents = ((name, saved.load(name)) for name in saved.manifest.files)  # verifies each
        return saved, {name: x for name, x in contents if name in (places.MODEL, places.STATE)}

    with one_line_errors():
        saved, files = reading.read(places.locate(checkpoint), load, best)
    manifest, state = saved.manifest, files[places.STATE]
    outlines = {name: shards.outline(x) for name, x in files[places.MODEL].items()}
    weights = {name: x for name, x in outlines.items() if hasattr(x, "shape")}
    facts = {
        "path": str(saved.path),
        **manifest.model_dump(mode="json", include={"format_version", "step", "epoch", "iter"}),
        "ranks": manifest.world_size,
        "bytes": sum(entry.bytes for entry in manifest.files.values()),
        "tensors": len(weights),
        "elements": sum(x.numel() for x in weights.values()),
        "left_out": len(manifest.left_out),
        "optimizers": {name: each["class"] for name, each in state["optimized"].items()},
        "schedulers": state["scheduler_classes"],
        "hooks": [*state["hooks"]],
        **manifest.model_dump(mode="json", include={"score"}),
    }
    metrics = manifest.model_dump(mode="json")["metrics"]
    shapes = {n: f"{str(x.dtype).removeprefix('torch.')} {[*x.shape]}" for n, x in weights.items()}
    if as_json:
        typer.echo(json.dumps({**facts, "metrics": metrics, "weights": shapes}, indent=2))
    else:
        rows = [*facts.items(), ("checksums", "verified"), *sorted(metrics.items())]
        _print_table([*map(list, rows + [*shapes.items()] * tensors)])
