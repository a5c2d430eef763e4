"""A config file as a job: which keys mean what, and building them in a fixed order."""

import copy
import itertools
import logging
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, Node

from evtrain.config import overrides as overriding
from evtrain.config import yaml_text
from evtrain.config.building import Builder, keywords_of
from evtrain.config.files import PARTS, compose
from evtrain.config.names import locate
from evtrain.config.nodes import (
    TARGET,
    children,
    descendants,
    is_call,
    is_container,
    key_of,
    notes_of,
    problem,
)
from evtrain.config.references import References, has_own_resolver, is_reference
from evtrain.config.saving import Renderer, text_of
from evtrain.device.rng import seed_everything
from evtrain.errors import ConfigurationError, closest
from evtrain.events import BeforeRun
from evtrain.files import LOCK, replacing
from evtrain.loop.settings import Settings
from evtrain.trainer import Trainer
from evtrain.values import plain

logger = logging.getLogger("evtrain")

CONFIG_FILE = "config.yaml"
SPLITS = "train", "val", "test"
_ARGUMENTS = keywords_of(Trainer)[0]
_FUNCTIONS = "step", "val_step", "update"  # may be given by their dotted names


class Experiment:
    """`path` is a config file, or a run's folder for the config that was saved there."""

    def __init__(self, path: Path, overrides: Iterable[str]) -> None:
        path = path.expanduser()
        self.path = path / CONFIG_FILE if path.is_dir() else path
        is_saved = self.path.name == CONFIG_FILE and any(
            self.path.with_name(name).exists() for name in (LOCK, "checkpoints", "journal")
        )
        self.run_folder = self.path.parent if is_saved else None
        sys.path.append(str(Path.cwd()))
        self.config, rest = compose(self.path, overrides, {*PARTS, *_ARGUMENTS, "data", "trainer"})
        self._unused: list[str] = []
        self._overridden: set[str] = set()
        self._added: set[str] = set()  # new keys at the top, which may be no more than a label
        for each in rest:
            is_label = (
                each.sign == "+" and each.key not in children(self.config) and not each.parts[1:]
            )
            if (node := overriding.apply(self.config, self._placed(each))) is not None:
                (self._added if is_label else self._overridden).add(key_of(node))
        if "seed" not in children(self.config) and "seed" not in _section(self.config, "trainer"):
            self.config.seed = 0  # or the saved config would not give the same weights

    def _placed(self, override: overriding.Override) -> overriding.Override:
        """The trainer's arguments can be set whether the file has them or not, and wherever."""
        keys, parts = children(self.config), override.parts
        own = _section(self.config, "trainer")
        if parts[0] == "trainer" and parts[1:] and parts[1] not in own:
            parts = parts[1:] if parts[1] in keys and parts[1] in _ARGUMENTS else parts
        elif parts[0] in own and parts[0] not in keys:
            parts = ["trainer", *parts]
        name = parts[1:] if parts[0] == "trainer" else parts
        is_new = len(name) == 1 and name[0] not in (own if name != parts else keys)
        if is_new and not override.sign:
            if name[0] in _ARGUMENTS:
                override = override._replace(sign="+")
            elif (hint := closest(name[0], _ARGUMENTS, 0.75)) and not closest(name[0], keys, 0.75):
                raise ConfigurationError(f"{self.path}: cannot override {override.key}.{hint}")
        return override._replace(key=".".join(parts))

    def build(self, split: str, in_own_folder: bool) -> tuple[Trainer, dict[str, Any]]:
        """The trainer and the data up to `split`. Every mistake that can be is found first.

        `in_own_folder` gives the trainer the run's folder that the config was saved in, if any.
        """
        self._fix_computed_values()
        self._rendered = Renderer(self.config)
        config, builder = self._with_trainer(), Builder()
        call, sources = children(config)["trainer"], _data_nodes(config)
        self._check_keys(config, [call, *sources.values()])
        splits = ("train", "val") if split == "train" else SPLITS[: SPLITS.index(split) + 1]
        wanted = {name: node for name, node in sources.items() if name in ("data", *splits)}
        for node in (call, *wanted.values()):
            builder.check(node)
        if "data" not in sources and split not in sources:
            raise problem(config, f"it has no `{split}` data, at the top or under `data`.")
        functions, seed = self._early_arguments(builder, call, config)
        if self._unused:
            logger.warning("%s: nothing uses %s.", self.path, ", ".join(self._unused))

        seed_everything(seed)
        data = {name: builder.build(node) for name, node in wanted.items()}
        data = _splits_of(data.pop("data", None)) | data
        if data.get(split) is None:
            raise problem(config, f"it has no `{split}` data, at the top or under `data`.")
        seed_everything(seed)  # so that the weights do not depend on which data the verb needs
        is_free = (
            "logger" not in children(call) and "log_dir" in keywords_of(builder.target_of(call))[0]
        )
        is_named = not self._overridden.isdisjoint(["log_dir", "trainer.log_dir"])
        if (
            in_own_folder
            and self.run_folder
            and not is_named
            and (is_free or "log_dir" in children(call))
        ):
            functions["log_dir"] = self.run_folder
        trainer = builder.build(call, **functions)
        if not isinstance(trainer, Trainer):
            raise problem(call, f"it gives a {type(trainer).__name__}, and not an ev.Trainer.")
        trainer.hparams = plain(self._rendered.content) | trainer.hparams
        trainer.hook(BeforeRun)(self._record)
        return trainer, data

    def _fix_computed_values(self) -> None:
        """A user's resolver may give another value each time, as a clock does."""
        for _, node in descendants(self.config):
            if is_reference(node) and has_own_resolver(node._value()):
                references = References()
                if not references.survey(node).reads_environment:
                    value = references.follow(node)._value()
                    if type(value) in (bool, int, float) or (
                        type(value) is str and "${" not in value
                    ):
                        node._set_value(value)

    def check_resumable(self, origin: Path, without: Collection[str]) -> None:
        """A checkpoint brings its own optimizer and scheduler, whatever the config says now."""
        files = (folder / CONFIG_FILE for folder in (origin, *origin.absolute().parents[:2]))
        if (file := next((each for each in files if each.is_file()), None)) is None:
            return
        earlier = yaml_text.parse(file.read_text("utf-8-sig"), str(file))
        for part in {"optimizer", "scheduler"} - {*without}:
            old, new = (_argument(each, part) for each in (earlier, self._rendered.content))
            if old != new:
                raise ConfigurationError(
                    f"{self.path}: the {part} differs from that of {file}, and a resume would "
                    f"ignore the change. Pass --resume-without {part} to start it afresh."
                )

    def _with_trainer(self) -> DictConfig:
        """A copy whose `trainer` is a call, which takes the arguments that stand at the top."""
        config = copy.deepcopy(self.config)
        if config.get("trainer") is None:
            config.trainer = {}
        call = children(config)["trainer"]
        if not is_container(call) or not isinstance(call, DictConfig):
            raise problem(call, "it must be a mapping of ev.Trainer's arguments, or a call.")
        if not is_call(call):
            call[TARGET] = Trainer
        target = Builder().target_of(call)
        for name in _ARGUMENTS & (keywords_of(target)[0] if target else set()):
            if name in children(config) and name not in children(call):
                call[name] = f"${{{name}}}"
        return config

    def _check_keys(self, config: DictConfig, roots: list[Node]) -> None:
        references, keys = References(), children(config)
        used = (*roots, *(keys[name] for name in keys.keys() & {"seed"}))
        if any([references.survey(node).is_computed for node in used]):  # noqa: C419
            return  # such a reference could lead anywhere
        for _, node in descendants(config) if self._overridden else ():
            if (key := key_of(node)) in self._overridden and not references.has_reached(node):
                raise ConfigurationError(
                    f"{self.path}: overriding {key} would change nothing, because nothing refers "
                    f"to it. Override the key that is passed on, or use ${{{key}}} in the file."
                )
        splits = {*SPLITS} - {str(node._key()) for node in roots}
        absent = {*_ARGUMENTS, *splits, "data"} - {*keys, *children(keys["trainer"])}
        absent |= {"trainer"} - children(self.config).keys()
        meant, unused = {"data", *notes_of(config).read, *self._added}, list[str]()
        for known, section in ((absent, keys), (splits, _section(config, "data"))):
            for name, node in section.items():
                if name not in meant and not references.has_reached(node):
                    if hint := closest(name, known, 0.82):
                        raise problem(node, f"nothing uses this key.{hint}")
                    unused.append(key_of(node))
        self._unused = unused

    def _early_arguments(self, builder: Builder, call: Node, config: Node) -> tuple[Any, int]:
        given = {name: builder.references.follow(node) for name, node in children(call).items()}
        plain_ones = {name: node for name, node in given.items() if not is_container(node)}
        functions = {}
        for name, node in plain_ones.items():
            try:
                if name in Settings.model_fields and builder.target_of(call) is Trainer:
                    Settings.parse({name: node._value()})
                if name in _FUNCTIONS and isinstance(node._value(), str):
                    functions[name] = locate(node._value())
            except ConfigurationError as error:
                raise problem(node, str(error)) from None
        if isinstance(steps := given.get("step"), DictConfig) and not is_call(steps):
            named = builder.build(steps).items()
            functions["step"] = {k: locate(f) if isinstance(f, str) else f for k, f in named}
        seed = builder.build(given["seed"] if "seed" in given else children(config)["seed"])
        return functions, Settings.parse({"seed": seed}).seed or 0

    def _record(self, event: BeforeRun, run: object) -> None:
        """Once the folder is the run's own. A config that a resume has changed is kept too."""
        if event.verb != "fit" or event.log_dir is None or event.rank:
            return
        path = Path(event.log_dir, CONFIG_FILE)
        text = text_of(self._rendered, path.parent)
        if path.exists():
            if path.read_text("utf-8") == text:
                return
            earlier = (path.with_name(f"config.{number}.yaml") for number in itertools.count(1))
            path.rename(next(each for each in earlier if not each.exists()))
        with replacing(path) as file:
            file.write(text.encode())


