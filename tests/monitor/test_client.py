"""`ev.connect` and the command line, against runs in other processes."""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import threading
from pathlib import Path

import pyte
import pytest
from kit import (
    EVTRAIN,
    ROOT,
    WAIT_S,
    at_step,
    cli,
    is_gone,
    ones,
    quiet,
    run_script,
    script,
    steps_in,
)

import evtrain as ev

JOURNAL = ROOT / "tests/fixtures/journal-1"
JOB = """
    import sys, time
    import evtrain as ev
    from kit import children, linear_step, ones, quiet

    def step(model, batch):
        time.sleep(0.001)  # the work of a step
        return linear_step(model, batch)

    server = ev.MonitorServer()
    trainer = quiet(step, subscribers=[server], journal=True, checkpoint=True, log_dir="run")
    trainer.hook(ev.AfterTrainIter, every_n_steps=200)(
        lambda event, run: print(server.link, *children(), flush=True)
    )
    print(trainer.fit(ones(200), resume="auto", max_epochs=10**9).status)
"""


@contextlib.contextmanager
def job():
    """A run that is 200 steps ahead: the process, the monitor's link and the monitor's pid."""
    with subprocess.Popen(**script(JOB), stdout=subprocess.PIPE, text=True) as process:
        try:
            link, helper = process.stdout.readline().split()
            yield process, link, int(helper)
        finally:
            process.kill()


