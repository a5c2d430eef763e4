import asyncio
import math

import pytest
import torch
from kit import (
    adam,
    at_step,
    batches,
    classify,
    curve,
    echo_step,
    loader,
    loud,
    network,
    quiet,
    record,
    sgd,
)

import evtrain as ev

pytestmark = pytest.mark.gpu


def fused_adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, fused=True)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("window", [1, 2])
def test_a_step_makes_no_sync(precision, window, monkeypatch):
    waited_at, wait = [], torch.cuda.Event.synchronize  # the debug mode does not see these
    monkeypatch.setattr(
        torch.cuda.Event, "synchronize", lambda self: (waited_at.append(steps[-1]), wait(self))
    )
    steps = [0]

    def step(model, batch):
        ev.log("weights", ev.Histogram(model[0].weight))
        return {**classify(model, batch), "weight": batch[1].sum()}

    trainer = loud(step, fused_adam, network(), device="cuda", precision=precision)
    trainer.hook(ev.AfterUpdate)(lambda event, run: steps.append(event.step))
    at_step(trainer, 2, lambda: torch.cuda.set_sync_debug_mode("error"))
    at_step(trainer, 9, lambda: torch.cuda.set_sync_debug_mode("default"))
    try:
        result = trainer.fit(
            loader(40 * window), accumulate_grad_batches=window, gradient_clip_val=1
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [step for step, _ in curve(result.log_dir, "train/lr")] == list(range(1, 11))
    assert set(waited_at) <= {0, 10}


def test_the_host_runs_ahead_of_a_busy_device():
    trainer, busy, ahead = (
        loud(classify, fused_adam, network(), device="cuda"),
        torch.cuda.Event(),
        [],
    )
    at_step(trainer, 3, lambda: (torch.cuda._sleep(4 * 10**9), busy.record()))
    at_step(trainer, 6, lambda: ahead.append(not busy.query()))
    trainer.fit(loader(28))
    assert ahead == [True]


def test_losses_weights_and_checkpoint_match_a_plain_loop():
    expected, losses = network().cuda(), []
    optimizer = adam(expected)
    for inputs, targets in loader():
        optimizer.zero_grad()
        loss = classify(expected, (inputs.cuda(), targets.cuda()))["loss"]
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    trainer = loud(classify, adam, network(), device="auto", val_every_n_steps=2)
    seen = record(trainer, ev.AfterTrainIter)
    result = trainer.fit(loader(), loader(8))
    assert [event.metrics["train/loss"] for event in seen] == pytest.approx(losses)
    saved = torch.load(result.checkpoint / "model.pt")
    torch.testing.assert_close(saved, expected.cpu().state_dict())


def test_afit_computes_on_the_callers_stream():
    trainer, stream, seen = (
        quiet(classify, adam, network(), device="cuda"),
        torch.cuda.Stream(),
        set(),
    )
    trainer.hook(ev.BeforeUpdate)(lambda event, run: seen.add(torch.cuda.current_stream()))
    with torch.cuda.stream(stream):
        asyncio.run(trainer.afit(loader()))
    assert seen == {stream}


@pytest.mark.parametrize("convert", [int, lambda count: count])
def test_a_weight_of_zero_on_the_host_or_the_device(convert):
    def step(model, batch):
        return {"loss": model(batch).sum() / batch.sum(), "weight": convert(batch.sum())}

    trainer = quiet(step, device="cuda", accumulate_grad_batches=2)
    trainer.fit(batches(0, 3))
    assert trainer.model.w == -1


def test_a_gradient_hook_can_log():
    trainer = quiet(device="cuda")
    trainer.model.cuda().w.register_hook(lambda gradient: ev.log("gradient", gradient))
    assert trainer.fit(batches(3)).metrics["train/gradient"] == 3


def test_a_late_nan_names_its_step():
    with pytest.raises(ev.NonFiniteLossError, match="in step 3"):
        quiet(device="cuda").fit(batches(1, 1, math.nan, 1, 1))


def test_predictions_come_back_to_the_cpu():
    outputs = quiet(model=network(), device="cuda").predict(loader())
    assert {output.device.type for output in outputs} == {"cpu"}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resume_restores_the_devices_generator_and_state(precision):
    def run(log_dir, seed, steps):
        trainer = quiet(classify, fused_adam, network(seed), hooks=[ev.EMA(0.5)], checkpoint=True)
        options = {"device": "cuda", "precision": precision, "max_steps": steps, "resume": "auto"}
        trainer.fit(loader(shuffle=True), loader(8), log_dir=log_dir, **options)
        return trainer.model.state_dict(), ev.load_weights(log_dir)

    run("broken", 0, 7)
    torch.testing.assert_close(run("broken", 1, 12), run("unbroken", 0, 12), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_large_batches_arrive_whole_and_without_a_sync_while_the_device_is_busy():
    def step(model, batch):
        torch.cuda._sleep(10**8)  # later batches are sent meanwhile
        return echo_step(model, batch)

    trainer = quiet(step, device="cuda")
    seen = record(trainer, ev.AfterTrainIter)
    at_step(trainer, 1, lambda: torch.cuda.set_sync_debug_mode("error"))
    at_step(trainer, 9, lambda: torch.cuda.set_sync_debug_mode("default"))
    try:
        trainer.fit(torch.full((1 << 20,), float(n)) for n in range(10))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [event.metrics["train/loss"] for event in seen] == pytest.approx(range(10))


def test_a_snapshot_on_the_side_stream_is_of_its_own_step():
    def step(model, batch):
        if ev.current_run().step == 0:
            ev.send(ev.Save())
        return model.weight.sum()

    model, options = torch.nn.Linear(8192, 8192, bias=False), {"checkpoint": ev.Checkpoint(keep=2)}
    trainer = quiet(step, lambda m: sgd(m, momentum=0.5), model, device="cuda", **options)
    first = trainer.fit(batches(1, 1, 1)).checkpoint.with_name("step-00000001")
    state = torch.load(first / "state.pt")["optimizers"]["default"]["state"]
    assert state[0]["momentum_buffer"].eq(1).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
def test_a_compiled_step_logs_the_same(mode):
    def losses(compile):
        trainer = quiet(classify, adam, network()[:3], device="cuda", compile=compile)
        seen = record(trainer, ev.AfterTrainIter)
        trainer.fit(loader(40), loader(8), val_every_n_steps=5)
        return [event.metrics["train/loss"] for event in seen]

    assert losses(mode) == pytest.approx(losses(False), rel=1e-3)
