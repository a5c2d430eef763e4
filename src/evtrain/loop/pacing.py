"""Keeping the ranks together through an evaluation, in which no gradients carry their word."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from evtrain.data.combined import END, Composite
from evtrain.data.feed import Feed
from evtrain.device.tensors import map_leaves
from evtrain.distributed.audit import Audit
from evtrain.distributed.ballot import STRAYED
from evtrain.errors import ConfigurationError

if TYPE_CHECKING:
    from evtrain.loop.agreement import SharedControl
    from evtrain.loop.session import Session

_EVALUATION_MEETS_EVERY_S = 0.25


class _Progress(NamedTuple):
    """A rank's, through an evaluation."""

    ahead: int  # batches, as far as it knows
    gaps: list[bool] | None  # which parts of its latest batch are `None`, if it has had one
    working_s: float  # in the last stride
    meeting_s: float
    path: int


def _next_stride(stride: int, ranks: list[_Progress]) -> int:
    """The last rank to come has not waited, so its time is what a meeting costs."""
    wanted_s = max(_EVALUATION_MEETS_EVERY_S, 20 * min(each.meeting_s for each in ranks))
    fits = stride * wanted_s / max(1e-6, *(each.working_s for each in ranks))
    return max(1, min(int(fits), 8 * stride))


def _gaps(batch: Any) -> list[bool]:
    """A step calls the model for each part that is there."""
    found: list[bool] = []
    map_leaves(batch, lambda leaf: found.append(leaf is None))
    return found if True in found else []


def _shell(batch: Any) -> Any:
    """A copy of its containers, because a step may take its batch apart."""
    return map_leaves(batch, lambda leaf: leaf)


def paced(
    session: "Session",
    control: "SharedControl",
    feed: Feed,
    idle: Callable[[Any], None],
    at_most: int | None,
) -> Iterator[Any]:
    """The ranks meet after as many batches as take a moment. FSDP2 needs all in each pass."""
    sharding, batches = session.sharding, itertools.islice(feed.batches(), at_most)
    is_combined = isinstance(feed.source, Composite)  # any of its batches may have other gaps
    left = 0 if is_combined else min(feed.length or 0, at_most or math.inf)
    stride, working_s, meeting_s, spare, waiting = 0, 0.0, 0.0, END, END
    audit = Audit(session.ranks, feed)

    def refuse(error: ConfigurationError | None) -> None:
        if error is not None:
            if session.verb != "fit" or not session.run.iter:
                raise error
            control.fail_once_saved(error)

    while True:
        batch, waiting = next(batches, END) if waiting is END else waiting, END
        refuse(audit.first(None if batch is END else batch))
        if sharding and batch is not END:
            spare = _shell(batch)
        ahead = 0 if batch is END else int(max(1, left))
        path, started = sharding.path if sharding else 0, time.monotonic()
        gaps = None if spare is END else _gaps(spare) if is_combined else []
        own = _Progress(ahead, gaps, working_s, meeting_s, path)
        ranks: list[_Progress] = control.meet(own)
        meeting_s = time.monotonic() - started
        if len({each.path for each in ranks}) > 1:
            raise ConfigurationError(STRAYED)
        control.hold()
        if control.stopping or not (most := max(each.ahead for each in ranks)):
            refuse(audit.compare(is_last=at_most is None))
            return
        stride = _next_stride(stride, ranks)
        if sharding:
            stride, leader = min(stride, most), next(n for n, x in enumerate(ranks) if x.ahead)
            # A rank with no batch like the leader's idles on a copy of that.
            if any(each.gaps != ranks[leader].gaps for each in ranks):
                lent = spare if leader == session.ranks.rank else None
                lent = session.ranks.exchange(lent, "lending a batch")[leader]
                if gaps != ranks[leader].gaps:
                    spare, waiting, batch = lent, batch, END
        started, left = time.monotonic(), left - stride
        for index in range(stride):
            batch = next(batches, END) if index else batch
            control.served_at = time.monotonic()
            if batch is not END:
                audit.note(batch)
                yield batch
            elif sharding:
                idle(_shell(spare))
        working_s = time.monotonic() - started
