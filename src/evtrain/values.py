"""The plain values that events and commands are made of."""

import argparse
import dataclasses
import enum
import inspect
import math
import re
from collections.abc import ItemsView, Iterator, Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, PlainSerializer
from pydantic_core import core_schema

from evtrain.errors import ConfigurationError

MAX_NESTING = 32


class Message(BaseModel):
    """A frozen model whose `type` field is its class name in snake case."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_inf_nan="strings",
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

    type: str = "message"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # This runs before pydantic collects the fields, so the schema has the literal.
        if "type" not in cls.__annotations__:
            name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__)
            cls.__annotations__["type"] = Literal[name.lower()]
            cls.type = name.lower()
        super().__init_subclass__(**kwargs)


_JsonNumber = float | Literal["NaN", "Infinity", "-Infinity"]


def json_number(value: float) -> _JsonNumber:
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


# Unlike `ser_json_inf_nan`, this survives a union adapter and shows in the schema.
Float = Annotated[float, PlainSerializer(json_number, when_used="json")]


class Metrics(Mapping[str, float]):
    """A read-only mapping of names to floats. It owns the dict that it is given."""

    __slots__ = ("_values",)

    def __init__(self, values: dict[str, float]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def items(self) -> ItemsView[str, float]:
        return self._values.items()

    def __repr__(self) -> str:
        return repr(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Metrics, (self._values,)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        of_floats = handler.generate_schema(dict[str, Float])
        of_numbers = handler.generate_schema(dict[str, _JsonNumber])
        from_dict = core_schema.no_info_after_validator_function(Metrics, of_floats)
        return core_schema.json_or_python_schema(
            json_schema=from_dict,
            # An instance passes unread: its numbers may still be on the device.
            python_schema=core_schema.union_schema(
                [core_schema.is_instance_schema(Metrics), from_dict], mode="left_to_right"
            ),
            serialization=core_schema.plain_serializer_function_ser_schema(
                _serialize, info_arg=True, return_schema=of_numbers
            ),
        )


def _serialize(metrics: Metrics, info: core_schema.SerializationInfo) -> Mapping[str, Any]:
    values = metrics._values
    if math.isfinite(sum(values.values())) or not info.mode_is_json():
        return values
    return {name: json_number(value) for name, value in values.items()}


def as_dict(metrics: Mapping[str, float]) -> dict[str, float]:
    """The dict behind an event's `Metrics`, to be read at a dict's speed and never changed."""
    return metrics._values  # type: ignore[attr-defined, no-any-return]


def plain(value: Any, depth: int = 0) -> Any:
    """A deep copy made only of what JSON and safe YAML can hold."""
    if depth > MAX_NESTING:
        raise ConfigurationError(
            f"A value is nested more than {MAX_NESTING} levels deep, or contains itself."
        )
    depth += 1
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value, depth)
    if isinstance(value, type) or inspect.isroutine(value):
        module = getattr(value, "__module__", None)
        return f"{module}.{value.__qualname__}" if module else value.__qualname__
    if hasattr(type(value), "tolist"):  # NumPy and torch
        return plain(value.tolist(), depth)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        value = vars(value)
    elif isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_plain_key(key, depth): plain(item, depth) for key, item in value.items()}
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = [plain(item, depth) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return str(value).encode(errors="backslashreplace").decode()  # a path may have stray bytes


def _plain_key(key: Any, depth: int) -> Any:
    key = plain(key, depth)
    return str(key) if isinstance(key, dict | list | tuple) else key


def plain_mapping(value: Any, what: str) -> dict[Any, Any]:
    converted = plain(value)
    if not isinstance(converted, dict):
        raise ConfigurationError(
            f"{what} must be a mapping, a Namespace, a dataclass or a pydantic model, "
            f"not {type(value).__name__}."
        )
    return converted


def flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, named `outer/inner`."""
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def local_only(folder: Any) -> Any:
    if "://" in str(folder):
        raise ConfigurationError(
            "Logs need a local folder. To send checkpoints to a URL, pass "
            "`checkpoint=ev.Checkpoint(directory=url)`"
        )
    return folder