def _section(config: Node, name: str) -> dict[Any, Node]:
    node = children(config).get(name)
    node = References().follow(node) if node is not None and is_reference(node) else node
    return children(node) if isinstance(node, DictConfig) and is_container(node) else {}


def _argument(content: Any, name: str) -> Any:
    """Of a rendered config."""
    own = content.get("trainer") if isinstance(content, dict) else None
    given = own.get(name) if isinstance(own, dict) else None
    return given, content.get(name) if isinstance(content, dict) else None


def _data_nodes(config: Node) -> dict[str, Node]:
    keys, data = children(config), _section(config, "data")
    found = {"data": keys["data"]} if TARGET in data else {n: data[n] for n in SPLITS if n in data}
    return found | {name: keys[name] for name in SPLITS if name in keys}


def _splits_of(made: Any) -> dict[str, Any]:
    """What a `data` call gives: a mapping by split, or a sequence in their order."""
    if isinstance(made, dict):
        if other := [str(name) for name in made if name not in (*SPLITS, "validation")]:
            logger.warning("Nothing uses the data's %s.", ", ".join(other))
        return {**made, "val": made.get("val", made.get("validation"))}
    if isinstance(made, list | tuple) and len(made) <= len(SPLITS):
        return dict(zip(SPLITS, made, strict=False))
    return {}
