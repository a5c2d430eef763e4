"""Checkpoints on a real S3 server: SeaweedFS, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import fsspec
import pytest
import torch
from job import Job
from kit import ROOT, WAIT_S, Scale, adam, at_step, classify, free_ports, loader, ones, quiet
from ranks import mlp, on_ranks, weights_of
from upath import UPath

import evtrain as ev

KEYS = {"AWS_ACCESS_KEY_ID": "evtrain", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    weed = shutil.which("weed") or shutil.which(Path(sys.prefix, "seaweedfs/bin/weed"))
    if weed is None and "EVTRAIN_NEEDS_S3" not in os.environ:
        pytest.skip("SeaweedFS is not installed; `make test` does that if micromamba is there")
    assert weed is not None
    folder = tmp_path_factory.mktemp("s3")
    credentials = [dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))]
    user = {
        "name": "tests",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = [f"-{x}.port{y}" for x in ("s3", "master", "volume", "filer") for y in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json"]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false", "-master.raftHashicorp"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-volume.preStopSeconds=0"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    environment = {
        **KEYS,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            for name, value in environment.items():
                patch.setenv(name, value)
            wait_for_port(ports["-s3.port"], server, folder / "log")
            filesystem = fsspec.filesystem("s3", use_listings_cache=False)
            filesystem.mkdir("bucket")
            yield filesystem
        finally:
            server.kill()


def wait_for_port(port, server, log):
    deadline = time.monotonic() + 2 * WAIT_S
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    pytest.fail(log.read_text())


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}/my run"


def keys(s3, url):
    return sorted(key.partition("my run/")[2] for key in s3.find(url))


def whole(*folders):
    return [
        f"{name}/{file}" for name in folders for file in ("manifest.json", "model.pt", "state.pt")
    ]


def saving_to(url, log_dir=None, **options):
    return quiet(checkpoint=ev.Checkpoint(directory=url, **options), log_dir=log_dir)


def test_another_machine_resumes_exactly_and_finds_the_best(s3, url):
    def job(directory, log_dir, seed):
        return Job(
            "plain", log_dir, seed, checkpoint=ev.Checkpoint("val/loss", directory=directory)
        )

    job(url, "first", 0).fit(max_steps=14, resume="auto")
    resumed, unbroken = job(url, None, 1).fit(resume="auto"), job(None, "whole", 0).fit()
    assert resumed.outcome() == unbroken.outcome()
    assert str(resumed.result.checkpoint) == f"{url}/step-00000030"
    expected = ev.load_weights("whole", best=True)
    torch.testing.assert_close(ev.load_weights(url, best=True), expected, rtol=0, atol=0)
    resumed.trainer.load("best")
    torch.testing.assert_close(resumed.trainer.model.state_dict(), expected, rtol=0, atol=0)
    assert list(Path().rglob("step-*/model.pt")) == list(Path("whole").rglob("model.pt"))


def test_a_folder_counts_only_once_it_has_its_manifest(s3, url):
    saving_to(url).fit(ones(2))
    s3.pipe(f"{url}/step-00000009/model.pt", b"half an upload")
    assert ev.load_weights(url) == {"w": -2}
    saving_to(url, every_n_steps=2).fit(ones(2), ones(1), max_epochs=2, resume="auto")
    assert keys(s3, url) == whole("step-00000004.1")  # saved twice: at its step and at its epoch


def test_damage_falls_back_and_is_set_aside(s3, url, caplog):
    saving_to(url, keep=2).fit(ones(1), max_epochs=2)
    s3.pipe(f"{url}/step-00000002/state.pt", b"PK")
    assert saving_to(url).fit(ones(1), max_epochs=2, resume="auto").step == 2
    assert "state.pt is truncated" in caplog.text
    assert keys(s3, url) == whole("set-aside/step-00000002", "step-00000002")


def test_a_file_larger_than_one_upload(url):
    model = Scale()
    model.register_buffer("ballast", torch.rand(16_000_000))
    quiet(model=model, checkpoint=ev.Checkpoint(directory=url)).fit(ones(1))
    assert torch.equal(ev.load_weights(url)["ballast"], model.ballast)


def test_other_runs_are_refused(s3, url):
    saving_to(url).fit(ones(2))
    with pytest.raises(ev.ConfigurationError, match="another run's checkpoints"):
        saving_to(url).fit(ones(2))
    slower = saving_to(url)
    at_step(slower, 3, lambda: saving_to(url).fit(ones(2), max_epochs=3, resume="auto"))
    with pytest.raises(ev.CheckpointError, match="Another process saves"):
        slower.fit(ones(2), max_epochs=2, resume="auto")
    assert keys(s3, url) == whole("step-00000006")


def test_a_misspelt_bucket_or_wrong_keys_fail_before_training(s3, url):
    for place in ("s3://bucket-with-a-typo/run", UPath(url, key="evtrain", secret="wrong")):
        trainer = saving_to(place)
        with pytest.raises(ev.CheckpointError, match="Could not reach s3://") as caught:
            trainer.fit(ones(1), resume="auto")
        assert (trainer.model.w, "wrong" in str(caught.value)) == (0, False)


def test_kills_during_uploads(url):
    command = [sys.executable, ROOT / "benchmarks/kill_stress.py", "--kills=5", "--directory", url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:8]) == (0, "5 kills,"), done.stderr


def test_a_filesystem_with_real_folders():
    url = f"memory://{uuid.uuid4().hex}/run"
    saving_to(url).fit(ones(2))
    result = saving_to(url).fit(ones(2), max_epochs=2, resume="auto")
    assert [path.name for path in result.checkpoint.parent.iterdir()] == ["step-00000004"]
    assert ev.load_weights(url) == {"w": -4}


def test_ranks_write_their_shards_there_and_resume(s3, url):
    def fit(rank, environment, steps):
        os.environ.update(environment)
        saves = ev.Checkpoint(directory=url, every_n_steps=1)
        trainer = quiet(classify, adam, mlp(), checkpoint=saves, strategy="fsdp2")
        trainer.fit(loader(24, 2), resume="auto", max_steps=steps)
        return weights_of(trainer.model)

    environment = {k: x for k, x in os.environ.items() if k.startswith(("AWS_", "NO_PROXY"))}
    on_ranks(2, fit, environment, 2)
    weights, _ = on_ranks(2, fit, environment, 3)
    assert {key.partition("/")[0] for key in keys(s3, url)} == {"step-00000003"}
    torch.testing.assert_close(ev.load_weights(url), weights, rtol=0, atol=0)
