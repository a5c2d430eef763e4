"""Weighted means, by name."""

import math
from collections.abc import Container, Iterable

from evtrain.errors import ConfigurationError

Sample = tuple[str, float, float]  # name, value, weight


def bad_weight(got: object) -> ConfigurationError:
    return ConfigurationError(
        f'"weight" says how many items the means cover: one number, 0 or more, not {got}.'
    )


def check_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise bad_weight(weight)
    return weight


class Means:
    """Sums on the host, in double precision. A value of weight 0 is left out, even a NaN."""

    __slots__ = ("sums",)

    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = sums or {}  # weighted total, and weight

    def add(self, samples: Iterable[Sample]) -> None:
        sums = self.sums
        for name, value, weight in samples:
            if not weight:
                continue
            if name in sums:
                pair = sums[name]
                pair[0] += value * weight
                pair[1] += weight
            else:
                sums[name] = [value * weight, weight]

    def merge(self, other: "Means") -> None:
        for name, (total, weight) in other.sums.items():
            pair = self.sums.setdefault(name, [0.0, 0.0])
            pair[0], pair[1] = pair[0] + total, pair[1] + weight

    @classmethod
    def joined(cls, parts: Iterable[dict[str, list[float]]]) -> "Means":
        """Of several ranks' sums."""
        whole = cls()
        for sums in parts:
            whole.merge(cls(sums))
        return whole

    def compute(self, without: Container[str] = ()) -> dict[str, float]:
        items = self.sums.items()
        return {name: total / weight for name, (total, weight) in items if name not in without}


def mean_by_name(samples: list[Sample], without: Container[str]) -> dict[str, float]:
    values = {name: value for name, value, weight in samples if weight and name not in without}
    if len(values) == len(samples):  # no name came twice
        return values
    means = Means()
    means.add(samples)
    return means.compute(without)
