"""A disk that fills or turns read-only leaves no litter and no half of a file."""

import contextlib
import resource
from pathlib import Path

import pytest
from kit import at_step, files_in, ones, quiet

import evtrain as ev


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_fit_that_is_refused_leaves_no_probe():
    with full_disk(), pytest.raises(ev.CheckpointError, match="File too large"):
        quiet(checkpoint=True, log_dir="run").fit(ones(1))
    assert files_in("run/checkpoints") == {}


def test_a_monitor_that_cannot_write_its_address_leaves_no_part_of_it():
    trainer = quiet(journal=True, log_dir="run", subscribers=[ev.MonitorServer()])
    with full_disk():
        result = trainer.fit(ones(1))
    assert "File too large" in result.subscribers["MonitorServer"].error
    assert [*Path("run").glob("*monitor*")] == []


def test_a_monitor_that_cannot_remove_its_address_ends_quietly():
    trainer = quiet(journal=True, log_dir="run", subscribers=[ev.MonitorServer()])
    address = Path("run/monitor.json")
    at_step(trainer, 1, lambda: (address.unlink(), address.mkdir()))  # not even root unlinks it
    assert trainer.fit(ones(1)).subscribers["MonitorServer"].error is None


def test_a_fit_on_a_full_disk_keeps_the_hyperparameters_that_were_written():
    def fit():
        return quiet(logger=True, log_dir="run", hparams={"width": 8}).fit(ones(1))

    fit()
    with full_disk():
        assert "File too large" in fit().subscribers["TensorBoardLogger"].error
    assert Path("run/hparams.yaml").read_text() == "width: 8\n"
