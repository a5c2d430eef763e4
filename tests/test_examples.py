"""The examples, run small as people run them, and the language model against a plain loop."""

import asyncio
import contextlib
import importlib.util
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import torch
from kit import QUIET, ROOT, WAIT_S, at_step, board, curve, record

import evtrain as ev

EXAMPLES = ROOT / "examples"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # as in this process, so that the bits agree


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | ONE_THREAD,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr  # a subscriber's failure would not change the status
    return done.stdout


def imported(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def number_after(label, text):
    return float(re.search(rf"{label} ([\d.]+)", text)[1])


# The language model

SMALL = "--steps=4", "--accumulate=2", "--max-tokens=12", "--held-out=4"


@pytest.fixture(scope="module")
def lora():
    example = imported("finetune_lora")
    try:
        example.load_tokenizer()
        example.load_model()
    except OSError as error:
        if os.environ.get("EVTRAIN_NEEDS_HUB"):
            raise
        pytest.skip(f"{example.MODEL} cannot be downloaded: {str(error).splitlines()[0]}")
    return example


@pytest.fixture(scope="module")
def unbroken(lora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    out = python(EXAMPLES / "finetune_lora.py", *SMALL, cwd=folder)
    return SimpleNamespace(out=out, log_dir=folder / "runs/version_0")


def test_lora_lowers_the_perplexity_and_its_checkpoint_loads_back(unbroken):
    before, after = (number_after(f"Perplexity {at}:", unbroken.out) for at in ("before", "after"))
    assert after < 0.95 * before
    logged = dict(curve(unbroken.log_dir, "val/perplexity"))
    assert min(logged.values()) == pytest.approx(after, abs=0.01)
    losses = dict(curve(unbroken.log_dir, "val/loss"))
    assert logged == pytest.approx({at: math.exp(loss) for at, loss in losses.items()}, rel=1e-5)
    assert re.search(r"Sample: When a function is called, \w+", unbroken.out)
    assert [sample.step for sample in board(unbroken.log_dir).Tensors("val/sample")] == [2, 4]


def test_lora_checkpoints_hold_only_the_adapter(unbroken):
    weights = ev.load_weights(unbroken.log_dir)
    assert len(weights) == 6 * 4 * 2  # layers, projections, and each one's A and B
    assert all(".lora_" in name and weight.any() for name, weight in weights.items())
    files = (unbroken.log_dir / "checkpoints/step-00000004").iterdir()
    assert sum(file.stat().st_size for file in files) < 8e6  # with Adam's state; the base is 328e6


def test_lora_resumes_to_the_same_adapter(lora, unbroken, monkeypatch):
    make_trainer, trained = lora.make_trainer, []

    def interrupted(*arguments, **settings):
        trainer = make_trainer(*arguments, **settings)
        at_step(trainer, 1, lambda: signal.raise_signal(signal.SIGTERM))
        trainer.hook(ev.AfterUpdate)(lambda event, run: trained.append(event.step))
        return trainer

    monkeypatch.setattr(lora, "make_trainer", interrupted)
    with pytest.raises(SystemExit):
        lora.main([*SMALL, "--log-dir=job"])
    assert trained == [1]
    lora.main([*SMALL, "--log-dir=job"])
    assert trained == [1, 2, 3, 4]
    expected = ev.load_weights(unbroken.log_dir)
    torch.testing.assert_close(ev.load_weights("job"), expected, rtol=0, atol=0)
    for tag in "train/loss", "val/perplexity":
        assert curve("job", tag) == curve(unbroken.log_dir, tag)


def test_lora_reads_a_text_file_and_refuses_an_unusable_one(lora, capsys):
    first, second = "Un café très fort, " * 3, "one two three four\r\nfive six seven eight"
    Path("my text").write_bytes(f"\ufeff{first}\r\n\r\n{second}\r\n \r\nshort\n\n{first}".encode())
    paragraphs = lora.read_paragraphs(Path("my text"))
    assert sorted(paragraphs) == [first.strip(), "one two three four five six seven eight"]
    for name, message in ("my text", "cannot hold out 32 of 2"), ("absent", "cannot read absent"):
        with pytest.raises(SystemExit):
            lora.main(["--text", name])
        assert message in capsys.readouterr().err


def uneven_batches(lora, batch_size, rows):
    """Rows of 2 to 9 words, so that batches differ in their padding and in their weight."""
    paragraphs = lora.read_paragraphs()[:rows]
    texts = [" ".join(each.split()[: 2 + 3 * i % 8]) for i, each in enumerate(paragraphs)]
    return lora.make_loader(texts, lora.load_tokenizer(), batch_size, max_tokens=10)


def fit_adapter(lora, data, **settings):
    """Each step's loss and gradients, and the final weights."""
    torch.manual_seed(0)
    model, gradients = lora.load_model(), []
    trainer = lora.make_trainer(model, 3e-3, device="cpu", **settings)
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    events = record(trainer, ev.AfterTrainIter)

    @trainer.hook(ev.BeforeUpdate)
    def keep_gradients(event, run):
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in adapter]))

    trainer.fit(data, [next(iter(data))])
    return [e.metrics["train/loss"] for e in events if e.updated], gradients, adapter


def test_lora_losses_match_a_hand_written_loop(lora):
    data = uneven_batches(lora, batch_size=2, rows=20)
    losses, _, trained = fit_adapter(lora, data)

    torch.manual_seed(0)
    model, expected = lora.load_model(), []
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapter, lr=3e-3)
    scheduler = lora.get_cosine_schedule_with_warmup(optimizer, 1, 10)
    for batch in data:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimizer.step()
        scheduler.step()
        expected.append(loss.item())
    assert losses == expected
    torch.testing.assert_close(trained, adapter, rtol=0, atol=0)


