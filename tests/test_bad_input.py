"""Each mistake gets an error that names the cause and the fix, as early as it can be known."""

import re
import typing
from functools import partial
from pathlib import Path

import pytest
import torch
from kit import Scale, dataset, linear_step, loader, loud, ones, quiet, record, sgd
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import evtrain as ev


def refused(text):
    return pytest.raises(ev.ConfigurationError, match=re.escape(text))


def generator(event):
    yield


async def coroutine(first, second):
    pass


cycle = {}
cycle["self"] = cycle


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"max_epoch": 3}, "Did you mean 'max_epochs'?"),
        ({"max_epochs": -1}, "max_epochs=-1: Input should be greater than or equal to 0"),
        ({"accumulate_grad_batches": 0}, "accumulate_grad_batches=0"),
        ({"limit_val_batches": 1.5}, "limit_val_batches=1.5"),
        ({"precision": "fp8"}, "'fp32', 'bf16' or 'fp16'"),
        ({"on_nonfinite": "ignore"}, "'stop' or 'skip'"),
        ({"max_time": "soon"}, "max_time='soon'"),
        ({"gradient_clip_val": float("nan")}, "gradient_clip_val=nan"),
        ({"model": Scale}, "nn.Module instance"),
        ({"optimizer": dict}, "lambda model:"),
        ({"optimizer": {0: sgd}}, "names must be text"),
        ({"optimizer": [sgd]}, "mapping of them by name"),
        ({"optimizer": lambda: None}, "is called with (model)"),
        ({"step": lambda batch: None}, "is called with (model, batch)"),
        ({"val_step": coroutine}, "cannot be `async def`"),
        ({"update": lambda run: None}, "is called with (run, closure)"),
        ({"scheduler": lambda optimizer: None}, "is called with (optimizer, run)"),
        (
            {"optimizer": {"a": sgd, "b": sgd}, "scheduler": partial(StepLR, step_size=1)},
            "name of its optimizer",
        ),
        ({"scheduler": StepLR}, "StepLR: missing a required argument: 'step_size'"),
        ({"scheduler": ReduceLROnPlateau(sgd(Scale()))}, 'monitor="val/loss"'),
        ({"subscribers": [print]}, "@trainer.on"),
        ({"subscribers": ev.ProgressBar()}, "must be a list"),
        ({"subscribers": [ev.Subscriber()]}, "handles no event"),
        ({"subscribers": [ev.ProgressBar(), ev.ProgressBar()]}, "one ProgressBar"),
        ({"hooks": [ev.MessageHub()]}, "`subscribers=`"),
        ({"logger": "tensorboard"}, "True, False or an ev.TensorBoardLogger"),
        ({"logger": ev.TensorBoardLogger("a"), "log_dir": "b"}, "only one of them"),
        ({"hparams": [1]}, "hparams must be a mapping"),
        ({"hparams": cycle}, "contains itself"),
    ],
)
def test_refused_by_the_constructor(options, text):
    with refused(text):
        loud(**options)


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda t: t.on(print), "Name the events in brackets"),
        (lambda t: t.on(), "Name the events in brackets"),
        (lambda t: t.on("after_run"), "Expected an event class"),
        (lambda t: t.on(ev.AfterRun)(lambda: None), "is called with (event)"),
        (lambda t: t.on(ev.AfterRun)(lambda event, run: None), "is called with (event)"),
        (lambda t: t.on(ev.AfterRun)(generator), "Remove its `yield`"),
        (lambda t: t.on(ev.AfterRun, overflow="drop")(print), "drop_oldest"),
        (lambda t: t.on(ev.AfterRun, capacity=0)(print), "capacity"),
        (lambda t: t.on(ev.AfterRun, every_n_steps=2), "per-step events only"),
        (lambda t: t.on(ev.AfterUpdate, every_n_steps=0), "1 or more"),
        (lambda t: t.hook(ev.AfterRun)(lambda event: None), "is called with (event, run)"),
        (lambda t: t.hook(ev.AfterRun)(coroutine), "cannot be `async def`"),
        (lambda t: t.hook(ev.CheckpointSaved)(print), "would never be called"),
        (lambda t: t.send(ev.Stop), "such as `ev.Stop()`"),
        (lambda t: t.publish(ev.AfterRun()), "your own ev.Event subclass"),
        (lambda t: ev.Schedule(StepLR, "epochs"), "Did you mean 'epoch'?"),
        (lambda t: ev.Checkpoint(mode="best"), '"min" or "max"'),
        (lambda t: ev.Checkpoint(keep=0), "keep=0"),
        (lambda t: ev.Checkpoint(every_minutes=0), "every_minutes=0"),
        (lambda t: ev.ProgressBar(-1), "refresh_rate"),
        (lambda t: ev.Image(torch.zeros(2, 3, 8, 8)), "Tile a batch"),
        (lambda t: ev.Image("cat.png"), "tensor or array"),
        (lambda t: ev.Histogram([]), "tensor or array"),
        (lambda t: ev.Text(3), "takes a str"),
    ],
)
def test_refused_when_added(action, text):
    with refused(text):
        action(quiet())