@contextlib.contextmanager
def served(folder):
    with subprocess.Popen([EVTRAIN, "serve", folder], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            file = Path(re.fullmatch(r"Dashboard: \S+, with the token in (.*)\n", line)[1])
            address = json.loads(file.read_text())
            assert address["token"] not in line
            yield f"{address['url']}/?token={address['token']}"
        finally:
            process.terminate()
    assert (process.returncode, file.exists()) == (0, False)


@contextlib.asynccontextmanager
async def flaky_network(link, budgets):
    """A relay that cuts each connection after so many bytes of answer, mid-event as it comes."""
    port = int(re.search(r":(\d+)", link)[1])

    relays = []  # the event loop alone does not keep a task alive

    async def relay(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(to_server):
            to_server.write(await from_client.readuntil(b"\r\n\r\n"))
            left = budgets.pop(0) if budgets else 10**12
            while left and (data := await from_server.read(min(left, 65536))):
                to_client.write(data)
                left -= len(data)

    def accept(from_client, to_client):
        relays.append(asyncio.create_task(relay(from_client, to_client)))
        relays[-1].add_done_callback(lambda _: to_client.close())

    async with await asyncio.start_server(accept, "127.0.0.1") as proxy:
        try:
            yield link.replace(f":{port}", f":{proxy.sockets[0].getsockname()[1]}")
        finally:
            for task in relays:
                task.cancel()
            await asyncio.gather(*relays, return_exceptions=True)


async def status_once(run, holds):
    """An answer waits only a moment for the journal, or for another monitor."""
    async with asyncio.timeout(WAIT_S):
        while not holds(status := await run.status()):
            pass
    return status


async def test_a_client_joins_late_is_cut_off_rejoins_and_steers_the_run():
    cuts = [5, 30_011, 40_037, 777, 20_000]
    with job() as (process, link, helper):
        async with flaky_network(link, cuts) as far, ev.connect(far) as stream:
            seen, run = [], ev.connect("run")
            async for event in stream:
                seen.append(event)
                if event.step >= 600:
                    break
            assert cuts == []

            paused = await run.send(ev.Pause())
            assert (await status_once(run, lambda x: x.status == "paused")).step == paused.step
            saved = await run.send(ev.Save())
            assert (saved.step, ev.load_weights(saved.detail)["w"]) == (paused.step, -paused.step)
            assert (await run.send(ev.Resume())).step == paused.step
            async for event in stream:
                seen.append(event)
                if event.step > paused.step + 10:
                    break
            stopped = await run.send(ev.Stop(reason="enough"))
            seen += [event async for event in stream]
        assert (process.stdout.read().split()[-1], process.wait()) == ("stopped", 0)
    assert steps_in(seen) == list(range(1, stopped.step + 1))
    assert (seen, seen[-1].status, is_gone(helper)) == (list(ev.replay("run")), "stopped", True)


async def test_a_folder_is_followed_across_a_kill_and_a_resume():
    await quiet(journal=True, log_dir="run").atest(ones(1))  # its end is not the fit's
    with job() as (process, link, helper), served("run") as other:
        follower = ev.connect("run", ev.BeforeRun, ev.AfterRun, timeout=None)
        assert [(await anext(follower)).type for _ in range(3)][-1] == "before_run"
        assert (await ev.connect(other).send(ev.Save())).applied
        assert (
            "Journal" in (await status_once(ev.connect(other), lambda x: x.subscribers)).subscribers
        )
        ahead = (await ev.connect(link).status()).step + 20
        async for event in ev.connect("run", ev.AfterTrainIter):
            if event.step > ahead:
                break
        process.kill()
        assert is_gone(helper)
        for target, complaint in [("run", "is gone"), (other, "is gone"), (link, "No answer")]:
            with pytest.raises(ev.MonitorError, match=complaint):
                [event async for event in ev.connect(target, ev.AfterValEpoch, timeout=0.2)]
        assert not Path("run/monitor.json").exists()
        with pytest.raises(ev.MonitorError, match="Nothing is running"):
            await ev.connect("run").send(ev.Stop())
        assert (await ev.connect(other).status()).status == "killed"
        assert "Nothing is running" in (await ev.connect(other).send(ev.Stop())).detail

        with job() as (process, _, _):
            stopped = await ev.connect("run").send(ev.Stop())
            process.wait()
        assert [event.type async for event in follower] == ["before_run", "after_run"]
        steps = [event.step async for event in ev.connect(other, ev.AfterTrainIter)]
        assert steps == list(range(1, stopped.step + 1))
        assert (await ev.connect(other).status()).status == "stopped"


async def test_a_wrong_token_or_address_is_named(server, paused_run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        nobody = f"http://127.0.0.1:{unused.getsockname()[1]}"
    monkeypatch.setenv("HTTP_PROXY", nobody)  # which is not to be used
    async with paused_run():
        with pytest.raises(ev.MonitorError, match="401: The token is missing or wrong"):
            await anext(ev.connect(server.url, token="wrong"))
        with pytest.raises(ev.ConfigurationError, match="Expected a command"):
            await ev.connect(server.link).send("stop")
        assert (await ev.connect(f" {server.link}\n").status()).step == 3
    with pytest.raises(ev.MonitorError, match="No answer") as caught:
        await ev.connect(f"{nobody}/?token=secret").send(ev.Stop())
    assert "secret" not in str(caught.value)
    with pytest.raises(ev.MonitorError, match="has no journal"):
        await anext(ev.connect("nowhere", timeout=0))
    for url in ("ftp://x", "http://", "http://[", "http://x:port"):
        with pytest.raises(ev.MonitorError, match="not the http"):
            ev.connect(url)


async def test_a_run_without_a_monitor_can_be_watched_but_not_steered(tiny_trainer, tiny_loaders):
    run = ev.connect(tiny_trainer.log_dir, ev.AfterTrainEpoch)
    fit = asyncio.create_task(tiny_trainer.afit(*tiny_loaders, max_epochs=10**9))
    assert (await anext(run)).epoch == 0
    with pytest.raises(ev.MonitorError, match=r"has no monitor.*ev\.MonitorServer"):
        await run.send(ev.Stop())
    tiny_trainer.send(ev.Stop())
    await fit
    await run.aclose()


async def test_damage_to_the_journal_reaches_the_client():
    await quiet(journal=True, log_dir="run").afit(ones(3))
    (path,) = Path("run/journal").iterdir()
    path.write_text(path.read_text().replace('{"type":"after_train",', "{{"))
    with served("run") as link:
        with pytest.raises(ev.MonitorError, match=r"Line 9 of .* is not an event"):
            [event async for event in ev.connect(link)]
        with pytest.raises(ev.MonitorError, match=r"Line 9 of .* is not an event"):
            await ev.connect(link).status()


def test_the_client_and_the_help_load_no_torch():
    quiet(journal=True, log_dir="run").fit(ones(2))
    with served("run") as link:
        out, _ = run_script(f"""
            import asyncio, sys
            import evtrain.cli
            print({{"pydantic", "anyio", "torch"}} & sys.modules.keys())
            import evtrain as ev

            async def main():
                print([event.step async for event in ev.connect({link!r}, ev.AfterTrainIter)])

            asyncio.run(main())
            print("torch" in sys.modules)
        """)
    assert out == "set()\n[1, 2]\nFalse\n"


def test_watch_and_send():
    with job() as (process, link, _):
        url, token = link.split("/?token=")
        watching = [EVTRAIN, "watch", url, "--json", "--type=command_applied,after_run"]
        environment = {**os.environ, "EVTRAIN_TOKEN": token}
        with subprocess.Popen(watching, stdout=subprocess.PIPE, env=environment) as watch:
            assert re.fullmatch(
                r"pause was applied at step \d+\.\n", cli("send", "run", "pause").stdout
            )
            assert ev.parse_event(watch.stdout.readline()).command == ev.Pause()
            assert "checkpoints/step-" in cli("send", link, "save").stdout
            rejected = cli("send", "run", "validate")
            assert (rejected.returncode, rejected.stderr) == (
                1,
                "Error: validate was rejected: fit has no validation data\n",
            )
            assert cli("send", "run", "stop").returncode == 0
            types = [json.loads(line)["type"] for line in watch.stdout]
        assert (types, watch.returncode) == (["command_applied"] * 2 + ["after_run"], 0)
        process.wait()
    lines = cli("watch", "run", "--json").stdout.splitlines()
    assert [ev.parse_event(line) for line in lines] == list(ev.replay("run"))
    report = cli("watch", "run").stdout
    assert re.search(r"Command: pause\n.*ended: stopped\nstopped +step.*train/loss", report, re.S)
    assert "\x1b" not in report
    head = subprocess.run(
        f"'{EVTRAIN}' watch run --json | head -1", shell=True, capture_output=True
    )
    assert (head.stdout.count(b"\n"), head.stderr) == (1, b"")


def test_watch_draws_in_a_terminal_and_users_text_stays_text():
    trainer = quiet(lambda m, x: {"loss": m(x).mean(), "[red]x": 2}, journal=True, log_dir="run")
    trainer.send(ev.Resume())
    trainer.hook(ev.AfterTrainIter)(
        lambda e, run: e.step == 2 and ev.send(ev.Stop(reason="\x1b[2J"))
    )
    trainer.fit(ones(4))
    ours, theirs = os.openpty()
    screen = pyte.Screen(80, 24)
    with os.fdopen(ours, "rb", buffering=0) as terminal:
        environment = {**os.environ, "TERM": "xterm"}
        with subprocess.Popen([EVTRAIN, "watch", "run"], stdout=theirs, env=environment):
            os.close(theirs)
            stream = pyte.ByteStream(screen)
            with contextlib.suppress(OSError):  # how a pseudo-terminal ends
                while data := terminal.read(4096):
                    stream.feed(data)
    shown = "\n".join(line.rstrip() for line in screen.display)
    for text in ("Command: resume", r"reason=\x1b[2J", "step 2/4", "train/[red]x   2", "━"):
        assert shown.count(text) >= 1, shown


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["watch", "nowhere"], "neither a folder nor a URL"),
        (["watch", ".", "--timeout=0"], "has no journal"),
        (["send", ".", "stop"], "Nothing is running"),
        (["send", ".", "explode"], "is not one of"),
        (["serve", "."], "has no journal"),
        (["watch", JOURNAL, "--json", "--type=after_val_epoc"], "Did you mean 'after_val_epoch'"),
        (["watch", JOURNAL, "--json", "--type=before_update"], "not in the journal"),
    ],
)
def test_a_mistake_is_one_message(arguments, complaint):
    done = cli(*arguments)
    assert (done.returncode > 0, complaint in done.stderr) == (True, True)
    assert "Traceback" not in done.stderr


