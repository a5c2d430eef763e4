import pytest
import torch
import torchmetrics as tm
from kit import at_step, batches, curve, quiet, record
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score, MulticlassRecall

import evtrain as ev

GENERATOR = torch.Generator().manual_seed(0)


def pairs(*sizes):
    return [torch.randint(3, (2, size), generator=GENERATOR) for size in sizes]


TRAIN, VAL, OTHER = pairs(9, 4, 7, 12), pairs(5, 8), pairs(6, 3)


def collection():  # whose members share their state
    return tm.MetricCollection({"f1": MulticlassF1Score(3), "recall": MulticlassRecall(3)})


def stepper(metric, calls=False, dtype=torch.int64):
    def step(model, batch):
        (metric if calls else metric.update)(*batch.to(dtype))
        ev.log("score", metric)
        return model.w * 0

    return step


def over(metric, data, dtype=torch.int64):
    return metric(*torch.cat(data, 1).to(dtype))


@pytest.mark.parametrize("every_n_steps", [None, 1, 3])
def test_one_object_serves_training_and_validation_and_is_reset_each_epoch(every_n_steps):
    trainer = quiet(stepper(collection()), max_epochs=2, val_every_n_steps=every_n_steps)
    epochs = record(trainer, ev.AfterTrainEpoch)
    metrics = trainer.fit(TRAIN, {"a": VAL, "b": OTHER}).metrics
    for name, data in (("val/a/score", VAL), ("val/b/score", OTHER)):
        for key, value in over(collection(), data).items():
            assert metrics[f"{name}/{key}"] == value
    expected = over(collection(), TRAIN)["recall"]
    assert [event.metrics["train/score/recall_epoch"] for event in epochs] == [expected] * 2
    assert "train/score/recall" not in metrics


def test_calling_it_also_gives_a_value_for_each_step():
    result = quiet(stepper(MulticlassF1Score(3), calls=True), logger=True).fit(TRAIN)
    each = [over(MulticlassF1Score(3), [batch]) for batch in TRAIN]
    assert [value for _, value in curve(result.log_dir, "train/score")] == each
    assert result.metrics["train/score_epoch"] == over(MulticlassF1Score(3), TRAIN)


def test_a_step_may_return_it_and_a_vector_is_flattened():
    recall = MulticlassRecall(3, average=None)

    def step(model, batch):
        recall.update(*batch)
        return {"recall": recall}

    expected = over(MulticlassRecall(3, average=None), VAL).tolist()
    assert quiet(step).test(VAL) == {f"test/recall/{n}": x for n, x in enumerate(expected)}


def test_a_hook_may_log_it_at_the_end():
    total = tm.SumMetric()
    trainer = quiet(val_step=lambda model, batch: total.update(batch))
    trainer.hook(ev.AfterValEpoch)(lambda event, run: ev.log("total", total))
    assert [trainer.validate(batches(1, 2)) for _ in range(2)] == [{"val/total": 3}] * 2


def test_a_matrix_is_refused():
    matrix = tm.classification.MulticlassConfusionMatrix(3)
    with pytest.raises(ev.ConfigurationError, match=r"val/score .* shape \(3, 3\)"):
        quiet(stepper(matrix)).validate(VAL)


def test_a_stopped_validation_leaves_nothing_behind():
    trainer = quiet(stepper(MulticlassAccuracy(3)))
    stop = trainer.hook(ev.AfterValIter)(lambda event, run: ev.send(ev.Stop()))
    trainer.validate(OTHER)
    trainer.remove(stop)
    assert trainer.validate(VAL)["val/score"] == over(MulticlassAccuracy(3), VAL)


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save")
@pytest.mark.parametrize("stops", [[1], [1, 3], [4], ["validation"]], ids=str)
@pytest.mark.parametrize("make", [collection, tm.PearsonCorrCoef, tm.SpearmanCorrCoef])
def test_a_resumed_epoch_counts_its_earlier_batches(make, stops):
    dtype = torch.int64 if make is collection else torch.float32

    def fit(folder, stop=None):
        trainer = quiet(stepper(make(), dtype=dtype), log_dir=folder, checkpoint=True)
        at_step(trainer, stop, lambda: ev.send(ev.Stop()))
        if stop == "validation":
            trainer.hook(ev.AfterValIter)(lambda e, run: not e.sanity and ev.send(ev.Save()))
            trainer.hook(ev.AfterValEpoch)(lambda e, run: not e.sanity and ev.send(ev.Stop()))
        return dict(trainer.fit(TRAIN, VAL, resume="auto").metrics)

    for stop in stops:
        fit("broken", stop)
    assert fit("broken") == pytest.approx(fit("whole"), rel=1e-5)