def with_rate(rate):
    def factory(model):
        optimizer = sgd(model)
        optimizer.param_groups[0]["lr"] = rate
        return optimizer

    return factory


@pytest.mark.parametrize(
    ("options", "data", "text"),
    [
        ({}, [[]], "The training data is empty"),
        ({}, [loader(2, drop_last=True)], "drop_last=True"),
        ({}, [ones(1), {"a": ones(1), "b": []}], "The validation data 'b' is empty"),
        ({}, [None], "iterable of batches"),
        ({}, [dataset()], "Pass a DataLoader"),
        ({}, [ones(1), iter(ones(1))], "read only once"),
        ({"max_epochs": 2}, [iter(ones(1))], "read only once"),
        ({"limit_train_batches": 0.5}, [iter(ones(1))], "Give a number of batches"),
        ({"device": "gpu"}, [ones(1)], "is not a device"),
        ({"device": "cuda:99"}, [ones(1)], "is not available"),
        ({"optimizer": None}, [ones(1)], "needs an optimizer and a step"),
        ({"optimizer": lambda model: None}, [ones(1)], "must give an optimizer"),
        ({"optimizer": lambda m: torch.optim.LBFGS(m.parameters())}, [ones(1)], "step(closure)"),
        ({"optimizer": with_rate("1e-3")}, [ones(1)], "train/lr must be a number, got '1e-3'"),
        ({"scheduler": StepLR(sgd(Scale()), 1)}, [ones(1)], "that the trainer does not have"),
        ({"scheduler": lambda optimizer, run: None}, [ones(1)], "must return a scheduler"),
        (
            {"optimizer": {"a": sgd, "b": sgd}, "step": {"a": linear_step}},
            [ones(1)],
            "'b' would never step",
        ),
        ({"optimizer": {"a": sgd, "b": sgd}, "precision": "fp16"}, [ones(1)], "unscaled twice"),
        (
            {"scheduler": ev.Schedule(lambda o, run: StepLR(o, 1), "validation")},
            [ones(1)],
            "would never step",
        ),
        ({"step": {"a": linear_step}}, [ones(1)], "no optimizer named 'a'"),
        ({"step": {"default": linear_step}}, [ones(1), ones(1)], "Pass `val_step="),
    ],
)
def test_refused_before_the_run_begins_or_a_folder_is_made(options, data, text):
    trainer = loud(**options)
    seen = record(trainer)
    with refused(text):
        trainer.fit(*data)
    assert (seen, list(Path().iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (lambda m, x: None, "returned NoneType as its loss"),
        (lambda m, x: (m(x).sum(), x), "returned tuple as its loss"),
        (lambda m, x: {"los": m(x).sum()}, "no \"loss\". Did you mean 'los'?"),
        (lambda m, x: m(x).sum().item(), "returned float"),
        (lambda m, x: m(x).repeat(3), "shape (3,). Reduce it"),
        (lambda m, x: m(x).sum().detach(), "has no gradient"),
        (lambda m, x: {"loss": m(x).sum(), "weight": -1}, "0 or more, not -1"),
        (lambda m, x: {"loss": m(x).sum(), "weight": torch.ones(2)}, "shape (2,)"),
        (lambda m, x: ev.log("x", torch.ones(2)), "shape (2,)"),
        (lambda m, x: ev.log("x", "text"), "ev.Text"),
        (lambda m, x: ev.log("a\x1b[2J", 1), "printable"),
        (lambda m, x: ev.log("x", 1, on_step=False, on_epoch=False), "on_step or on_epoch"),
    ],
)
def test_refused_at_the_first_step(step, text):
    trainer = quiet(step)
    with refused(text):
        trainer.fit(ones(2))
    assert (trainer.result.step, trainer.model.w) == (0, 0)


def test_an_empty_stream_is_an_error_and_not_an_endless_loop():
    class Nothing:
        def __iter__(self):
            return iter(())

    with refused("training data is empty"):
        quiet(max_steps=1).fit(Nothing())
    with refused("test data is empty"):
        quiet().test(Nothing())


def test_a_misspelt_monitor_lists_the_metrics():
    schedule = ev.Schedule(lambda o, run: ReduceLROnPlateau(o), "validation", monitor="val/los")
    for options in ({"scheduler": schedule}, {"checkpoint": ev.Checkpoint("val/los")}):
        with refused("Did you mean 'val/loss'? Known names: train/loss"):
            quiet(**options).fit(ones(1), ones(1))


def test_a_misspelt_name_in_update():
    with refused("Did you mean 'gen'?"):
        quiet({"gen": linear_step}, update=lambda run, closure: closure("gem")).fit(ones(1))


def test_a_folder_that_cannot_be_made():
    Path("file").touch()
    for options in ({"log_dir": "file/run"}, {"default_root_dir": "file"}):
        with refused("Cannot make or write to the run's folder"):
            loud(**options).fit(ones(1))


def test_editors_are_offered_exactly_the_settings():
    (arguments,) = typing.get_args(typing.get_type_hints(ev.Trainer.fit)["settings"])
    assert list(arguments.__annotations__) == list(ev.Settings.model_fields)