def test_the_demo_with_a_monitor_can_be_stopped_from_outside():
    with subprocess.Popen(
        [EVTRAIN, "demo", "--monitor"], stdout=subprocess.PIPE, text=True
    ) as demo:
        line = next(line for line in demo.stdout if line.startswith("Dashboard"))
        folder = Path(line.split(" in ")[-1].strip()).parent

        async def stop():
            async with ev.connect(folder, ev.AfterTrainIter) as run:
                await anext(run)
                await run.send(ev.Stop())

        asyncio.run(stop())
        assert ("A sample" in demo.stdout.read(), demo.wait()) == (True, 0)


async def test_a_quiet_run_survives_cuts_and_reads_that_time_out(server, paused_run):
    cuts = [250] * 8  # each just after the headers, and together longer than the timeout
    async with (
        paused_run() as trainer,
        flaky_network(server.link, cuts) as far,
        ev.connect(far, ev.AfterTrainIter, timeout=0.5) as run,
    ):
        assert [(await anext(run)).step for _ in range(3)] == [1, 2, 3]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(run), 0.01)
        back = threading.Event()
        at_step(trainer, 5, lambda: back.wait(WAIT_S))  # or the monitor could be gone by then
        trainer.send(ev.Resume())
        assert (await anext(run)).step == 4
        back.set()
        assert [event.step async for event in run] == list(range(5, 11))


async def test_damage_in_a_live_run_ends_its_streams_and_commands_still_work(server, paused_run):
    async with paused_run() as trainer, ev.connect(server.link, ev.CommandApplied) as run:
        await anext(run)
        with Path("run/journal/000001.jsonl").open("a") as file:
            file.write("junk\n")
        with pytest.raises(ev.MonitorError, match="is not an event"):
            await anext(run)
        assert (await run.send(ev.Stop())).applied
        assert (await trainer.fitting).status == "stopped"


async def test_an_old_journal_is_not_taken_for_a_run_that_keeps_none(paused_run):
    await quiet(journal=True, log_dir="run").atest(ones(1))
    async with paused_run(journal=False), ev.connect("run") as run:
        assert (await anext(run)).verb == "fit"


async def test_a_command_that_was_given_up_before_the_run_is_not_applied(server, paused_run):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ev.connect(server.link).send(ev.Stop()), 0.3)
    async with paused_run():
        assert (await ev.connect(server.link).send(ev.Save())).applied
        assert (
            await status_once(ev.connect(server.link), lambda x: x.checkpoints)
        ).status == "paused"
