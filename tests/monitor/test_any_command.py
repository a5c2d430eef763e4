"""Whatever is posted as a command, it is applied as sent or is refused with the reason."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from damage import json_values, one_field_changed, spliced
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import WAIT_S, ones, quiet

import evtrain as ev

commands = st.one_of(
    st.builds(ev.Stop, reason=st.text()),
    *map(st.builds, (ev.Pause, ev.Resume, ev.Save, ev.Validate)),
    st.builds(
        ev.ScaleLearningRate,
        factor=st.floats(0, exclude_min=True, allow_infinity=False),
        optimizer=st.none() | st.text(),
    ),
)


def spoilt(message):
    fields = one_field_changed(message.model_dump(mode="json")) | json_values
    return spliced(message.model_dump_json().encode()) | fields.map(json.dumps).map(str.encode)


def test_any_body_is_applied_as_sent_or_refused_and_the_run_goes_on(server):
    trainer = quiet(subscribers=[server], journal=True, log_dir="run")
    applied, headers = [], {"Authorization": f"Bearer {server.token}"}
    trainer.hook(ev.CommandApplied)(lambda event, run: applied.append(event.command))
    holding = commands.filter(lambda each: not isinstance(each, ev.Stop | ev.Resume))

    @settings(max_examples=200)
    @given(holding.flatmap(spoilt).filter(lambda x: b"stop" not in x and b"resume" not in x))
    def check(body):
        before, response = len(applied), http.post("/commands", content=body)
        if response.status_code != 200:
            assert response.status_code in (400, 413, 422)
            assert response.json()["error"]
        if response.json().get("status") == "applied":
            (command,) = applied[before:]
            assert command.model_dump(exclude_unset=True) == json.loads(body)
        else:
            assert applied[before:] == []

    paused = trainer.send(ev.Pause())
    with (
        ThreadPoolExecutor() as pool,
        httpx2.Client(
            base_url=server.url, headers=headers, trust_env=False, timeout=WAIT_S
        ) as http,
    ):
        fit = pool.submit(trainer.fit, ones(2), ones(1))
        try:
            assert paused.result(WAIT_S).applied
            check()
        finally:
            trainer.send(ev.Stop())
    assert fit.result().status == "stopped"
    assert [event.command for event in ev.replay("run", ev.CommandApplied)] == applied


@given(commands)
def test_a_command_survives_json(command):
    assert ev.parse_event(ev.CommandApplied(command=command).model_dump_json()).command == command


@given(commands.map(lambda each: ev.CommandApplied(command=each)).flatmap(spoilt))
def test_a_spoilt_event_is_parsed_or_refused_clearly(text):
    try:
        event = ev.parse_event(text)
    except ev.ConfigurationError as error:
        assert re.search("not JSON|no event of type|does not fit", str(error))  # noqa: PT017
    else:
        assert event.type == json.loads(text)["type"]


def test_a_reason_with_a_paths_stray_bytes_reaches_the_journal():
    trainer = quiet(journal=True, log_dir="run")
    trainer.send(ev.Stop(reason="caf\udce9 is full"))
    assert trainer.fit(ones(1)).subscribers["Journal"].error is None
    (event,) = ev.replay("run", ev.CommandApplied)
    assert event.command.reason == r"caf\udce9 is full"


@pytest.mark.parametrize(
    ("status", "kind", "body"),
    [
        (200, "text/html", b"<html>Please log in.</html>"),
        (200, "application/json", b"[]"),
        (200, "text/event-stream", b"data: hello\n\n"),
        (404, "application/json", b"[]"),
        (500, "application/json", b"{"),
    ],
)
async def test_another_programs_server_is_a_monitor_error(status, kind, body):
    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Stranger) as stranger:
        threading.Thread(target=stranger.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{stranger.server_port}"
        try:
            async with ev.connect(url, timeout=0) as run:
                for ask in (run.status, lambda: run.send(ev.Save()), lambda: anext(run)):
                    with pytest.raises(ev.MonitorError, match=url):
                        await ask()
        finally:
            stranger.shutdown()
