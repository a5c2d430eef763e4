"""From a dotted name to its object, and back."""

import contextlib
import enum
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from evtrain.config.python_files import PACKAGE, module_at
from evtrain.errors import ConfigurationError, closest, describe

IMPORT = "evtrain.import"
# Hydra's own ways of naming an object, so that its files do not need it installed.
_HYDRA = {f"hydra.utils.get_{kind}" for kind in ("class", "method", "static_method", "object")}


def locate(path: str) -> Any:
    """`package.module.name`, or `/some/config.py:name`."""
    if path in _HYDRA:
        return locate
    file, colon, dotted = path.rpartition(":")
    parts = dotted.split(".")
    if colon and file.endswith(".py"):
        found = module_at(Path(file).absolute())
    else:
        parts = path.replace(":", ".").split(".")
        if not all(part.isidentifier() for part in parts):
            raise ConfigurationError(f"{path!r} is not a dotted name such as torch.nn.Linear.")
        found = _child(None, parts.pop(0), path)
    for part in parts:
        found = _child(found, part, path)
    return found


def _child(owner: Any, name: str, whole: str) -> Any:
    module = name if owner is None else f"{getattr(owner, '__name__', '')}.{name}"
    try:
        if owner is not None and hasattr(owner, name):
            return getattr(owner, name)
        if owner is None or hasattr(owner, "__path__"):
            return importlib.import_module(module)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == module):
            raise ConfigurationError(f"Importing {whole} failed. {describe(error)}") from error
    if owner is None:
        known = [each.name for each in pkgutil.iter_modules()]
        raise ConfigurationError(f"There is no module {name!r} for {whole}.{closest(name, known)}")
    known = [*dir(owner), *(m.name for m in pkgutil.iter_modules(getattr(owner, "__path__", [])))]
    raise ConfigurationError(f"{whole} does not exist: no {name!r}.{closest(name, known)}")


def _candidates(thing: Any) -> list[str]:
    if isinstance(thing, enum.Enum):
        return [f"{name}.{thing.name}" for name in _candidates(type(thing))]
    if inspect.ismethod(thing):  # `AutoModel.from_pretrained`
        return [f"{name}.{thing.__name__}" for name in _candidates(thing.__self__)]
    if type(thing).__module__ == "torch" and str(thing).startswith("torch."):  # a dtype
        return [str(thing)]
    module, own = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(own, str) or module == "__main__":
        return []
    if module.startswith(PACKAGE):
        return [] if "<" in own else [f"{sys.modules[module].__file__}:{own}"]
    # The shortest first: `torch.optim.AdamW` outlasts `torch.optim.adamw.AdamW`.
    parts = module.split(".")
    homes = (".".join(parts[: count + 1]) for count in range(len(parts)))
    return [f"{home}.{name}" for home in homes for name in (own, own.rpartition(".")[2])]


def name_for(thing: Any) -> str | None:
    """A name that another process can `locate`, if there is one."""
    for name in _candidates(thing):
        if ".py:" in name:  # a later load of that file has made other objects of the name
            return name
        with contextlib.suppress(ConfigurationError):
            if (found := locate(name)) is thing or (inspect.ismethod(thing) and found == thing):
                return name
    return None


OmegaConf.register_resolver(IMPORT, locate, replace=True)
