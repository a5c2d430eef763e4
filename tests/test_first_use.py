"""What people try first, out of habits from other trainers."""

import json
from pathlib import Path

import pytest
from kit import ones, quiet

import evtrain as ev


def test_the_metrics_of_every_verb_go_into_json():
    trainer = quiet()
    assert json.loads(json.dumps(trainer.fit(ones(2), ones(1)).metrics))["val/loss"] == -2
    assert json.dumps(trainer.test(ones(1))) == '{"test/loss": -2.0}'


@pytest.mark.parametrize("logger", [ev.CSVLogger(), [ev.CSVLogger()]])
def test_a_tracker_passed_as_the_logger_is_told_where_it_goes(logger):
    with pytest.raises(ev.ConfigurationError, match="subscribers="):
        quiet(logger=logger)


@pytest.mark.parametrize(
    "make",
    [
        lambda url: {"log_dir": url},
        lambda url: {"default_root_dir": url},
        lambda url: {"logger": ev.TensorBoardLogger(url)},
        lambda url: {"subscribers": [ev.CSVLogger(url)]},
        lambda url: {"hooks": [ev.Profiler(skip=0, directory=url)]},
    ],
    ids=["log_dir", "default_root_dir", "TensorBoard", "CSV", "profiler"],
)
def test_a_url_does_not_become_a_local_folder(make):
    with pytest.raises(ev.ConfigurationError, match="need a local folder"):
        quiet(**make("memory://bucket/job")).fit(ones(1))
    assert [*Path().iterdir()] == []
