"""What has to hold after each fit of the soak, and after each job."""

import contextlib
import gc
import itertools
import os
import threading
import time
from pathlib import Path

from soak_faults import DISK_FAULTS, WATCHED

import evtrain as ev


class Violation(Exception):
    pass


def require(holds, complaint):
    if not holds:
        raise Violation(complaint)


def rises(numbers):
    return all(a < b for a, b in itertools.pairwise(numbers))


def links(paths):
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):  # it has just gone, or is another user's
            found[path] = path.readlink()
    return found


def processes_in(folder):
    """Whatever a job starts inherits its working folder, also if it is orphaned later."""
    working = links(Path("/proc", pid, "cwd") for pid in os.listdir("/proc") if pid.isdigit())  # noqa: PTH208
    return {f"process {path.parent.name}" for path, at in working.items() if at == folder}


def resources():
    """This process's threads, files and descendants, and children that nobody has waited for."""
    gc.collect()
    held = processes_in(Path.cwd())
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            held |= {f"process {pid}" for pid in (task / "children").read_text().split()}
    held |= {f"thread {each.name} ({each.ident})" for each in threading.enumerate()}
    files = links([*Path("/proc/self/fd").iterdir()])
    return held | {f"file handle {path.name} ({target})" for path, target in files.items()}


def check_released(leaked, patience_s):
    deadline = time.monotonic() + patience_s
    while left := leaked():
        require(time.monotonic() < deadline, f"Leaked: {', '.join(sorted(left))}.")
        time.sleep(0.02)


def check_ending(error, injected):
    """`error` is what the fit raised, if anything."""
    if isinstance(error, ev.CheckpointError | ev.ConfigurationError) and injected & {*DISK_FAULTS}:
        causes = "No space left on device", "Read-only file system"
        require(any(cause in str(error) for cause in causes), f"The cause is not named: {error!r}")
        return
    due = {"SIGINT": KeyboardInterrupt(), "SIGTERM": SystemExit(143), "SIGUSR1": SystemExit(138)}
    expected = next((each for name, each in due.items() if name in injected), None)
    require(repr(error) == repr(expected), f"The fit raised {error!r}, and not {expected!r}.")


def check_chaos(chaos):
    unanswered = [ticket.command for ticket in chaos.tickets if not ticket.done()]
    require(not unanswered, f"Commands were never answered: {unanswered}.")
    require(all(map(rises, chaos.streams)), "A monitor client got events out of order.")


def check_subscriber(subscriber, stats, published):
    """`published` is every `seq` that it listens to, as a hook saw them."""
    notes, handled = subscriber.notes(), stats.delivered + stats.failed
    got, about = [seq for seq, _ in notes], f"{subscriber.fault}, {subscriber.overflow}, {stats}"
    require(rises(got), f"Events came out of order or twice: {about}.")
    require(
        handled + stats.dropped == len(published)
        # Of an abandoned one's events, those that it never answered for count as dropped.
        and (len(got) >= handled if stats.abandoned else len(got) == handled)
        and stats.failed == sum(raised for _, raised in notes[:handled]),
        f"The counts do not add up: {len(published)} published, {len(got)} seen, {about}.",
    )
    if subscriber.overflow != "drop_oldest":
        is_whole = got == (published[: len(got)] if stats.abandoned else published)
        require(is_whole, f"Events are missing: {about}.")


def check_journal_of_fit(log_dir, stats, published):
    """Returns the steps that it lacks, which only a reported failure may cause, at its end."""
    recorded = [*ev.replay(log_dir, *WATCHED, since=published[0].seq - 1)] if published else []
    is_whole = recorded == (published[: len(recorded)] if stats.error else published)
    require(is_whole, f"The journal differs from the {len(published)} events published: {stats}.")
    return {event.step for event in published[len(recorded) :]}


def check_journal_of_job(log_dir, last_step, excused):
    steps = [event.step for event in ev.replay(log_dir, ev.AfterTrainIter) if event.updated]
    require(rises(steps), "The journal has steps out of order or twice.")
    missing = {*range(1, last_step + 1)} - {*steps}
    require(missing <= excused, f"The journal lacks the steps {sorted(missing - excused)}.")
    return len(missing)
