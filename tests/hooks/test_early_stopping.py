import math

import pytest
from kit import at_step, batches, echo_step, ones, quiet

import evtrain as ev


def watched(losses, **options):
    """One step and one validation an epoch."""
    return quiet(
        val_step=lambda model, batch: losses[max(0, ev.current_run().step - 1)],
        hooks=[ev.EarlyStopping(**options)],
        checkpoint=True,
        log_dir="run",
        max_epochs=len(losses),
    )


def test_patience_counts_across_a_restart_and_a_stopped_run_stays_stopped():
    losses = [1.0, 1.1, 1.2, 1.3, 0.1, 0.0]
    assert watched(losses).fit(ones(1), ones(1), max_epochs=3).status == "finished"
    for _ in range(2):
        result = watched(losses, patience=3).fit(ones(1), ones(1), resume="auto")
        assert (result.status, result.step) == ("stopped", 4)
    assert watched(losses, patience=4).fit(ones(1), ones(1), resume="auto").step == 6


@pytest.mark.parametrize(
    ("losses", "options", "step"),
    [
        ([3, 4, 2, 2, 2, 0], {"patience": 2}, 5),
        ([1, 2, 1, 9], {"patience": 1, "mode": "max"}, 3),
        ([3, 2.9, 2.8, 0], {"patience": 2, "min_delta": 0.25}, 3),
        ([3, 2.9, 2.7, 0], {"patience": 2, "min_delta": 0.25}, 4),
        ([math.nan, 1, math.nan, -math.inf, 0], {"patience": 2}, 4),
        ([2, 1, 1, 0], {"patience": 0}, 3),
    ],
)
def test_when_it_stops(losses, options, step):
    assert watched(losses, **options).fit(ones(1), ones(1)).step == step


def test_only_scheduled_validations_count_and_another_fit_has_new_patience():
    trainer = watched([1] * 9, patience=2)
    at_step(trainer, 2, lambda: [ev.send(ev.Validate()) for _ in range(3)])
    trainer.fit(ones(1), ones(1), max_epochs=1)
    for _ in range(3):
        trainer.validate(ones(1))
    assert [trainer.fit(ones(1), ones(1)).step for _ in range(2)] == [3, 5]


def test_it_watches_training_metrics_and_those_of_later_hooks():
    trainer = quiet(echo_step, hooks=[ev.EarlyStopping("train/loss_epoch", patience=2)])
    assert trainer.fit(batches(1, 2), max_epochs=9).epoch == 3
    trainer = quiet(hooks=[ev.EarlyStopping("val/f1", "max", 1)], max_epochs=9)
    trainer.hook(ev.AfterValEpoch)(lambda event, run: ev.log("f1", min(run.step, 4)))
    assert trainer.fit(ones(1), ones(1)).step == 5


def test_a_misspelt_metric_lists_the_names_and_costs_no_training():
    with pytest.raises(ev.ConfigurationError, match=r"Did you mean 'val/loss'\? Known names: .*lr"):
        watched([1, 1], monitor="val/los").fit(ones(1), ones(1))
    assert ev.load_weights("run") == {"w": -1}
    with pytest.raises(ev.ConfigurationError, match="does not validate"):
        quiet(hooks=[ev.EarlyStopping()]).fit(ones(1))


@pytest.mark.parametrize("options", [{"mode": "low"}, {"patience": -1}, {"min_delta": -1}])
def test_bad_options(options):
    with pytest.raises(ev.ConfigurationError, match=next(iter(options))):
        ev.EarlyStopping(**options)
