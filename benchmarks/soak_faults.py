"""What goes wrong during one fit of the soak. A subscriber's process imports this: no torch."""

import asyncio
import contextlib
import itertools
import os
import random
import re
import signal
import socket
import struct
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

import evtrain as ev

WATCHED = ev.AfterTrainIter, ev.AfterValIter, ev.AfterTrainEpoch, ev.CommandApplied
KINDS, HABITS = ("thread", "async", "process"), ("raises", "dies", "lags", "hangs")
DISK_FAULTS = "full disk", "read-only folder"
HURRY = "second Ctrl-C"
EXITS = HURRY, "SIGKILL"  # the process ends, with no account of its fit
ENDINGS = "Stop", "SIGTERM", "SIGINT", "SIGUSR1", *DISK_FAULTS, *EXITS
COMMANDS = "Pause", "Resume", "Save", "Validate"
VANISHING = "client vanishes"
FAULTS = (
    *(f"{kind} subscriber {habit}" for kind in KINDS for habit in HABITS),
    *(VANISHING, *COMMANDS, *ENDINGS),
)
MONITOR_START_S = 30

released = threading.Event()  # lets hanging threads go, once their fit has been through it


class Troublemaker(ev.Subscriber):
    """Notes each event in a file, where its own death cannot lose it, and then misbehaves."""

    def __init__(self, fault, misbehaves_at, chance):
        kind, _, habit = fault.split()
        self.fault, self.habit = fault, habit
        self.process, self.capacity = kind == "process", chance.choice([1, 8, 4096])
        # One that blocks and never returns holds the loop for good, as it is meant to.
        self.overflow = chance.choice(["spill", "drop_oldest", "block"][: 2 + (habit != "hangs")])
        self.misbehaves_at = misbehaves_at  # and at its multiples, in a count of events
        self._count, self._notes = 0, Path(f"{kind}.notes").absolute()
        self._notes.write_text("")

    def notes(self):
        """The `seq` of each event that it was given, and whether it raised."""
        lines = self._notes.read_text().splitlines()
        return [(int(seq), raised == "True") for seq, raised in map(str.split, lines)]

    def take(self, event):
        """Returns for how long to wait."""
        self._count += 1
        habit = self.habit if self._count % self.misbehaves_at == 0 else None
        with self._notes.open("a") as file:
            print(event.seq, habit in ("raises", "dies"), file=file)
        if habit == "raises":
            raise RuntimeError("The soak's subscriber raises.")
        if habit == "dies":
            if self.process:
                os.kill(os.getpid(), signal.SIGKILL)
            sys.exit("The soak's subscriber dies.")
        return {"lags": 0.003 * self.misbehaves_at, "hangs": 1e6}.get(habit, 0)


class InThread(Troublemaker):
    @ev.on(*WATCHED)
    def handle(self, event):
        released.wait(self.take(event))


class InProcess(InThread):
    pass


class OnLoop(Troublemaker):
    @ev.on(*WATCHED)
    async def handle(self, event):
        await asyncio.sleep(self.take(event))


def pick(faults, counts, chance):
    """What has not happened yet goes first, so that a short soak has everything."""
    return next((each for each in faults if not counts[each]), chance.choice(faults))


def troublemakers(counts, chance):
    makers = []
    for kind, cls in zip(KINDS, (InThread, OnLoop, InProcess), strict=True):
        fault = pick([each for each in FAULTS if each.startswith(kind)], counts, chance)
        if chance.random() < (0.4 if kind == "process" else 0.9) or not counts[fault]:
            makers.append(cls(fault, chance.randrange(1, 12) if counts[fault] else 2, chance))
    return makers


