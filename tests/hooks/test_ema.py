import contextlib
import math

import pytest
import torch
from kit import (
    Scale,
    adam,
    assert_same_bits,
    at_step,
    batches,
    classify,
    loader,
    network,
    ones,
    plain_loop,
    quiet,
)
from torch.nn.utils import prune

import evtrain as ev

RISING = batches(-1, -1, -1)  # the weight goes 1, 2, 3


def averaged(**options):
    ema = ev.EMA(0.5)
    options = {"checkpoint": True, "log_dir": "run", "val_every_n_steps": 1, **options}
    return quiet(val_step=lambda model, batch: {"w": model.w}, hooks=[ema], **options), ema


@pytest.mark.parametrize("command", [ev.Save, ev.Stop])
def test_saved_during_validation_it_resumes_with_the_raw_weight_and_the_average(command):
    first, _ = averaged()

    @first.hook(ev.AfterValIter)
    def interrupt(event, run):
        if event.step == 2:
            ev.send(command()) if event.batch_idx == 0 else 1 / 0

    with contextlib.suppress(ZeroDivisionError):
        first.fit(RISING, RISING)
    assert first.model.w == 2
    (trainer, ema), seen = averaged(), []

    @trainer.hook(ev.BeforeTrain, ev.AfterUpdate)
    def look(event, run):
        seen.append((run.model.w.item(), ema.weights["w"].item()))

    assert trainer.fit(RISING, RISING, resume="auto").metrics["val/w"] == 2.125
    assert seen == [(2, 1.25), (3, 2.125)]


def test_evaluation_and_the_best_use_the_average():
    trainer, _ = averaged(checkpoint=ev.Checkpoint("val/w", "min"))
    trainer.fit(RISING, RISING)
    assert trainer.test(RISING) == {"test/w": 2.125}
    assert trainer.predict(batches(2)) == [4.25]
    assert (trainer.model.w, ev.load_weights("run")) == (3, {"w": 2.125})
    assert torch.load(trainer.load("best") / "model.pt") == {"w": 0.5}
    assert (trainer.model.w, trainer.test(RISING)) == (0.5, {"test/w": 0.5})


def test_it_does_not_change_training_and_matches_torchs_average():
    torch_average = torch.optim.swa_utils.AveragedModel(
        network(), multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True
    )
    torch_average.update_parameters(network())
    expected = plain_loop(network(), loader(), 2)
    trainer = quiet(classify, adam, network(), hooks=[ema := ev.EMA(0.9)], max_epochs=2)
    trainer.hook(ev.AfterUpdate)(lambda event, run: torch_average.update_parameters(run.model))
    trainer.fit(loader(), loader(8))
    assert_same_bits(trainer.model, expected)
    theirs = torch_average.module.state_dict()
    del theirs["1.num_batches_tracked"]
    torch.testing.assert_close(ema.weights, dict(theirs))


def test_a_skipped_update_is_not_averaged():
    trainer, ema = averaged(on_nonfinite="skip", val_every_n_steps=None)
    trainer.fit(batches(-1, math.nan, -1))
    assert (ema.weights["w"], ema.updates) == (1.25, 2)


def test_a_frozen_part_is_not_copied_until_it_thaws():
    model = network()
    model[0].requires_grad_(False)
    trainer, seen = quiet(classify, adam, model, hooks=[ema := ev.EMA()]), []
    at_step(trainer, 2, lambda: (seen.append("0.bias" in ema.weights), model.requires_grad_(True)))
    trainer.fit(loader())
    assert (seen, "0.bias" in ema.weights) == ([False], True)


def test_saving_does_not_begin_the_average_of_what_has_just_thawed():
    def average(checkpoint):
        model = network()
        model[0].requires_grad_(False)
        trainer = quiet(classify, adam, model, hooks=[ema := ev.EMA(0.5)], checkpoint=checkpoint)
        at_step(trainer, 2, lambda: model.requires_grad_(True))
        trainer.fit(loader())
        return ema.weights

    torch.testing.assert_close(
        average(ev.Checkpoint(every_n_steps=1)), average(False), rtol=0, atol=0
    )


def test_half_precision_weights_have_an_average_that_moves():
    model = Scale().bfloat16()
    model.w.data.fill_(1)
    trainer = quiet(model=model, hooks=[ema := ev.EMA(0.999)], checkpoint=True)
    path = trainer.fit(batches(-1)).checkpoint
    assert ema.weights["w"].item() == pytest.approx(1.001)
    assert ev.load_weights(path)["w"].dtype == torch.bfloat16


def test_warmup_forgets_the_start_sooner():
    quiet(hooks=[ema := ev.EMA(warmup=True)]).fit(batches(-1))
    assert ema.weights["w"].item() == pytest.approx(9 / 11)
    with pytest.raises(ev.ConfigurationError, match="below 1"):
        ev.EMA(1)


def test_it_follows_a_weight_that_pruning_renames_and_outlives_a_dev_run():
    trainer = quiet(classify, adam, network(), hooks=[ema := ev.EMA(0.5)], checkpoint=True)
    at_step(trainer, 2, lambda: prune.l1_unstructured(trainer.model[0], "weight", 0.5))
    saved = ev.load_weights(trainer.fit(loader(), loader(8)).checkpoint)
    assert torch.equal(saved["0.weight_orig"], ema.weights["0.weight_orig"])
    trainer.fit(loader(), fast_dev_run=True)
    assert ema.updates == 6


@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_are_loaded_between_verbs_become_the_average(assign):
    trainer = quiet(hooks=[ev.EMA(0.5)])
    trainer.fit(ones(2))
    assert [trainer.validate(ones(1))["val/loss"] for _ in range(2)] == [-1.25, -1.25]
    trainer.model.load_state_dict({"w": torch.tensor(9.0)}, assign=assign)
    assert trainer.validate(ones(1))["val/loss"] == 9
    if not assign:  # which leaves the optimizer with the old parameter
        assert trainer.fit(ones(1), ones(1), max_epochs=2).metrics["val/loss"] == 8.5