def test_lora_accumulating_four_matches_one_batch_four_times_the_size(lora):
    small, large = (uneven_batches(lora, size, rows=24) for size in (2, 8))
    assert len({batch.attention_mask.sum().item() for batch in small}) > 3
    losses, gradients, _ = fit_adapter(lora, small, accumulate_grad_batches=4)
    expected_losses, expected_gradients, _ = fit_adapter(lora, large)
    assert len(losses) == 3
    assert losses == pytest.approx(expected_losses, abs=2e-5)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


# The GAN, the sweep and the alerts


def test_the_gan_finds_the_modes():
    out = python(EXAMPLES / "gan.py", "--steps=400")
    before, after = re.findall(r"(\d) of 8 modes, (\d+)%", out)
    assert before == ("0", "0")
    assert int(after[0]) >= 7
    assert int(after[1]) >= 30


def test_the_gan_updates_its_critic_five_times_a_step():
    trainer = imported("gan").make_trainer(**QUIET)
    updates = record(trainer, ev.BeforeUpdate)
    assert trainer.fit([torch.randn(16, 2)] * 3).step == 3
    assert [update.optimizer for update in updates] == (["critic"] * 5 + ["generator"]) * 3


def test_the_sweep_cuts_poor_trials_short():
    out = python(EXAMPLES / "optuna_sweep.py", "--trials=10", "--epochs=6")
    runs = [[*ev.replay(folder, ev.AfterRun)][-1] for folder in Path("runs").iterdir()]
    stopped = [run for run in runs if run.status == "stopped"]
    assert len(stopped) == number_after("Pruned", out) >= 3
    assert all(run.epoch < 6 for run in stopped)
    assert sum(run.step for run in runs) == 22 * number_after("Ran", out)  # not one step more
    assert number_after("Best accuracy:", out) > 92


def test_the_alert_tests_pass_without_this_projects_configuration():
    shutil.copy(EXAMPLES / "test_alerts.py", ".")
    assert "5 passed" in python("-m", "pytest", "test_alerts.py")


# The web service


@contextlib.asynccontextmanager
async def service():
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, EXAMPLES / "web_service.py", "--port=0"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | ONE_THREAD,
    )
    try:
        url = (await process.stdout.readline()).decode().split()[-1]
        async with httpx2.AsyncClient(base_url=url, timeout=WAIT_S, trust_env=False) as client:
            yield process, client
    finally:
        if process.returncode is None:
            process.kill()
        _, errors = await process.communicate()
    assert b"Traceback" not in errors, errors.decode()


async def start(client, epochs):
    response = await client.post("/runs", json={"epochs": epochs})
    assert response.status_code == 201
    return response.json()["name"]


async def events_of(client, name, since=0):
    async with client.stream("GET", f"/runs/{name}/events", params={"since": since}) as response:
        async for line in response.aiter_lines():
            yield ev.parse_event(line)


async def read(client, name, since=0, count=None):
    events = []
    async with contextlib.aclosing(events_of(client, name, since)) as stream:
        async for event in stream:
            events.append(event)
            if len(events) == count:
                break
    return events


async def test_the_service_streams_runs_and_refuses_bad_requests():
    async with service() as (_, client):
        short = await start(client, epochs=10)
        live = await read(client, short)
        validations = [event for event in live if isinstance(event, ev.AfterValEpoch)]
        assert [event.epoch for event in validations] == [*range(10)]
        assert validations[-1].metrics["val/acc"] > 0.9
        assert live[-1].status == "finished"
        assert await read(client, short) == live  # for one who comes after the end
        assert await read(client, short, since=live[-1].seq) == []
        # It answers once the run has given up its place.
        assert (await client.delete(f"/runs/{short}")).json()["status"] == "finished"

        long, _ = [await start(client, epochs=100_000) for _ in range(2)]
        first = await read(client, long, count=5)
        second = await read(client, long, since=first[-1].seq, count=20)
        responses = [
            await client.post("/runs", json={}),
            await client.post("/runs", json={"epochs": 0}),
            await client.post("/runs", json={"epoch": 3}),
            await client.post("/runs", json=[]),
            await client.post("/runs", content="{", headers={"content-type": "application/json"}),
            await client.post("/runs", content="{}"),
            await client.post("/runs", json={"lr": "1" * 5000}),
            await client.get(f"/runs/{long}/events?since=-1"),
            await client.get("/runs/absent/events"),
            await client.delete("/runs/absent"),
        ]
        statuses = [response.status_code for response in responses]
        assert statuses == [429, 422, 422, 422, 422, 415, 413, 400, 404, 404]

        ended = (await client.delete(f"/runs/{long}")).json()
        whole = await read(client, long)
        assert whole[:25] == first + second
        assert ended == {"status": "stopped", "step": whole[-1].step}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
async def test_the_service_stops_and_saves_its_runs_as_it_shuts_down(number):
    async with service() as (process, client):
        names = [await start(client, epochs=100_000) for _ in range(2)]
        streams = [events_of(client, name) for name in names]
        for stream in streams:
            await anext(stream)
        process.send_signal(number)
        endings = [[event async for event in stream][-1] for stream in streams]
        await process.wait()
    for name, ending in zip(names, endings, strict=True):
        assert (type(ending), ending.status) == (ev.AfterRun, "stopped")
        assert Path(f"runs/{name}/checkpoints/step-{ending.step:08}/manifest.json").exists()
