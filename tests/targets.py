"""What the tests' configs name. Other processes import it too."""

import dataclasses
import enum
from typing import NamedTuple


class Point(NamedTuple):
    x: int
    y: int = 0


@dataclasses.dataclass
class Shape:
    width: int
    corner: Point | None = None


class Colour(enum.Enum):
    RED = 1


class Box:
    made = 0

    def __init__(self, first=None, second=None, *, label=""):
        self.first, self.second, self.label = first, second, label
        Box.made += 1

    def __call__(self, factor):
        return self.first * factor

    @classmethod
    def empty(cls):
        return cls()


def echo(*args, **kwargs):
    return args, kwargs


def parameters_of(model):
    return model.parameters()


def both(model, batch):
    return (model["a"](batch) + model["b"](batch)).sum()
