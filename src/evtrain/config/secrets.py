"""Turning values that came from the environment back into references to it."""

import os
import re
from collections.abc import Collection

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|(^|_)(API|ACCESS|PRIVATE)?_?KEY($|_)")
_SHORTEST_PART = 8  # a shorter value could be in a text by chance


def names_in(source: str) -> set[str]:
    """The variables that a Python config may have read."""
    quoted = re.findall(r"""(?:environ|getenv)[\w.\s]*[\[(]\s*["'](\w+)["']""", source)
    return os.environ.keys() & quoted


class Environment:
    """The variables that a config names, and those that are named like secrets."""

    def __init__(self, named: Collection[str] = ()) -> None:
        self._names = {
            value: name
            for name, value in os.environ.items()
            if value
            and name.isidentifier()
            and (name in named or (_SECRET_NAME.search(name) and len(value) >= _SHORTEST_PART))
        }
        parts = sorted((v for v in self._names if len(v) >= _SHORTEST_PART), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, parts)) or "(?!)")

    def as_reference(self, text: str) -> str:
        if text in self._names:
            return self._reference(text)
        return self._pattern.sub(lambda match: self._reference(match[0]), text)

    def _reference(self, value: str) -> str:
        return f"${{oc.env:{self._names[value]}}}"
