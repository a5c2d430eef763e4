"""What a saved config keeps under `_saved_`: where its code is, and its resolved references."""

import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from evtrain.config import sources
from evtrain.config.nodes import descendants, key_of, to_config, unresolved
from evtrain.config.references import References
from evtrain.errors import ConfigurationError

KEY = "_saved_"


class Provenance(BaseModel):
    folder: str  # of the file, as it was saved
    modules: list[str] = []  # the folders of the user's own
    references: dict[str, str] = {}  # by key


def own_folders(modules: set[str]) -> list[str]:
    """Where the user's code is, which a later process would not find by itself."""
    installed = {Path(path) for path in sysconfig.get_paths().values()}
    names = [name for name in modules if name.isidentifier() and name != "evtrain"]
    folders: dict[str, None] = {}
    for folder in (Path(entry).absolute() for entry in sys.path):
        is_own = folder.name != "site-packages" and installed.isdisjoint([folder, *folder.parents])
        if is_own and any((folder / n).is_dir() or (folder / f"{n}.py").exists() for n in names):
            folders[str(folder)] = None
    return [*folders]


def restore(content: dict[Any, Any], path: Path) -> Any:
    """Follow a project that has moved with its runs, and let overrides reach as they did."""
    if KEY not in content:
        return content
    try:
        saved = Provenance.model_validate(content.pop(KEY))
    except ValidationError as error:
        raise ConfigurationError(f"{path}: {KEY}: {error.errors()[0]['msg']}.") from None

    def moved(old: str) -> Path:
        return (path.parent / os.path.relpath(old, saved.folder)).resolve()

    def moved_file(match: re.Match[str]) -> str:
        return str(moved(match[0])) if moved(match[0]).is_file() else match[0]

    for folder in [*map(Path, saved.modules[::-1]), *map(moved, saved.modules[::-1])]:
        sources.importable_from(folder)
    with sources.naming(path):
        config = to_config(content)
    nodes = {key_of(node): node for _, node in descendants(config)}
    for node in nodes.values():
        if isinstance(text := node._value(), str) and ".py:" in text:
            node._set_value(re.sub(r"/.*\.py(?=:)", moved_file, text, count=1))
    references, values = References(), {key: unresolved(node) for key, node in nodes.items()}
    # Not where the file has been edited since: what it says is what it means.
    for key in [
        k
        for k, text in saved.references.items()
        if references.gives(nodes.get(k), text, values.get(k))
    ]:
        nodes[key]._set_value(saved.references[key])
    return unresolved(config)
