"""Epochs that take less time than a save."""

import time

import pytest
from kit import ones, quiet, record

import evtrain as ev


@pytest.mark.parametrize(
    ("options", "seconds", "expected"),
    [
        ({}, 0, [*range(1, 11), 20]),
        ({}, 0.25, [*range(1, 11), 14, 18, 20]),
        ({"every_n_steps": 6}, 0, [*range(1, 11), 12, 18, 20]),
        ({"keep": 3}, 0, [*range(1, 21)]),
        ({"keep": None}, 0, [*range(1, 21)]),
        ({"monitor": "train/loss_epoch"}, 0, [*range(1, 21)]),
        ({"monitor": "train/loss_epoch", "mode": "max"}, 0, [*range(1, 11), 20]),
    ],
)
def test_only_saves_that_would_be_replaced_within_a_second_are_left_out(
    options, seconds, expected, monkeypatch
):
    trainer = quiet(checkpoint=ev.Checkpoint(**options), max_epochs=20)
    saved, now = record(trainer, ev.CheckpointSaved), [float(int(time.monotonic()))]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    trainer.hook(ev.AfterUpdate)(lambda event, run: now.insert(0, now[0] + seconds))
    trainer.fit(ones(1))
    assert [event.step for event in saved] == expected
