"""A config file as a job: which keys mean what, and building them in a fixed order."""

import copy
import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, Node

from evtrain.config import overrides as overriding
from evtrain.config.building import Builder, keywords_of
from evtrain.config.files import compose
from evtrain.config.names import locate
from evtrain.config.nodes import (
    TARGET,
    children,
    descendants,
    is_call,
    is_container,
    key_of,
    problem,
)
from evtrain.config.references import References
from evtrain.config.saving import Renderer, config_text
from evtrain.device.rng import seed_everything
from evtrain.errors import ConfigurationError, closest
from evtrain.events import BeforeRun
from evtrain.files import LOCK
from evtrain.loop.settings import Settings
from evtrain.trainer import Trainer
from evtrain.values import plain

CONFIG_FILE = "config.yaml"
SPLITS = "train", "val", "test"
_ARGUMENTS = keywords_of(Trainer)[0]
_FUNCTIONS = "step", "val_step", "update"  # may be given by their dotted names


class Experiment:
    """`path` is a config file, or a run's folder for the config that was saved there."""

    def __init__(self, path: Path, overrides: Iterable[str]) -> None:
        path = path.expanduser()
        self.path = path / CONFIG_FILE if path.is_dir() else path
        is_saved = self.path.name == CONFIG_FILE and self.path.with_name(LOCK).exists()
        self.run_folder = self.path.parent if is_saved else None
        sys.path.append(str(Path.cwd()))
        self.config, rest = compose(self.path, overrides)
        changed = [(each, overriding.apply(self.config, self._placed(each))) for each in rest]
        self._overridden = [
            key_of(node) for each, node in changed if node is not None and each.sign != "+"
        ]

    def _placed(self, override: overriding.Override) -> overriding.Override:
        """The trainer's arguments can be set whether the file has them or not, and wherever."""
        keys, parts = children(self.config), override.parts
        own = children(keys["trainer"]) if is_container(keys.get("trainer")) else {}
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
        if "seed" not in self.config and "seed" not in (self.config.get("trainer") or ()):
            self.config.seed = 0  # or the saved config would not give the same weights
        self._text = config_text(self.config)
        hparams = Renderer().render(self.config)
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

        seed_everything(seed)
        data = {name: builder.build(node) for name, node in wanted.items()}
        data = _splits_of(data.pop("data", None)) | data
        if data.get(split) is None:
            raise problem(config, f"it has no `{split}` data, at the top or under `data`.")
        seed_everything(seed)  # so that the weights do not depend on which data the verb needs
        is_free = (
            "logger" not in children(call) and "log_dir" in keywords_of(builder.target_of(call))[0]
        )
        if in_own_folder and self.run_folder and (is_free or "log_dir" in children(call)):
            functions["log_dir"] = self.run_folder
        trainer = builder.build(call, **functions)
        if not isinstance(trainer, Trainer):
            raise problem(call, f"it gives a {type(trainer).__name__}, and not an ev.Trainer.")
        trainer.hparams = plain(hparams) | trainer.hparams
        trainer.hook(BeforeRun)(self._record)
        return trainer, data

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
        for node in (*roots, *(keys[name] for name in keys.keys() & {"seed"})):
            references.survey(node)
        splits = {*SPLITS} - {key_of(node).rpartition(".")[2] for node in roots}
        absent = {*_ARGUMENTS, *splits, "data"} - {*keys, *children(keys["trainer"])}
        absent |= {"trainer"} - self.config.keys()
        data = children(keys["data"]) if is_container(keys.get("data")) else {}
        for known, section in ((absent, keys), (splits, data)):
            for name, node in section.items():
                if not references.has_reached(node) and (hint := closest(name, known, 0.82)):
                    raise problem(node, f"nothing uses this key.{hint}")
        for _, node in descendants(config) if references.is_complete and self._overridden else ():
            if (key := key_of(node)) in self._overridden and not references.has_reached(node):
                raise ConfigurationError(
                    f"{self.path}: overriding {key} would change nothing, because nothing refers "
                    f"to it. Override the key that is passed on, or use ${{{key}}} in the file."
                )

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
        seed = builder.build(given["seed"] if "seed" in given else children(config)["seed"])
        return functions, Settings.parse({"seed": seed}).seed or 0

    def _record(self, event: BeforeRun, run: object) -> None:
        """Once the folder is the run's own. A config that a resume has changed is kept too."""
        if event.verb != "fit" or event.log_dir is None:
            return
        path = Path(event.log_dir, CONFIG_FILE)
        if path.exists():
            if path.read_text("utf-8") == self._text:
                return
            earlier = (path.with_name(f"config.{number}.yaml") for number in itertools.count(1))
            path.rename(next(each for each in earlier if not each.exists()))
        path.write_text(self._text, "utf-8")


def _data_nodes(config: Node) -> dict[str, Node]:
    keys = children(config)
    data = keys.get("data")
    if data is not None and is_call(data):
        found = {"data": data}
    else:
        inner = children(data) if data is not None and is_container(data) else {}
        found = {name: inner[name] for name in SPLITS if name in inner}
    return found | {name: keys[name] for name in SPLITS if name in keys}


def _splits_of(made: Any) -> dict[str, Any]:
    """What a `data` call gives: a mapping by split, or a sequence in their order."""
    if isinstance(made, dict):
        return {name: made.get(name) for name in SPLITS}
    if isinstance(made, list | tuple) and len(made) <= len(SPLITS):
        return dict(zip(SPLITS, made, strict=False))
    return {}
