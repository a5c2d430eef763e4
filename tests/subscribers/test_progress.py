import contextlib
import io
import os
import re
import subprocess
import termios

import pyte
import pytest
import torch
from kit import at_step, batches, echo_step, ones, quiet, script
from tqdm import tqdm

import evtrain as ev

ADVICE = r"(.* (took|computed|lagged) .*\n)*"  # which a busy machine can bring on


class Spied(ev.ProgressBar):
    """Keeps every bar that it makes, with its moves."""

    class Bar(tqdm):
        monitor_interval = 0

        def update(self, n=1):
            self.moves.append(n)
            super().update(n)

    def __init__(self, refresh_rate=None):
        super().__init__(refresh_rate)
        self.bars = {"train": [], "val": [], "test": []}

    def make(self, kind):
        bar = self.Bar(file=io.StringIO())
        bar.moves = []
        self.bars[kind].append(bar)
        return bar

    def init_train_tqdm(self):
        return self.make("train")

    def init_validation_tqdm(self):
        return self.make("val")

    def init_test_tqdm(self):
        return self.make("test")

    def moves(self, kind):
        return [move for bar in self.bars[kind] for move in bar.moves]

    def ends(self, kind):
        return [(bar.n, bar.total) for bar in self.bars[kind]]


def spied(refresh_rate=None, **options):
    bar = Spied(refresh_rate)
    return quiet(subscribers=[bar], **{"num_sanity_val_steps": 0, **options}), bar


class Unsized:
    def __iter__(self):
        return iter(ones(3))


class Overstated(Unsized):
    def __len__(self):
        return 10


@pytest.mark.parametrize(
    ("setting", "colab", "rate"),
    [(None, False, 1), (None, True, 20), (5, True, 5), (0, False, None), (False, True, None)],
)
def test_the_setting_decides_on_the_default_bar(setting, colab, rate, monkeypatch, capsys):
    if colab:
        monkeypatch.setenv("COLAB_GPU", "1")
    trainer = quiet(progress_bar_refresh_rate=setting)
    result = trainer.fit(ones(1))
    assert (trainer.progress_bar and trainer.progress_bar.refresh_rate) == rate
    assert ("ProgressBar" in result.subscribers) == bool(capsys.readouterr().err) == bool(rate)


@pytest.mark.parametrize("setting", [0, 7])
def test_a_bar_that_is_passed_wins(setting):
    trainer, bar = spied(3, progress_bar_refresh_rate=setting)
    assert list(trainer.fit(ones(4)).subscribers) == ["MessageHub", "Spied"]
    assert (trainer.progress_bar, bar.moves("train")) == (bar, [3, 1])


def test_totals():
    trainer, bar = spied(max_epochs=2)
    assert (bar.total_train_batches, bar.total_val_batches, bar.total_test_batches) == (0, 0, 0)
    trainer.fit(ones(4), {"a": ones(2), "b": ones(3)})
    trainer.test({"a": ones(1), "b": ones(6)})
    assert (bar.total_train_batches, bar.total_val_batches, bar.total_test_batches) == (4, 5, 7)
    assert [bar.ends(kind) for kind in bar.bars] == [[(9, 9)] * 2, [(5, 5)] * 2, [(7, 7)]]


def test_fast_dev_run_is_two_of_two():
    trainer, bar = spied(fast_dev_run=True, num_sanity_val_steps=2)
    trainer.fit(ones(4), ones(4))
    assert (bar.ends("train"), bar.ends("val")) == ([(2, 2)], [(1, 1)])


@pytest.mark.parametrize(("limit", "ends"), [(5, [(2, 2), (5, 5)]), (0, [])])
def test_sanity_has_its_own_total(limit, ends):
    trainer, bar = spied(num_sanity_val_steps=2, limit_val_batches=limit)
    trainer.fit(ones(1), ones(9))
    assert (bar.ends("val"), bar.ends("train")) == (ends, [(1 + limit, 1 + limit)])


@pytest.mark.parametrize(
    ("train", "val", "rate", "main_moves", "val_moves"),
    [
        (2, 3, 1, [1, 1, 1, 1, 1], [1, 1, 1]),
        (0, 0, 3, [], []),
        (1, 0, 3, [1], []),
        (1, 1, 3, [2], [1]),
        (5, 0, 3, [3, 2], []),
        (5, 2, 3, [3, 3, 1], [2]),
        (5, 2, 6, [6, 1], [2]),
    ],
)
def test_bars_move_by_the_refresh_rate(train, val, rate, main_moves, val_moves):
    trainer, bar = spied(rate, limit_train_batches=train, limit_val_batches=val)
    trainer.fit(ones(9), ones(9))
    assert (bar.moves("train"), bar.moves("val")) == (main_moves, val_moves)


