"""Turning values that came from the environment back into references to it."""

import os
import re
from collections.abc import Collection

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API)?KEY)($|_)")
_SHORTEST_PART = 8  # a shorter value could be in a text by chance


def variables_named(texts: Collection[str]) -> set[str]:
    """Those that a config's own texts name, unless they also spell out the value."""
    words = {*texts, *(name for text in texts for name in re.findall(r"oc\.env:\s*(\w+)", text))}
    return {name for name in words & os.environ.keys() if os.environ[name] not in texts}


class Environment:
    """The variables that a config names, and those that are named like secrets."""

    def __init__(self, named: Collection[str]) -> None:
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
