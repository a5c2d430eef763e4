import pytest
import torch
from kit import batches, classify, echo_step, loader, network, ones, quiet, record
from torch.utils.data import DataLoader

import evtrain as ev

UNEVEN = batches([1] * 4, [1] * 4, [6] * 2)


def test_epoch_means_weigh_batches_by_size():
    trainer = quiet(echo_step)
    metrics = trainer.fit(UNEVEN, UNEVEN).metrics
    assert (metrics["train/loss_epoch"], metrics["val/loss"], metrics["train/loss"]) == (2, 2, 6)
    assert (trainer.validate(UNEVEN), trainer.test(UNEVEN)) == ({"val/loss": 2}, {"test/loss": 2})


async def test_the_async_forms_give_the_same():
    trainer = quiet(classify, None, network())
    assert await trainer.avalidate(loader()) == trainer.validate(loader())
    assert await trainer.atest(loader()) == trainer.test(loader())
    torch.testing.assert_close(await trainer.apredict(loader()), trainer.predict(loader()))


def test_several_loaders_run_one_after_another_under_their_names():
    trainer = quiet(echo_step)
    seen = record(trainer, ev.BeforeValEpoch, ev.AfterValIter)
    named = trainer.validate({"a": batches(1, 3), "b": batches(5)})
    assert named == {"val/a/loss": 2, "val/b/loss": 5}
    assert seen[0].total_batches == 3
    assert [(event.loader, event.batch_idx) for event in seen[1:]] == [("a", 0), ("a", 1), ("b", 0)]
    listed = [DataLoader(batches(1, 3)), DataLoader(batches(5))]
    assert trainer.test(listed, limit_test_batches=1) == {"test/0/loss": 1, "test/1/loss": 5}


def test_a_val_step_needs_no_loss_and_no_gradients():
    def val_step(model, batch):
        ev.log("logged", batch.sum())
        return {"grad": torch.is_grad_enabled(), "training": model.training}

    expected = {"test/logged": 1, "test/grad": 0, "test/training": 0}
    assert quiet(None, None, val_step=val_step).test(ones(2)) == expected
    assert quiet(val_step=lambda model, batch: None).test(ones(2)) == {}


def test_a_tensor_cached_in_validation_can_be_trained_with():
    cache = {}

    def step(model, batch):
        return model(cache.setdefault("table", torch.ones(1))).mean()

    assert quiet(step).fit(ones(2), ones(1)).step == 2


def test_predict_gives_each_batchs_output_in_order():
    model, inputs = network(), loader().dataset.tensors[0]
    trainer = quiet(None, None, model)
    outputs = trainer.predict(loader())
    assert model.training
    torch.testing.assert_close(torch.cat(outputs), model.eval()(inputs))
    assert not outputs[0].requires_grad
    torch.testing.assert_close(trainer.predict([{"input": inputs}]), [model(inputs)])


def test_predict_takes_a_step_and_several_loaders():
    def step(model, batch):
        return ev.current_run().loader, batch.item()

    outputs = quiet().predict({"a": batches(1, 2), "b": batches(3)}, step)
    assert outputs == {"a": [("a", 1), ("a", 2)], "b": [("b", 3)]}


@pytest.mark.parametrize(("verb", "partial"), [("validate", {}), ("predict", [1, 2])])
def test_evaluation_can_be_stopped(verb, partial):
    def step(model, batch):
        if batch == 2:
            ev.send(ev.Stop())
        return batch.item()

    trainer = quiet(step)
    arguments = [step] if verb == "predict" else []
    assert getattr(trainer, verb)(batches(1, 2, 3), *arguments) == partial
    assert trainer.result.status == "stopped"