def test_the_test_bar_moves_likewise():
    trainer, bar = spied(3)
    trainer.test(ones(5))
    assert bar.moves("test") == [3, 2]


@pytest.mark.parametrize("data", [Unsized(), Overstated()])
def test_bars_end_at_their_total_whatever_the_length_said(data):
    trainer, bar = spied()
    trainer.fit(data, data)
    assert (bar.ends("train"), bar.ends("val")) == ([(6, 6)], [(3, 3)])


def test_a_stopped_bar_shows_where_and_the_next_goes_on_from_there():
    trainer, bar = spied()
    at_step(trainer, 25, lambda: ev.send(ev.Stop()))
    trainer.fit(ones(100))
    trainer.fit(ones(100))
    assert bar.ends("train") == [(25, 100), (100, 100)]
    assert " 25/100 " in bar.bars["train"][1].fp.getvalue()
    assert len(bar.bars["train"][1].moves) == 75


def test_a_pipe_gets_timed_lines_of_plain_numbers(capsys):
    def step(model, batch):
        ev.log("foo", torch.tensor(0.123), prog_bar=True)
        ev.log("bar", {"baz": torch.tensor([1])}, prog_bar=True)
        ev.log("mean", batch, on_step=False, prog_bar=True)
        ev.log("hidden", 1)
        return echo_step(model, batch)

    trainer = quiet(step, val_step=echo_step, progress_bar_refresh_rate=1, max_epochs=2)
    trainer.fit(batches(1, 2), batches(5))
    err = capsys.readouterr().err
    shown = r"foo=0\.123, bar/baz=1, loss=2, val/loss=5, mean_epoch=1\.5"
    line = rf"\d\d:\d\d:\d\d Epoch \d: 100% 3/3 \[[^\r\x1b]*?, {shown}\]\n"
    assert re.fullmatch(rf"({line}){{2}}.* samples/s\nTime: .*\n{ADVICE}", err)


def test_a_notebook_gets_no_escapes():
    notebook = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    with contextlib.redirect_stderr(notebook):
        quiet(progress_bar_refresh_rate=1).fit(ones(2), ones(2))
    assert "\x1b" not in notebook.getvalue()
    assert re.fullmatch(
        rf"Epoch 0: 100%.* 4/4 .*\n.* steps/s.*\nTime: .*\n{ADVICE}",
        notebook.getvalue().split("\r")[-1],
    )


def test_prints_and_log_lines_do_not_garble_a_terminal():
    program = script("""
        import asyncio, logging, sys
        from kit import *

        logging.basicConfig(format="%(message)s")
        trainer = loud(max_epochs=2, num_sanity_val_steps=0)

        @trainer.hook(ev.AfterTrainIter, ev.AfterValIter, ev.BeforeTrainEpoch)
        def talk(event, run):
            asyncio.run(trainer.flush())  # the bars are on the screen
            if run.stage == "val":
                logging.warning("logged in validation")
            elif event.type == "after_train_iter":
                print("printed", end=" ")
                print("at", run.step)

        trainer.fit(ones(2), ones(1))
        print(sys.stdout is sys.__stdout__, logging.root.handlers[0].stream is sys.__stderr__)
    """)
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    screen = pyte.Screen(100, 24)
    terminal = pyte.ByteStream(screen)
    with (
        subprocess.Popen(**program, stdout=theirs, stderr=theirs),
        os.fdopen(ours, "rb", 0) as output,
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while data := output.read(4096):
                terminal.feed(data)
    bar = r"100%\|█+\| 3/3 \[[^\]]*\]"
    lines = [re.sub(bar, "BAR", line.rstrip()) for line in screen.display if line.strip()]
    assert re.match(r"[\d.]+ s: .*/sTime: ", "".join(lines[8:-1]))
    assert lines[:8] + lines[-1:] == [
        *["printed at 1", "printed at 2", "logged in validation", "Epoch 0: BAR"],
        *["printed at 3", "printed at 4", "logged in validation", "Epoch 1: BAR"],
        "True True",
    ]


def test_speed_comes_from_the_events_times_and_not_their_arrival(capsys):
    bar = ev.ProgressBar()
    bar.before_train_epoch(ev.BeforeTrainEpoch(time=1000, total_batches=2))
    for now in (1004, 1008):
        bar.after_train_iter(ev.AfterTrainIter(time=now))
    bar.after_train_epoch(ev.AfterTrainEpoch(time=1008))
    assert "2/2 [00:08<00:00,  4.00s/it" in capsys.readouterr().err
