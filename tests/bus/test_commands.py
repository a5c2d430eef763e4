import asyncio
import threading
from pathlib import Path

import anyio
import pydantic
import pytest
import torch
from kit import WAIT_S, at_step, linear_step, loud, ones, quiet, record

import evtrain as ev


def test_stop_ends_at_the_boundary_and_saves():
    trainer, tickets = loud(max_epochs=5), []
    seen = record(trainer, ev.CommandApplied, ev.AfterTrainEpoch, ev.AfterRun)
    at_step(trainer, 3, lambda: tickets.append(ev.send(ev.Stop(reason="enough"))))
    result = trainer.fit(ones(10))
    assert (result.status, result.step, result.epoch) == ("stopped", 3, 0)
    assert result.checkpoint.name == "step-00000003"
    assert tickets[0].result() == ev.Outcome(status="applied", step=3)
    assert (seen[0].command.reason, seen[1].complete, seen[2].status) == (
        "enough",
        False,
        "stopped",
    )


def test_a_subscriber_can_send_and_await_its_ticket():
    trainer, outcomes = quiet(max_epochs=10**9), []

    @trainer.on(ev.AfterTrainIter)
    async def stop(event):
        if event.step == 5:
            outcomes.append(await ev.send(ev.Stop()))

    assert trainer.fit(ones(10)).step == outcomes[0].step


async def test_a_paused_run_saves_validates_and_resumes():
    trainer = loud(num_sanity_val_steps=0)
    validations, tickets = record(trainer, ev.AfterValEpoch), asyncio.Queue()
    put = asyncio.get_running_loop().call_soon_threadsafe
    at_step(trainer, 4, lambda: put(tickets.put_nowait, ev.send(ev.Pause())))
    fit = asyncio.create_task(trainer.afit(ones(10), ones(3)))
    assert (await (await tickets.get())).step == 4
    saved = await trainer.send(ev.Save())
    assert torch.load(Path(saved.detail) / "model.pt")["w"] == -4
    assert (await trainer.send(ev.Validate())).step == 4
    assert (await trainer.send(ev.Resume())).step == 4
    assert (await fit).step == 10
    assert [(e.step, e.scheduled, e.metrics["val/loss"]) for e in validations] == [
        (4, False, -4),
        (10, True, -10),
    ]


def test_commands_wait_for_the_first_run_but_not_for_a_later_one():
    trainer = quiet()
    early = trainer.send(ev.Stop())
    assert not early.done()
    assert (trainer.fit(ones(3)).step, early.result().applied) == (0, True)
    assert trainer.send(ev.Stop()).result().detail == "the run has ended"
    assert trainer.fit(ones(3)).step == 3


@pytest.mark.parametrize(
    ("verb", "command", "reason"),
    [
        ("fit", ev.Save(), "switched off"),
        ("fit", ev.Validate(), "no validation data"),
        ("fit", ev.ScaleLearningRate(factor=2, optimizer="defualt"), "Did you mean 'default'"),
        ("fit", ev.Command(), "not a command"),
        ("test", ev.Save(), "needs a fit"),
    ],
)
def test_a_rejection_says_why_and_the_run_goes_on(verb, command, reason):
    trainer = quiet()
    applied, ticket = record(trainer, ev.CommandApplied), trainer.send(command)
    getattr(trainer, verb)(ones(2))
    assert ticket.result().status == "rejected"
    assert reason in ticket.result().detail
    assert (trainer.result.status, applied) == ("finished", [])


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer, run: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n),
        lambda optimizer, run: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    ],
)
def test_a_scaled_rate_stays_scaled_under_any_scheduler(scheduler):
    trainer = quiet(scheduler=scheduler)
    seen = record(trainer, ev.BeforeTrainIter)
    at_step(trainer, 2, lambda: ev.send(ev.ScaleLearningRate(factor=8)))
    trainer.fit(ones(5))
    assert [event.learning_rates["train/lr"] for event in seen] == [1, 0.5, 2, 1, 0.5]


@pytest.mark.parametrize("factor", [0, -1, float("nan"), float("inf")])
def test_a_factor_must_be_positive_and_finite(factor):
    with pytest.raises(pydantic.ValidationError, match="factor"):
        ev.ScaleLearningRate(factor=factor)


def test_a_stop_in_validation_gives_no_partial_mean_and_the_next_fit_makes_it_up():
    trainer = quiet(num_sanity_val_steps=0, val_every_n_steps=2)
    seen = record(trainer, ev.AfterValEpoch)
    stop = trainer.hook(ev.AfterValIter)(lambda event, run: ev.send(ev.Stop()))
    assert (trainer.fit(ones(4), ones(3)).step, seen) == (2, [])
    trainer.remove(stop)
    trainer.fit(ones(4), ones(3))
    assert [event.step for event in seen] == [2, 4]


