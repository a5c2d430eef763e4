"""A TensorBoard event file, written a batch of records at a time."""

import functools
import os
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from evtrain.files import AppendFile

_MAX_TEMPLATES = 64
_pack_length, _pack_crc = struct.Struct("<Q").pack, struct.Struct("<I").pack


def _masked_crc(data: bytes) -> bytes:
    # TensorBoard's RecordWriter has this checksum as a Python loop, 20 µs for a step's record.
    crc = google_crc32c.value(data)
    return _pack_crc((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.lru_cache(256)
def _header(size: int) -> bytes:
    return _pack_length(size) + _masked_crc(_pack_length(size))


class EventFile(AppendFile):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Readers go through a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        super().__init__(folder / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.getpid()}")
        self._templates: dict[tuple[str, ...], tuple[Any, list[Any]]] = {}
        self.add(0, file_version="brain.Event:2")

    def may_restart(self, names: Iterable[str]) -> bool:
        """Whether these scalars begin a log or rewrite one. New names only add to a log."""
        older = [path for path in self.path.parent.glob("*tfevents*") if path != self.path]
        tags = [Summary.Value(tag=name).SerializeToString() for name in names]
        return not older or any(tag in data for data in map(Path.read_bytes, older) for tag in tags)

    def start_at(self, step: int) -> None:
        """Have readers drop what the folder's older files hold from `step` on."""
        self.add(step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, wall_time: float | None = None, **content: Any) -> None:
        self._add_record(Event(step=step, wall_time=wall_time or time.time(), **content))

    def add_scalars(self, step: int, wall_time: float, scalars: Mapping[str, float]) -> None:
        """One record for all of `scalars`. The message is reused while the names stay the same."""
        names = tuple(scalars)
        if (template := self._templates.get(names)) is None:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            event = Event()
            slots = [event.summary.value.add(tag=name) for name in names]
            template = self._templates[names] = event, slots
        event, slots = template
        event.step, event.wall_time = step, wall_time
        for slot, value in zip(slots, scalars.values(), strict=True):
            slot.simple_value = value
        self._add_record(event)

    def _add_record(self, event: Any) -> None:
        data = event.SerializeToString()
        self.append(_header(len(data)) + data + _masked_crc(data))
