"""A short soak, and for each of its checks a planted fault that it has to find."""

import importlib
import os
import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
from kit import ROOT, ones, quiet

import evtrain as ev
from evtrain.bus.mailbox import Mailbox
from evtrain.files import AppendFile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")


def test_a_short_soak_has_every_fault_and_passes():
    arguments = "--seconds=0", "--seed=1", "--steps=70"
    command = sys.executable, ROOT / "benchmarks/soak.py", *arguments
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "All checks held" in done.stdout
    if "Left out" in done.stdout:
        pytest.skip(done.stdout.splitlines()[0])


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("soak")


def around(owner, name, wrapper):
    def plant(monkeypatch):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))

    return plant


def after_fit(action):
    """Only in the run with faults, which is the one that validates."""

    def fit(original, trainer, *data, **options):
        result = original(trainer, *data, **options)
        return action(trainer) if data[1:] else result

    return around(ev.Trainer, "fit", fit)


def in_mailbox(change):
    def put(original, mailbox, events):
        is_ours = mailbox.subscription.name == "InThread"
        original(mailbox, change(events) if is_ours else events)

    return around(Mailbox, "put", put)


def start_thread(trainer):
    threading.Thread(target=threading.Event().wait, name="forgotten", daemon=True).start()


def start_process(trainer):
    os.posix_spawnp("sleep", ["sleep", "600"], os.environ)


def raise_in_a_thread(trainer):
    (thread := threading.Thread(target=lambda: 1 / 0)).start()
    thread.join()


def skip_a_line(append, file, data):
    if b'"after_train_iter"' not in data or b'"step":2,' not in data:
        append(file, data)


def nudge_a_weight(trainer):
    trainer.model[0].bias.data[0] += 1e-6


PLANTED = {
    "Deadlock": after_fit(lambda trainer: threading.Event().wait()),
    "Leaked: .*thread forgotten": after_fit(start_thread),
    r"Leaked: .*process \d": after_fit(start_process),
    r"Leaked: .*file handle \d+ .*zero": after_fit(lambda _: os.open("/dev/zero", os.O_RDONLY)),
    "The fit raised ZeroDivisionError": after_fit(lambda trainer: 1 / 0),
    "An exception went unhandled": after_fit(raise_in_a_thread),
    "The job's exit status is 3": after_fit(lambda trainer: os._exit(3)),
    "The counts do not add up": in_mailbox(lambda events: events[1:]),
    "Events came out of order or twice": in_mailbox(lambda events: events * 2),
    "The journal differs": around(AppendFile, "append", skip_a_line),
    "The final weights differ": after_fit(nudge_a_weight),
}


@pytest.mark.parametrize("complaint", PLANTED)
def test_a_planted_fault_is_found(complaint, soak, monkeypatch, tmp_path):
    checks = soak.checks
    patience = 2 if complaint == "Deadlock" else 60
    # With this seed the first fit is a plain `fit`, with nothing that is slow to start or end.
    options = soak.parse(["--steps=3", f"--patience={patience}", "--seed=54"])
    victim = soak.Soak(tmp_path.resolve(), None, options)
    victim.counts.update({*soak.FAULTS} - {"thread subscriber raises"})
    if complaint.startswith("Leaked"):
        monkeypatch.setattr(checks, "check_released", partial(at_once, checks.check_released))
    PLANTED[complaint](monkeypatch)
    with pytest.raises(checks.Violation, match=complaint):
        victim.run_job(0)


def at_once(check_released, leaked, patience_s):
    check_released(leaked, 0)


def test_the_checks_that_need_timing_to_plant_fail_too(soak):
    checks, trainer = soak.checks, quiet(journal=True, log_dir="run")
    trainer.fit(ones(2))
    with pytest.raises(checks.Violation, match=r"The journal lacks the steps \[4\]"):
        checks.check_journal_of_job("run", 4, excused={3})
    with pytest.raises(checks.Violation, match="raised None, and not SystemExit"):
        checks.check_ending(None, {"SIGTERM"})
    with pytest.raises(checks.Violation, match="The cause is not named"):
        checks.check_ending(ev.CheckpointError("Failed."), {"full disk"})
    with pytest.raises(checks.Violation, match="never answered"):
        checks.check_chaos(SimpleNamespace(tickets=[quiet().send(ev.Save())]))
    with pytest.raises(checks.Violation, match="client got events out of order"):
        checks.check_chaos(SimpleNamespace(tickets=[], streams=[[1, 3, 3]]))
    spilling = SimpleNamespace(notes=lambda: [(2, False)], fault="", overflow="spill")
    with pytest.raises(checks.Violation, match="Events are missing"):
        checks.check_subscriber(spilling, ev.SubscriberStats(delivered=1, dropped=1), [1, 2])