def test_a_stop_after_the_epochs_validation_completes_the_epoch():
    trainer = quiet(max_epochs=9, num_sanity_val_steps=0)
    trainer.hook(ev.AfterValEpoch)(lambda event, run: ev.send(ev.Stop()))
    result = trainer.fit(ones(4), ones(1))
    assert (result.status, result.step, result.epoch) == ("stopped", 4, 1)


def test_tickets_from_many_threads_all_resolve():
    trainer, tickets = quiet(), []
    senders = [
        threading.Thread(
            target=lambda: tickets.extend(trainer.send(ev.Resume()) for _ in range(300))
        )
        for _ in range(4)
    ]
    at_step(trainer, 1, lambda: [sender.start() for sender in senders])
    applied = record(trainer, ev.CommandApplied)
    trainer.fit(ones(3))
    for sender in senders:
        sender.join()
    assert len(tickets) == 1200
    assert sum(ticket.result(WAIT_S).applied for ticket in tickets) == len(applied)


@pytest.mark.parametrize("cancelled_by", ["asyncio", "anyio"])
async def test_cancelling_afit_stops_saves_drains_and_reraises(cancelled_by):
    trainer, running, seen = loud(max_epochs=1, limit_train_batches=10**9), asyncio.Event(), []
    endless = iter(lambda: torch.ones(1), None)

    @trainer.on(ev.Event)
    async def watch(event):
        await asyncio.sleep(0)
        seen.append(event)
        if event.step:
            running.set()

    if cancelled_by == "asyncio":
        fit = asyncio.create_task(trainer.afit(endless))
        await running.wait()
        fit.cancel()
        with pytest.raises(asyncio.CancelledError):
            await fit
    else:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(trainer.afit, endless)
            await running.wait()
            tasks.cancel_scope.cancel()
    result = trainer.result
    assert (seen[-1].type, seen[-1].status, result.status) == ("after_run", "stopped", "stopped")
    assert torch.load(result.checkpoint / "model.pt")["w"] == -result.step
    assert result.subscribers["watch"].delivered == len(seen)


async def test_afit_lends_the_callers_loop_and_trains_on_another_thread():
    places = {}

    def step(model, batch):
        places["step"] = threading.current_thread()
        return linear_step(model, batch)

    trainer = quiet(step)

    @trainer.on(ev.AfterRun)
    async def note(event):
        places["loop"] = asyncio.get_running_loop()

    await trainer.afit(ones(1))
    assert places["loop"] is asyncio.get_running_loop()
    assert places["step"] is not threading.current_thread()


async def test_two_trainers_run_at_once_and_each_gets_its_own_commands():
    both, trainers = threading.Barrier(2, timeout=WAIT_S), [quiet(), quiet()]
    for trainer, last in zip(trainers, (3, 6), strict=True):
        at_step(trainer, 1, both.wait)
        at_step(trainer, last, lambda: ev.send(ev.Stop()))
    results = await asyncio.gather(*(trainer.afit(ones(10)) for trainer in trainers))
    assert [result.step for result in results] == [3, 6]


def test_one_trainer_runs_one_verb_at_a_time():
    trainer = quiet()
    at_step(trainer, 1, lambda: trainer.validate(ones(1)))
    with pytest.raises(ev.EvtrainError, match="running already"):
        trainer.fit(ones(2))


def test_a_fit_that_outlives_asyncio_runs_main_is_stopped_and_drained():
    trainer, seen, tasks = loud(max_epochs=10**9), [], []

    @trainer.on(ev.Event)
    async def watch(event):
        seen.append(event)

    async def main():
        stream = trainer.events(ev.AfterTrainIter)
        tasks.append(asyncio.create_task(trainer.afit(ones(50))))
        await anext(stream)

    asyncio.run(main())
    assert (trainer.result.status, seen[-1].type) == ("stopped", "after_run")
    steps = [event.step for event in seen if isinstance(event, ev.AfterTrainIter)]
    assert steps == list(range(1, trainer.result.step + 1))


async def test_a_call_that_is_cancelled_before_it_begins_is_made_again():
    """As when `asyncio.run` ends, just as a subscriber hands an event to the loop."""
    trainer, armed, seen = quiet(drain_timeout=5), threading.Event(), []
    own = asyncio.current_task()

    def cancel_all(loop, coroutine, **options):
        loop.set_task_factory(None)
        task = asyncio.Task(coroutine, loop=loop, **options)
        for each in asyncio.all_tasks(loop) - {own}:
            each.cancel()
        return task

    @trainer.on(ev.BeforeRun)
    async def arm(event):
        own.get_loop().set_task_factory(cancel_all)
        armed.set()

    @trainer.on(ev.AfterTrainIter)
    async def watch(event):
        seen.append(event.step)

    trainer.hook(ev.BeforeTrain)(lambda event, run: armed.wait(WAIT_S))
    await trainer.afit(ones(3))
    assert seen == [1, 2, 3]
