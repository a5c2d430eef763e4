"""Curves of any length in bounded memory, and at the resolution that a screen can show."""

import math
from array import array
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from evtrain.monitor.summary import Summary

# A column for each stretch of steps: its last step, the sum, the count, the lowest, the highest.
Stretches = NDArray[np.float64]

MAX_STRETCHES = 16_384
_MAX_LOOSE = 8192


@np.errstate(all="ignore")  # sums of the largest floats
def _merged(stretches: Stretches, at_most: int) -> Stretches:
    """Widths are powers of two, so a live curve does not shimmer and merging twice is exact."""
    stretches = stretches[:, np.argsort(stretches[0], kind="stable")]
    steps, sums, counts, lows, highs = stretches
    if not len(steps):
        return stretches
    wanted = (steps[-1] - steps[0] + 1) / (at_most - 1) if len(steps) > at_most else 1
    groups = steps // 2 ** max(0, math.ceil(math.log2(wanted)))
    starts = np.flatnonzero(np.diff(groups, prepend=-np.inf))
    parts = (np.maximum, steps), (np.add, sums), (np.add, counts), (np.minimum, lows)
    return np.stack([how.reduceat(row, starts) for how, row in (*parts, (np.maximum, highs))])


class Curve:
    def __init__(self) -> None:
        self.loose = array("d")  # step, value, step, value ...
        self._stretches: Stretches = np.empty((5, 0))

    def fold(self) -> None:
        steps, values = np.array(self.loose).reshape(-1, 2).T
        new = np.stack([steps, values, np.ones_like(values), values, values])
        whole = np.hstack([self._stretches, new[:, np.isfinite(values)]])
        self._stretches, self.loose = _merged(whole, MAX_STRETCHES), array("d")

    def view(self, points: int, start: float, end: float) -> list[list[float]]:
        """Steps, means, lows and highs. A neighbour on each side lets a line reach the edges."""
        if self.loose:
            self.fold()
        first, last = np.searchsorted(self._stretches[0], [start, end])
        shown = self._stretches[:, max(0, first - 1) : last + 1]
        steps, sums, counts, lows, highs = _merged(shown, points)
        means = np.clip(np.nan_to_num(sums / counts), lows, highs)
        return [row.tolist() for row in (steps, means, lows, highs)]


class SummaryWithCurves(Summary):
    def __init__(self) -> None:
        super().__init__()
        self.curves: dict[str, Curve] = {}

    def add_scalars(self, step: int, time: float, scalars: Mapping[str, float]) -> None:
        super().add_scalars(step, time, scalars)
        curves = self.curves
        for name, value in scalars.items():
            curve = curves.get(name) or curves.setdefault(name, Curve())
            curve.loose.extend((step, value))
            if len(curve.loose) >= 2 * _MAX_LOOSE:
                curve.fold()
