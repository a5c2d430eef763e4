import math

import pytest
import torch
import torchmetrics as tm
from kit import Scale, at_step, batches, curve, ones, quiet, record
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


class Plain(tm.Metric):
    """With no way to join its states."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(()))
        self.add_state("records", [])

    def update(self, value):
        self.total += value.sum()
        self.records.append(value)

    def compute(self):
        return self.total * len(self.records)


def owner(metric):
    model = Scale()
    model.metric = metric
    return model


def summing(model, batch):
    model.metric.update(batch)
    ev.log("m", model.metric)
    return model.w * batch.sum()


@pytest.mark.parametrize(
    "make", [Plain, lambda: tm.RunningSum(3), lambda: tm.MinMaxMetric(tm.MeanMetric())]
)
def test_a_part_of_the_model_resumes_exactly_and_neither_saves_nor_validations_change_it(make):
    data = batches(9, 2, 3, 4, 5)
    expected = quiet(summing, model=owner(make())).fit(data).metrics
    model = owner(make())
    model.metric.persistent(True)
    options = {"log_dir": "run", "checkpoint": True, "val_every_n_steps": 2}
    quiet(summing, model=model, max_steps=3, **options).fit(data, batches(100))
    resumed = quiet(summing, model=model, **options).fit(data, batches(100), resume="auto").metrics
    own = [name for name in expected if name.startswith("train/m") and "/m/m" not in name]
    assert [resumed[name] for name in own] == [expected[name] for name in own] != []


def test_training_never_leaks_into_evaluation():
    def step(model, batch):
        model.metric.update(batch)
        if not model.training:
            ev.log("m", model.metric)
        return model.w * 0

    trainer = quiet(step, model=owner(tm.MeanMetric()), num_sanity_val_steps=0)
    assert trainer.fit(batches(1, 1), batches(100)).metrics["val/m"] == 100
    model = owner(tm.SumMetric())
    cut = quiet(summing, model=model, max_steps=2)
    cut.fit(ones(4))
    assert quiet(summing, model=model).test(batches(100))["test/m"] == 100
    cut.fit(ones(4), fast_dev_run=True)
    assert cut.fit(ones(4), max_steps=4).metrics["train/m_epoch"] == 4


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_hook_at_each_batch_may_update_and_log_it(accumulate):
    trainer, highest = quiet(accumulate_grad_batches=accumulate), tm.MaxMetric()

    @trainer.hook(ev.AfterTrainIter, ev.AfterValIter)
    def watch(event, run):
        highest.update(run.batch)
        ev.log("max", highest)

    metrics = trainer.fit(batches(1, 9, 1, 1), batches(100, 0)).metrics
    assert (metrics["train/max_epoch"], metrics["val/max"]) == (9, 100)


def test_repeated_and_skipped_windows_do_not_count():
    def twice(run, closure):
        closure(), closure(), run.apply()

    trainer = quiet(
        summing, model=owner(tm.SumMetric("disable")), update=twice, on_nonfinite="skip"
    )
    assert trainer.fit(batches(math.inf, 1, math.inf, 2)).metrics["train/m_epoch"] == 3
