"""Hydra's `defaults` list: other files, or one option from a folder of them."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from evtrain.config import provenance, sources
from evtrain.config.nodes import Notes
from evtrain.errors import ConfigurationError, suggest

MAX_FILES = 100


def merge(base: Any, top: Any) -> Any:
    if type(base) is dict and type(top) is dict:
        return base | {key: merge(base.get(key), value) for key, value in top.items()}
    return base if base is not None and isinstance(top, str) and top == "???" else top


def _within(group: str, name: str) -> str:
    """A path such as ../base is another file for the same place, and not a group."""
    if name.startswith("."):
        return group
    return name.strip("/") if name.startswith("/") else f"{group}/{name}".strip("/")


class Composer:
    """One pass over a file and those that it builds on, with these options for its groups."""

    def __init__(self, root: Path, choices: dict[str, Any], parts: Collection[str]) -> None:
        self.notes = Notes()
        self.groups: dict[str, Any] = {}  # with the option that each has taken
        self.overridden: dict[str, tuple[Any, Path]] = {}  # by `override` entries; the last wins
        self._root, self._choices, self._parts = root, choices, parts
        self._open: list[Path] = []
        self._files_read = 0

    def compose(self, path: Path, group: str = "", package: str = "", placed: bool = False) -> Any:
        if path in self._open:
            route = " -> ".join(each.name for each in (*self._open, path))
            raise ConfigurationError(f"{self._open[-1]}: defaults form a cycle: {route}.")
        self._files_read += 1
        if self._files_read > MAX_FILES:
            raise ConfigurationError(f"{self._root}: it builds on more than {MAX_FILES} files.")
        self._open.append(path)
        text, content = sources.read(path, self._parts, self.notes)
        content = provenance.restore(content, path)
        if not placed and (header := re.match(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)", text)):
            package = header[1].replace("_group_", group.replace("/", ".")).removeprefix("_global_")
        entries = content.pop("defaults") if type(content.get("defaults")) is list else []
        for key in reversed([*filter(None, package.split("."))]):
            content = {key: content}
        merged: Any = {}
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                self._note_origins(content, "", path)
            part = content if entry == "_self_" else self.entry(entry, path, group, package)
            merged = merge(merged, part)
        self._open.pop()
        return merged

    def _note_origins(self, content: Any, prefix: str, path: Path) -> None:
        for key, value in content.items() if type(content) is dict else ():
            self.notes.origins[f"{prefix}{key}"] = str(path)
            self._note_origins(value, f"{prefix}{key}.", path)

    def entry(self, entry: Any, here: Path, group: str = "", package: str = "") -> Any:
        options: Any
        if isinstance(entry, str):
            file, at, given = entry.partition("@")
            words, (name, _, options) = [], file.rpartition("/")
            name = name or "/" * file.startswith("/")
        elif type(entry) is dict and len(entry) == 1:
            ((key, options),) = entry.items()
            *words, last = str(key).split() or [""]
            name, at, given = last.partition("@")
            if (choice := _within(group, last)).split("/")[0] == "hydra":
                return {}
            if "override" in words:
                self.overridden[choice] = options, here
                return {}
            options = self.groups[choice] = self._choices.get(choice, options)
        else:
            problem = f"{entry!r} is not a file or `group: option`"
            raise ConfigurationError(f"{here}: defaults: {problem}.")
        below = given if at else _within("", name).replace("/", ".")
        place = below[len("_global_") :] if below.startswith("_global_") else f"{package}.{below}"
        folder = self._root.parent / name[1:] if name.startswith("/") else here.parent / name
        merged: Any = {}
        for option in options if type(options) is list else [options]:
            if found := self._file(folder, option, here, "optional" in words):
                inner, where = _within(group, name), place.replace("_here_", "")
                merged = merge(merged, self.compose(found, inner, where, bool(at)))
        return merged

    def _file(self, folder: Path, option: Any, here: Path, is_optional: bool) -> Path | None:
        option = re.sub(r"\$\{(.*?)\}", lambda key: str(self.groups.get(key[1])), str(option))
        names = (folder / f"{option}{suffix}" for suffix in ("", *sources.SUFFIXES))
        # `Path.is_file` raises for a name that is too long.
        found = next((each.resolve() for each in names if os.path.isfile(each)), None)  # noqa: PTH113
        if found or is_optional or option in ("None", "null"):
            return found
        known = [each.stem for each in folder.glob("*") if each.suffix in sources.SUFFIXES]
        problem = f"needs a choice: {folder.name}=..." if option == "???" else f"has no {option!r}."
        raise ConfigurationError(f"{here}: defaults: {folder} {problem} {suggest(option, known)}")
