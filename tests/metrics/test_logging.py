import io
import math
import threading

import numpy as np
import PIL.Image
import pytest
import torch
from kit import batches, echo_step, ones, quiet, record

import evtrain as ev


def returning(**more):
    return lambda model, batch: {"loss": echo_step(model, batch), **more}


def test_scalars_are_logged_nested_ones_flattened_and_the_rest_left():
    step = returning(
        count=3,
        flag=True,
        numpy=np.float32(0.5),
        one=torch.tensor([7]),
        deep={"er": {"x": torch.tensor(1.5)}, "weight": 4},
        logits=torch.zeros(2),
        text="hello",
        nothing=None,
    )
    trainer = quiet(step)
    seen = record(trainer, ev.AfterTrainIter)
    trainer.fit(ones(1))
    expected = {
        "loss": 1,
        "count": 3,
        "flag": 1,
        "numpy": 0.5,
        "one": 7,
        "deep/er/x": 1.5,
        "deep/weight": 4,
    }
    assert seen[0].metrics == {f"train/{name}": value for name, value in expected.items()}


def test_predictions_of_a_last_single_sample_are_no_metric():
    trainer = quiet(val_step=lambda model, batch: {"predictions": batch})
    assert trainer.test(batches([1, 2], [3])) == trainer.test(batches([3], [1, 2])) == {}


def test_on_step_on_epoch_and_weight():
    def step(model, batch):
        ev.log("both", batch.mean())
        ev.log("step_only", batch.mean(), on_epoch=False)
        ev.log("epoch_only", batch.mean(), on_step=False)
        ev.log("unweighted", batch.mean(), weight=1, on_step=False)
        ev.log("twice", 0, on_epoch=False)
        ev.log("twice", 1, on_epoch=False)
        return {"loss": model.w * 0, "weight": batch.sum()}

    trainer = quiet(step)
    seen = record(trainer, ev.AfterTrainIter, ev.AfterTrainEpoch)
    trainer.fit(batches(1, 3))
    assert seen[1].metrics == {
        "train/both": 3,
        "train/step_only": 3,
        "train/twice": 0.5,
        "train/loss": 0,
    }
    assert seen[2].metrics == {
        "train/both_epoch": 2.5,
        "train/epoch_only_epoch": 2.5,
        "train/unweighted_epoch": 2,
        "train/loss_epoch": 0,
    }


def test_what_hooks_log_lands_on_the_right_step():
    trainer = quiet(accumulate_grad_batches=2, num_sanity_val_steps=1)
    seen = record(trainer, ev.AfterTrainIter, ev.MetricsLogged)
    trainer.hook(ev.BeforeUpdate)(lambda event, run: ev.log("norm", run.model.w.grad.abs()))
    trainer.hook(ev.AfterTrainIter)(lambda event, run: event.updated and ev.log("w", run.model.w))
    trainer.hook(ev.AfterValEpoch)(lambda e, run: ev.log("double", 2 * run.metrics["val/loss"]))
    result = trainer.fit(batches(1, 3, 5, 7), ones(1))
    points = [(n, e.step, x) for e in seen for n, x in e.metrics.items() if n != "train/loss"]
    assert points == [
        ("train/norm", 1, 2),
        ("train/w", 1, -2),
        ("train/norm", 2, 6),
        ("train/w", 2, -8),
        ("val/double", 2, -16),
    ]
    assert result.metrics["train/w_epoch"] == -5
    assert trainer.validate(ones(1)) == {"val/loss": -8, "val/double": -16}


def test_what_a_hook_logs_after_an_evaluation_batch_joins_the_mean():
    trainer = quiet(echo_step)
    trainer.hook(ev.AfterTestIter)(lambda event, run: ev.log("top", run.batch.max()))
    assert trainer.test(batches([0, 1, 2], [6]))["test/top"] == 3


def test_a_long_epoch_is_summed_in_double_precision():
    trainer = quiet(val_step=lambda model, batch: torch.tensor(1.5, dtype=torch.bfloat16))
    assert trainer.test(ones(1000)) == {"test/loss": 1.5}


def test_log_outside_a_run_warns():
    with pytest.warns(UserWarning, match="outside a step"):
        ev.log("x", 1)


def logged(media):
    trainer = quiet()
    seen = record(trainer, ev.MediaLogged)
    trainer.hook(ev.BeforeUpdate)(lambda event, run: ev.log("thing", media))
    trainer.fit(ones(1))
    assert [(event.name, event.step) for event in seen] == [("train/thing", 1)]
    return seen[0]


PIXELS = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3) * 8


@pytest.mark.parametrize(
    ("data", "pixels"),
    [
        (PIXELS, PIXELS),
        (torch.tensor(PIXELS).permute(2, 0, 1) / 255, PIXELS),
        (PIXELS[::-1, :, 0], PIXELS[::-1, :, 0]),
        (torch.tensor([[[-1, 2, math.nan]] * 2]), [[0, 255, 0]] * 2),
        (torch.eye(2).bool(), [[255, 0], [0, 255]]),
    ],
)
def test_images_keep_their_pixels(data, pixels):
    np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(logged(ev.Image(data)).png)), pixels)


@pytest.mark.parametrize(
    ("values", "counts"),
    [([0, 1, 1, 4, math.nan, math.inf], (3, 1)), ([1e30] * 3, (0, 3)), ([math.nan], (0, 0))],
)
def test_histograms_count_finite_values(values, counts):
    assert logged(ev.Histogram(values, bins=2)).counts == counts


@pytest.mark.parametrize(("window", "points"), [(1, [1, 1, 6]), (2, [1, 6]), (3, [2])])
def test_what_hooks_log_after_a_batch_has_its_weight_and_one_value_a_step(window, points):
    trainer = quiet(accumulate_grad_batches=window)
    seen = record(trainer, ev.AfterTrainIter, ev.MetricsLogged)
    trainer.hook(ev.AfterTrainIter)(lambda event, run: ev.log("x", run.batch.mean()))
    assert trainer.fit(batches([1] * 4, [1] * 4, [6] * 2)).metrics["train/x_epoch"] == 2
    assert [event.metrics["train/x"] for event in seen if "train/x" in event.metrics] == points


def test_a_name_that_has_its_stage_already_still_gets_its_loader():
    def step(model, batch):
        ev.log("val/logged", batch)
        return {"val/returned": batch}

    metrics = quiet(step).validate({"a": batches(0), "b": batches(1)})
    assert metrics == {
        "val/a/logged": 0,
        "val/a/returned": 0,
        "val/b/logged": 1,
        "val/b/returned": 1,
    }


def test_a_backward_pass_on_another_thread_can_log():
    def step(model, batch):
        probe = torch.ones((), requires_grad=True)
        probe.register_hook(lambda gradient: ev.log("gradient", gradient))
        thread = threading.Thread(target=(probe * 3).backward)  # as autograd's is on CUDA
        thread.start()
        thread.join()
        return echo_step(model, batch)

    assert quiet(step).fit(ones(1)).metrics["train/gradient"] == 3
