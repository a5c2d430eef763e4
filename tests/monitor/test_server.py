import asyncio
import contextlib
import json
import math
import os
import re
import select
import signal
import socket
import stat
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import children, files_in, is_gone, loader, ones, quiet, steps_in
from prometheus_client.parser import text_string_to_metric_families

import evtrain as ev
from evtrain.monitor import guard
from evtrain.monitor.address import Address, listen
from evtrain.monitor.curves import MAX_STRETCHES, Curve
from evtrain.monitor.folder import folder_monitor

ROUTES = (
    "/",
    "/events",
    "/status",
    "/schema",
    "/metrics",
    "/curves",
    "/media",
    "/commands",
    "/other",
)


class Milestone(ev.Event):
    label: str = ""


def frames(text):
    blocks = (block.split("\n") for block in text.split("\n\n") if block and block != ":")
    return [dict(line.split(": ", 1) for line in block) for block in blocks]


async def raw_stream(server, stack):
    """A client that asks for the events and reads only the status line."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    stack.enter_context(client)
    client.sendall(f"GET /events?token={server.token} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    return client, int((await asyncio.to_thread(client.recv, 12)).split()[1])


async def test_curl_reads_the_events_filtered_and_from_a_last_id(server, paused_run, recorder):
    async def curl(query, *headers):
        headers = (f"-H{each}" for each in (f"Authorization: Bearer {server.token}", *headers))
        arguments = "-sN", "--noproxy", "*", *headers, f"{server.url}/events{query}"
        process = await asyncio.create_subprocess_exec("curl", *arguments, stdout=-1)
        return process, await process.stdout.readline()

    async with paused_run() as trainer:
        second = recorder.of(ev.AfterTrainIter)[1]
        readers = [
            await curl(""),
            await curl("?type=after_train_iter,milestone&since=1", f"Last-Event-ID: {second.seq}"),
        ]
        trainer.publish(Milestone(label="a\nb"))
        trainer.send(ev.Resume())
        everything, chosen = [frames((a + await p.stdout.read()).decode()) for p, a in readers]
        assert [await process.wait() for process, _ in readers] == [0, 0]
    assert [ev.parse_event(frame["data"]) for frame in everything] == list(ev.replay("run"))
    assert [(f["id"], f["event"]) for f in everything] == [
        (str(event.seq), event.type) for event in ev.replay("run")
    ]
    assert [json.loads(frame["data"])["step"] for frame in chosen] == [3, 3, *range(4, 11)]


async def test_status_metrics_schema_and_commands(http, paused_run):
    name = 'a"b\\c {é}'

    def step(model, batch):
        return {"loss": model(batch).mean(), name: math.nan}

    async with paused_run(step=step, hparams={"lr": 1}):
        saved = (await http.post("/commands", json={"type": "save"})).json()
        assert (saved["status"], saved["step"], Path(saved["detail"]).name) == (
            "applied",
            3,
            "step-00000003",
        )
        rejected = await http.post(
            "/commands", json={"type": "scale_learning_rate", "factor": 2, "optimizer": "other"}
        )
        assert (rejected.status_code, rejected.json()["status"]) == (200, "rejected")

        status = (await http.get("/status")).json()
        assert (status["status"], status["step"], status["total_steps"]) == ("paused", 3, 10)
        assert status["metrics"] == {"train/lr": 1, "train/loss": -2, f"train/{name}": "NaN"}
        assert [each["path"] for each in status["checkpoints"]] == [saved["detail"]]
        assert (status["hparams"], status["subscribers"]["Journal"]["dropped"]) == ({"lr": 1}, 0)

        families = text_string_to_metric_families((await http.get("/metrics")).text)
        samples = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        assert (samples["evtrain_step",], samples["evtrain_metric", "train/loss"]) == (3, -2)
        assert math.isnan(samples["evtrain_metric", f"train/{name}"])
        assert samples["evtrain_status", "paused"] == 1

        schema = (await http.get("/schema")).json()
        assert schema["events"]["milestone"] == Milestone.model_json_schema(mode="serialization")
        assert "metrics" in schema["events"]["after_train_iter"]["properties"]
        assert schema["commands"]["scale_learning_rate"]["required"] == ["factor"]

        curves = await http.get("/curves", params={"name": ["train/loss", f"train/{name}", "no"]})
        assert curves.json() == {
            "train/loss": [[1, 2, 3], *[[0, -1, -2]] * 3],
            f"train/{name}": [[]] * 4,
        }


async def test_every_route_needs_the_token_and_no_other_page_can_command(server, http, paused_run):
    async with paused_run(logger=True, hparams={"monitor": server}) as trainer:
        stop = {"json": {"type": "stop"}}
        for wrong in ("", "Bearer", "Bearer wrong", f"Basic {server.token}", b"Bearer \xe9"):
            for route in ROUTES:
                for method in ("GET", "POST"):
                    headers = {"Authorization": wrong}
                    response = await http.request(method, route, headers=headers, **stop)
                    assert response.status_code == 401
        by_link = {"headers": {"Authorization": ""}, "params": {"token": server.token}}
        assert (await http.post("/commands", **by_link, **stop)).status_code == 401
        page = await http.get("/", **by_link)
        assert (page.status_code, "set-cookie" in page.headers) == (200, False)
        for foreign in ({"Origin": "http://localhost:1"}, {"Sec-Fetch-Site": "same-site"}):
            response = await http.post("/commands", headers=foreign, **stop)
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
        assert (await trainer.send(ev.Save())).applied  # so it was not stopped

        holders = [path for path, data in files_in(".").items() if server.token.encode() in data]
        assert holders == [Path("run/monitor.json")]
        assert stat.S_IMODE(holders[0].stat().st_mode) == 0o600
        for part in ("cmdline", "environ"):
            assert server.token.encode() not in Path(f"/proc/{children()[0]}/{part}").read_bytes()
    assert not any(server.token.encode() in data for data in files_in(".").values())
    assert server.token != ev.MonitorServer().token


async def test_a_bad_request_gets_a_4xx_that_names_the_cause_and_the_run_goes_on(http, paused_run):
    async def endless():
        for _ in range(20):
            yield b" " * 1000

    commands = [
        (b"", 400, "Invalid JSON"),
        (b'{"type": ', 400, "Invalid JSON"),
        (b"[" * 4000, 400, "recursion limit"),
        (b"\xff\xfe{", 400, "not UTF-8"),
        (b'["stop"]', 422, "should be an object"),
        (b"{}", 422, "'type'"),
        (b'{"type": "explode"}', 422, "'explode'.*'stop', 'pause'"),
        (b'{"type": "stop", "why": 1}', 422, "why: Extra"),
        (b'{"type": "scale_learning_rate"}', 422, "factor: Field required"),
        (b'{"type": "scale_learning_rate", "factor": 0}', 422, "factor: .*greater than 0"),
        (b'{"type": "scale_learning_rate", "factor": NaN}', 422, "factor: .*finite"),
        (b'{"type": "scale_learning_rate", "factor": true}', 422, "factor: .*number"),
        (b'{"type": "stop", "reason": "%b"}' % (b"x" * 5000), 413, "at most 4096 bytes"),
        (endless(), 413, "at most 4096 bytes"),
    ]
    queries = [
        ("/events?type=after_train_itr", 400, "Did you mean 'after_train_iter'"),
        ("/events?type=before_update", 400, "No event of type 'before_update' is recorded"),
        ("/events?since=-1", 400, "since: "),
        ("/events?kind=x", 400, "kind: "),
        ("/curves?points=1000000", 400, "points: "),
        ("/media?seq=1", 404, "No media"),
        ("/commands", 405, "Not Allowed"),
    ]
    async with paused_run() as trainer:
        answers = [(await http.post("/commands", content=b), *rest) for b, *rest in commands]
        answers += [(await http.get(route), *rest) for route, *rest in queries]
        for response, code, cause in answers:
            assert response.status_code == code
            assert re.search(cause, response.json()["error"])
        as_notepad_saves_it = b'\xef\xbb\xbf{\r\n"type": "resume"\r\n}\r\n'
        assert (await http.post("/commands", content=as_notepad_saves_it)).json()["step"] == 3
        assert (await trainer.fitting).status == "finished"


async def test_clients_are_limited_and_a_leaver_frees_its_place(server, http, paused_run):
    async with paused_run():
        with contextlib.ExitStack() as stack:
            clients = [await raw_stream(server, stack) for _ in range(128)]
            assert {code for _, code in clients} == {200}
            assert "limit of 128 streams" in (await http.get("/events")).json()["error"]
            clients[0][0].close()
            assert (await http.post("/commands", json={"type": "validate"})).json()["step"] == 3
            assert (await raw_stream(server, stack))[1] == 200


async def test_a_client_that_never_reads_holds_up_nobody_and_a_slow_one_misses_nothing(server):
    with contextlib.ExitStack() as stack:
        async with ev.testing.Harness(server) as harness:
            await harness.publish(ev.BeforeRun())
            await raw_stream(server, stack)
            async with ev.connect(server.link) as prompt, ev.connect(server.link) as slow:
                await anext(prompt), await anext(slow)
                for step in range(1, 41):  # 20 MB: past every buffer, and the server's memory
                    harness.publish(Milestone(step=step, label="x" * 500_000))
                    assert (await anext(prompt)).step == step
                assert [(await anext(slow)).step for _ in range(40)] == list(range(1, 41))
            await harness.publish(ev.AfterRun())


@pytest.mark.parametrize("journal", [True, False])
async def test_a_client_that_came_first_sees_a_short_run_and_the_next_verb_has_the_port(
    server, journal, monkeypatch, tmp_path
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    trainer = quiet(subscribers=[server], journal=journal)

    async def watch(since):
        return [event async for event in ev.connect(server.url, token=server.token, since=since)]

    fitted, _ = await asyncio.gather(watch(0), trainer.afit(ones(3)))
    assert (steps_in(fitted), fitted[-1].type) == ([1, 2, 3], "after_run")

    proceed = threading.Event()
    trainer.hook(ev.BeforeTest)(lambda event, run: proceed.wait())
    testing = asyncio.create_task(trainer.atest(ones(1)))
    async with ev.connect(server.link, since=fitted[-1].seq) as run:
        assert (await anext(run)).verb == "test"
        proceed.set()
        assert [event.type async for event in run][-1] == "after_run"
    await testing
    left = {*tmp_path.iterdir()} - {*tmp_path.glob("torchinductor_*")}  # torch makes it on import
    assert [path.name for path in left] == ["runs"] * journal


async def test_it_can_join_and_leave_a_running_fit(server, recorder):
    trainer = quiet(subscribers=[recorder], journal=True, max_epochs=10**9)
    fit = asyncio.create_task(trainer.afit(ones(1000)))
    await recorder.wait_for(ev.AfterTrainIter)
    trainer.subscribe(server)
    async with ev.connect(server.link, ev.AfterTrainIter) as run:
        assert (await anext(run)).step == 1
        assert (await run.send(ev.Pause())).applied
    (helper,) = children()
    trainer.remove(server)
    assert await asyncio.to_thread(is_gone, helper)
    trainer.send(ev.Stop())
    assert (await fit).subscribers["MonitorServer"].error is None


async def test_a_crash_of_the_server_is_reported_and_training_goes_on(paused_run, recorder):
    async with paused_run() as trainer:
        os.kill(children()[0], signal.SIGKILL)
        assert "process ended" in (await recorder.wait_for(ev.SubscriberFailed)).error
        trainer.send(ev.Resume())
        assert (await trainer.fitting).step == 10
    assert not Path("run/monitor.json").exists()


def test_a_busy_port_is_refused_at_once_or_reported_in_a_later_verb(server):
    port = int(server.url.rpartition(":")[2])
    for wrong in (port, 70_000, "80"):
        with pytest.raises(ev.ConfigurationError, match=f"cannot listen .* port {wrong!r}"):
            ev.MonitorServer(port=wrong)
    trainer = quiet(subscribers=[server])
    trainer.fit(ones(1))
    with socket.create_server(("127.0.0.1", port)):
        trainer.test(ones(1))
    assert "cannot listen" in trainer.result.subscribers["MonitorServer"].error


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ev.ConfigurationError, match=r"needs uvicorn.*pip install"):
        ev.MonitorServer()


@given(st.lists(st.floats(), max_size=300), st.integers(4, 64))
def test_a_thinned_curve_keeps_its_extremes_and_its_end(values, points):
    curve = Curve()
    for step, value in enumerate(values):
        curve.loose.extend((step, value))
    steps, means, lows, highs = curve.view(points, -math.inf, math.inf)
    finite = {step: value for step, value in enumerate(values) if math.isfinite(value)}
    assert (len(steps) <= points, steps[-1:]) == (True, [*finite][-1:])
    assert all(low <= mean <= high for low, mean, high in zip(lows, means, highs, strict=True))
    if finite:
        assert (min(lows), max(highs)) == (min(finite.values()), max(finite.values()))


def test_a_long_curve_takes_bounded_memory_and_keeps_a_spike():
    curve = Curve()
    for step in range(200_000):
        curve.loose.extend((step, 100 if step == 777 else 1))
        if step % 8192 == 0:
            curve.fold()
    assert len(curve.view(10**6, 0, math.inf)[0]) <= MAX_STRETCHES
    steps, _, _, highs = curve.view(512, 700, 900)
    assert (steps[0] < 700 < 900 <= steps[-1], steps[highs.index(100)]) == (True, 783)


def test_a_worker_that_was_forked_earlier_does_not_hold_the_port(server):
    data = loader(num_workers=1, persistent_workers=True)
    next(iter(data))
    trainer = quiet(subscribers=[server])
    trainer.fit(ones(1))
    trainer.test(ones(1))
    assert trainer.result.subscribers["MonitorServer"].error is None


async def test_silent_clients_are_let_go_and_idle_connections_make_room(monkeypatch):
    monkeypatch.setattr(guard, "SILENCE_S", 0.2)
    monkeypatch.setattr(guard, "MAX_CLIENTS", 1)
    monkeypatch.setattr(guard, "MAX_CONNECTIONS", 4)
    trainer = quiet(journal=True, log_dir="run")
    for _ in range(20):
        trainer.publish(Milestone(label="x" * 10**6))
    await trainer.afit(ones(1))
    listener, url = listen("127.0.0.1", 0)
    address, monitor = Address(url=url, token="t"), folder_monitor(Path("run"), "t")
    serving = asyncio.create_task(monitor.serve(listener, lambda: None))
    with contextlib.ExitStack() as stack:
        assert (await raw_stream(address, stack))[1] == 200
        idle = [socket.create_connection(listener.getsockname()) for _ in range(10)]
        for each in idle:
            stack.enter_context(each)
        assert len([event async for event in ev.connect(address.link, Milestone)]) == 20

        sender = stack.enter_context(socket.create_connection(listener.getsockname()))
        sender.sendall(
            b"POST /commands HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer t\r\n"
            b"Content-Length: 9\r\n\r\n{"
        )
        assert await asyncio.to_thread(sender.recv, 12) == b"HTTP/1.1 408"
        assert len(select.select(idle, [], [], 0)[0]) >= 6  # closed
    monitor.leave_soon()
    await serving


async def test_it_waits_for_a_busy_dashboard_to_see_the_end(http, paused_run, recorder):
    async with paused_run() as trainer:
        await http.get("/status?dashboard")
        trainer.send(ev.Stop())
        await recorder.wait_for(ev.AfterRun)
        await asyncio.sleep(1.5)  # the passing of time is what is tested
        assert (await http.get("/status?dashboard")).json()["status"] == "stopped"
