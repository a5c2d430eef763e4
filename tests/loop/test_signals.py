"""Preemption and Ctrl-C, sent to real processes as schedulers and terminals send them."""

import contextlib
import json
import os
import signal
import subprocess
import textwrap
from pathlib import Path

import pytest
from job import Job
from kit import WAIT_S, at_step, curve, ones, quiet, script

import evtrain as ev

PRELUDE = """
import asyncio, multiprocessing, signal, sys, threading
from job import *
from kit import *

def await_signal():
    print("ready", flush=True)
    sys.stdin.readline()
"""


@contextlib.contextmanager
def started(source):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    program = script(PRELUDE + textwrap.dedent(source))
    with subprocess.Popen(**program, **pipes, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def signal_group(process, number):
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    os.killpg(process.pid, number)


def signalled(source, number):
    with started(source) as process:
        signal_group(process, number)
        out, err = process.communicate("\n", WAIT_S)
    return process.returncode, out, err


@pytest.mark.parametrize(
    ("number", "scenario", "event", "step", "status"),
    [
        (signal.SIGTERM, "workers", "BeforeUpdate", 13, 143),
        (signal.SIGUSR1, "persistent workers", "BeforeUpdate", 13, 128 + signal.SIGUSR1),
        (signal.SIGTERM, "persistent workers", "BeforeValIter", 20, 143),
        (signal.SIGINT, "workers", "BeforeUpdate", 13, -signal.SIGINT),
    ],
)
def test_the_step_finishes_is_saved_and_resumes_exactly(number, scenario, event, step, status):
    source = f"""
        job, waited = Job({scenario!r}, "run", logger=True), []

        @job.trainer.hook(ev.{event})
        def wait(event, run):
            if event.step >= 12 and not waited:
                waited.append(await_signal())

        job.trainer.on(ev.AfterRun)(lambda event: print(event.status, event.step))
        job.fit()
        print("the script went on")
    """
    code, out, err = signalled(source, number)
    interrupted = number == signal.SIGINT
    assert (code, out) == (status, f"{'stopped' if interrupted else 'preempted'} {step}\n")
    assert err.endswith("KeyboardInterrupt\n") if interrupted else err == ""
    assert len(curve("run", "train/loss")) == step
    resumed = Job(scenario, "run", seed=1).fit(resume="auto")
    assert resumed.trace[0][3] == step + (event == "BeforeUpdate")
    assert resumed.outcome() == Job(scenario, "unbroken").fit().outcome()


@pytest.mark.parametrize(("method", "saved_step"), [("fork", 6), ("spawn", 5)])
def test_forked_workers_outlive_the_signal_and_the_death_of_others_is_excused(method, saved_step):
    source = f"""
        import os, time

        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 10

            def __getitem__(self, index):
                if index == 5:
                    while not os.path.exists("step 5"):
                        time.sleep(0.01)
                    print("ready", flush=True)
                    while not os.path.exists("sent"):
                        time.sleep(0.01)
                return torch.ones(1)

        def hidden():
            loader = DataLoader(Slow(), num_workers=2, multiprocessing_context={method!r})
            for step, batch in enumerate(loader, 1):
                yield batch
                Path(f"step {{step}}").touch()  # the loop has asked for the next one

        if __name__ == "__main__":
            quiet(checkpoint=True, log_dir="run").fit(hidden())
    """
    with started(source) as process:
        signal_group(process, signal.SIGTERM)
        Path("sent").touch()
        assert process.wait(WAIT_S) == 143, process.stderr.read()
    assert ev.load_weights("run")["w"] == -saved_step
    trainer = quiet(log_dir="run")
    assert (trainer.fit(iter(ones(10)), resume="auto").step, trainer.model.w) == (10, -10)


def test_a_second_ctrl_c_leaves_at_once_with_the_earlier_checkpoint_whole():
    source = """
        trainer, save = quiet(checkpoint=ev.Checkpoint(every_n_steps=2), log_dir="run"), torch.save
        trainer.on(ev.AfterTrainIter)(lambda event: threading.Event().wait())

        def hanging_save(content, file):
            if Path("run/checkpoints/step-00000002").exists():
                print("ready", flush=True)
                threading.Event().wait()
            save(content, file)

        torch.save = hanging_save
        at_step(trainer, 3, await_signal)
        trainer.fit(ones(10))
    """
    with started(source) as process:
        signal_group(process, signal.SIGINT)
        print(file=process.stdin, flush=True)
        signal_group(process, signal.SIGINT)
        assert process.wait(WAIT_S) == -signal.SIGINT
        assert "Ctrl-C again leaves at once" in process.stderr.read()
    assert ev.load_weights("run") == {"w": -2}
    assert quiet(checkpoint=True, log_dir="run").fit(ones(10), resume="auto").step == 10


def test_afit_is_preempted_too_even_while_paused():
    source = """
        async def main():
            trainer = quiet(checkpoint=True, log_dir="run")
            at_step(trainer, 3, lambda: ev.send(ev.Pause()))
            trainer.on(ev.CommandApplied)(lambda e: e.command.type == "pause" and await_signal())
            await trainer.afit(ones(10))

        asyncio.run(main())
    """
    assert signalled(source, signal.SIGTERM) == (143, "", "")
    assert json.loads(Path("run/checkpoints/step-00000003/manifest.json").read_text())["step"] == 3


def test_a_process_that_a_hook_forks_can_still_be_terminated():
    source = """
        def fork():
            for _ in range(10):
                process = multiprocessing.get_context("fork").Process(target=signal.pause)
                process.start()
                process.terminate()  # perhaps before it has begun to run
                process.join()
            print(process.exitcode)

        trainer = quiet()
        at_step(trainer, 1, fork)
        print(trainer.fit(ones(2)).status)
    """
    with started(source) as process:
        assert process.communicate(timeout=WAIT_S)[0] == "-15\nfinished\n"


@contextlib.contextmanager
def handled(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, previous)


def test_the_programs_own_sigterm_handler_is_called_once_the_run_is_saved():
    trainer, seen = quiet(checkpoint=True), []
    at_step(trainer, 2, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with handled(signal.SIGTERM, lambda *_: seen.append(ev.load_weights(trainer.log_dir))):
        with pytest.raises(SystemExit, match="143"):
            trainer.fit(ones(5))
        assert (seen, trainer.result.status) == ([{"w": -2}], "preempted")
    assert trainer.fit(ones(5)).status == "finished"


def test_sigusr1_keeps_a_meaning_that_the_program_gave_it():
    trainer = quiet(checkpoint=ev.Checkpoint(keep=2))
    at_step(trainer, 2, lambda: signal.raise_signal(signal.SIGUSR1))
    with handled(signal.SIGUSR1, lambda *_: trainer.send(ev.Save())):
        result = trainer.fit(ones(5))
    assert (result.status, result.checkpoint.with_name("step-00000002").exists()) == (
        "finished",
        True,
    )


async def test_afit_leaves_a_servers_handlers_alone():
    trainer, seen = quiet(), []
    trainer.hook(ev.BeforeTrain)(lambda event, run: seen.append(signal.getsignal(signal.SIGTERM)))
    with handled(signal.SIGTERM, print):
        await trainer.afit(ones(1))
    assert seen == [print]


def test_after_ctrl_c_the_same_trainer_goes_on():
    trainer = quiet(checkpoint=True)
    at_step(trainer, 2, lambda: signal.raise_signal(signal.SIGINT))
    with handled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainer.fit(ones(5))
    assert (trainer.result.status, ev.load_weights(trainer.log_dir)) == ("stopped", {"w": -2})
    assert (trainer.fit(ones(5)).step, trainer.model.w) == (5, -5)


@pytest.mark.parametrize(
    "again",
    [
        "ctrl_c()",
        "asyncio.get_running_loop().call_soon(ctrl_c)",
        "threading.Thread(target=ctrl_c).start()",
        "ctrl_c(), asyncio.get_running_loop().call_soon(lambda: (ctrl_c(), signal.pause()))",
    ],
    ids=["in its task", "in a callback", "on another thread", "a third, as the loop is blocked"],
)
def test_a_second_ctrl_c_leaves_afit_at_once_wherever_it_lands(again):
    source = f"""
        def ctrl_c():
            signal.raise_signal(signal.SIGINT)

        trainer = quiet(checkpoint=True)
        at_step(trainer, 2, lambda: (print("ready", flush=True), threading.Event().wait()))
        send = trainer.send
        trainer.send = lambda command: (send(command), {again})
        asyncio.run(trainer.afit(ones(5)))
    """
    with started(source) as process:
        signal_group(process, signal.SIGINT)
        assert process.wait(WAIT_S) == -signal.SIGINT


def test_workers_can_end_their_own_helpers_and_are_ended_at_exit():
    source = """
        import subprocess

        def collate(samples):
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as helper:
                helper.terminate()
                return torch.tensor([float(helper.wait())])

        workers = DataLoader([0], collate_fn=collate, num_workers=1, persistent_workers=True)
        trainer = quiet()
        trainer.fit(batch for batch in workers)
        print(trainer.model.w.item(), len(multiprocessing.active_children()))
    """
    with started(source) as process:
        assert process.communicate(timeout=WAIT_S) == ("15.0 1\n", "")