class Chaos(contextlib.ExitStack):
    """Threads that meddle with a fit between `start` and `stop`, and one that ends it."""

    def __init__(self, trainer, server, disk, ending, chance, count, is_due):
        super().__init__()
        self.tickets, self.streams, self.injected = [], [], set()
        self._trainer, self._server, self._disk, self._count = trainer, server, disk, count
        self._chance, self._ending, self._is_due = chance, ending, is_due
        self._over, self._disk_lock, self._threads = threading.Event(), threading.Lock(), []
        self._actions = [self._pause, self._save, self._validate]
        self._actions += [self._vanish] * 3 if server else []
        # Nobody would be left to mend the disk, or to say what the journal has lost.
        if disk and ending not in EXITS and chance.random() < 0.4:
            self._actions.append(self._spoil_disk_briefly)
        if ending in DISK_FAULTS and chance.random() < 0.25:
            self.enter_context(self._spoilt_disk(ending))  # the fit begins on it
            self._ending = "Stop"

    def start(self):
        for work in (self._meddle, self._meddle, self._end):
            chance = random.Random(self._chance.random())
            self._threads.append(threading.Thread(target=work, args=[chance], name="soak"))
            self._threads[-1].start()
        if self._server:  # or a short fit would be over before its monitor is up
            with contextlib.suppress(OSError), self._connect(MONITOR_START_S) as client:
                client.sendall(b"GET / HTTP/1.0\r\n\r\n")
                client.recv(1)

    def _connect(self, timeout_s):
        url = urlsplit(self._server.url)
        return socket.create_connection((url.hostname, url.port), timeout_s)

    def stop(self):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def _note(self, fault):
        self.injected.add(fault)
        self._count(fault)

    def _send(self, command):
        self._note(type(command).__name__)
        self.tickets.append(self._trainer.send(command))

    def _meddle(self, chance):
        actions = chance.sample(self._actions, len(self._actions))
        for action in itertools.cycle(actions):
            if self._over.wait(chance.expovariate(10)):
                return
            action(chance)

    def _end(self, chance):
        while not self._is_due():
            if self._over.wait(chance.expovariate(100)):
                return
        if self._ending in DISK_FAULTS:
            self.enter_context(self._spoilt_disk(self._ending))  # until the fit has returned
        elif self._ending == "Stop":
            self._send(ev.Stop())
        elif self._ending == HURRY:
            self._note(HURRY)
            for _ in range(2):
                time.sleep(chance.expovariate(50))
                os.killpg(0, signal.SIGINT)
        else:
            self._note(self._ending)
            os.killpg(0, signal.Signals[self._ending])  # loader workers too, as a scheduler does

    def _pause(self, chance):
        self._send(ev.Pause())
        time.sleep(chance.expovariate(20))
        self._send(ev.Resume())

    def _save(self, chance):
        self._send(ev.Save())

    def _validate(self, chance):
        self._send(ev.Validate())

    @contextlib.contextmanager
    def _spoilt_disk(self, fault):
        if not self._disk_lock.acquire(blocking=False):  # it is spoilt already
            yield
            return
        self._note(fault)
        try:
            with self._disk.full() if fault == "full disk" else self._disk.read_only():
                yield
        finally:
            self._disk_lock.release()

    def _spoil_disk_briefly(self, chance):
        with self._spoilt_disk(chance.choice(DISK_FAULTS)):
            time.sleep(chance.expovariate(20))

    def _vanish(self, chance):
        """A client leaves inside its request, before the answer or inside it."""
        route = chance.choice(["GET /events", "GET /events", "GET /status", "POST /commands"])
        body = ev.Save().model_dump_json() if "POST" in route else ""
        request = (
            f"{route} HTTP/1.1\r\nHost: soak\r\nAuthorization: Bearer {self._server.token}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        answer = b""
        # The monitor may not be up yet, or any more.
        with contextlib.suppress(OSError), self._connect(chance.uniform(0.01, 0.3)) as client:
            self._note(VANISHING)
            if chance.random() < 0.5:  # a reset in place of a goodbye
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.sendall(request[: chance.choice([None, None, chance.randrange(len(request))])])
            for _ in range(chance.randrange(6)):
                answer += client.recv(1 << 14)
        self.streams.append([int(seq) for seq in re.findall(rb"\nid: (\d+)\n", answer)])
