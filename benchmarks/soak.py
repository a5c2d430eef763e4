"""Trains through random faults, and checks that nothing hangs, leaks, is lost or is changed."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import soak_checks as checks
from soak_disk import Disk
from soak_faults import DISK_FAULTS, FAULTS


class Soak:
    """Runs one job after another, each in a process that it starts again after a kill."""

    def __init__(self, root, disk, options):
        self.counts = Counter()
        self.faults = [each for each in FAULTS if disk or each not in DISK_FAULTS]
        self._root, self._disk, self._options = root, disk, options
        self._next_fit = 0
        self._excused = set()  # steps that the journal has reported it could not write

    def run(self):
        """Until the time is up and every fault has happened."""
        deadline = time.monotonic() + self._options.seconds
        for number in itertools.count():
            self.run_job(number)
            if time.monotonic() >= deadline and all(map(self.counts.get, self.faults)):
                return

    def run_job(self, number):
        from soak_job import Job  # torch starts threads, which the disk's namespace does not allow

        scratch, folder = self._root / f"scratch-{number}", self._root / "disk" / f"job-{number}"
        scratch.mkdir(), folder.mkdir(parents=True)
        options = self._options
        seed = f"{options.seed}/{number}"
        job = Job(seed, options.steps, scratch, folder, self._disk, options.patience, self.counts)
        self._excused, weights = set(), None
        try:
            quiet = self._watch(job, Job.train_quietly)
            while weights is None:
                weights = self._watch(job, Job.train_through_faults, self._next_fit)
            checks.require(weights == quiet, "The final weights differ from a quiet run's.")
            lost = checks.check_journal_of_job(job.log_dir, job.steps, self._excused)
        except checks.Violation as violation:
            log = (scratch / "log").read_text().rpartition("\n== ")[2]  # the last fit's
            violation.add_note(f"{log}\nJob {number} of seed {options.seed} failed the soak.")
            raise
        self.counts.update({"jobs": 1, "steps not in a journal, and reported": lost})
        shutil.rmtree(scratch), shutil.rmtree(folder)

    def _watch(self, job, work, *arguments):
        """The final weights' digest, or `None` if the process was ended on purpose."""
        context, kills = multiprocessing.get_context("fork"), self.counts["SIGKILL"]
        line, theirs = context.Pipe(duplex=False)
        process = context.Process(target=job.live, args=(work, theirs, *arguments))
        process.start()
        theirs.close()
        try:
            weights = self._listen(line, process)
            process.join(max(job.patience_s, 30))
            code, due = process.exitcode, 0 if kills == self.counts["SIGKILL"] else -signal.SIGKILL
            checks.require(code == due, f"The job's exit status is {code}, and not {due}.")
            checks.check_released(lambda: checks.processes_in(job.scratch), job.patience_s)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
            line.close()
        return weights

    def _listen(self, line, process):
        # A fit that makes no progress still has its meddlers report, so only a new fit counts.
        allowed_s = 2 * self._options.patience
        deadline = time.monotonic() + allowed_s
        while time.monotonic() < deadline and line.poll(deadline - time.monotonic()):
            try:
                message = line.recv()
            except EOFError:
                return None
            match message:
                case "fit", number:
                    self._next_fit, deadline = number + 1, time.monotonic() + allowed_s
                case "count", what, times:
                    self.counts[what] += times
                case "excused", steps:
                    self._excused |= steps
                case "violation", complaint:
                    raise checks.Violation(complaint)
                case "weights", digest:
                    return digest
        os.killpg(process.pid, signal.SIGABRT)  # it and its workers log each thread's stack
        process.join()
        raise checks.Violation(f"Deadlock: a fit has not ended in {allowed_s:g} s.")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="the last job is finished")
    parser.add_argument("--seed", type=int, default=0, help="of the draws; timing varies")
    parser.add_argument("--steps", type=int, default=600, help="of each job")
    parser.add_argument("--patience", type=float, default=60, help="seconds, before a verdict")
    return parser.parse_args(arguments)


def main():
    options, began = parse(), time.monotonic()
    with contextlib.ExitStack() as scope:
        root = Path(scope.enter_context(tempfile.TemporaryDirectory())).resolve()
        (root / "disk").mkdir()
        try:
            disk = scope.enter_context(Disk(root / "disk"))
        except OSError as error:
            disk = None
            print(f"Left out: {' and '.join(DISK_FAULTS)}. No tmpfs can be mounted: {error}.")
        soak = Soak(root, disk, options)
        try:
            soak.run()
        except checks.Violation as violation:
            sys.exit(f"{violation.__notes__[0]} {violation}")
    for what in [*soak.faults, *sorted(soak.counts.keys() - soak.faults)]:
        print(f"{soak.counts[what]:>9,}  {what}")
    print(f"All checks held for {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
