import asyncio
import contextlib

import httpx2
import pytest
from kit import WAIT_S, ones, quiet

import evtrain as ev


@pytest.fixture
def server():
    return ev.MonitorServer()


@pytest.fixture
async def http(server):
    headers = {"Authorization": f"Bearer {server.token}"}
    options = {"timeout": WAIT_S, "trust_env": False, "limits": httpx2.Limits()}
    async with httpx2.AsyncClient(base_url=server.url, headers=headers, **options) as client:
        yield client


@pytest.fixture
def paused_run(server, recorder):
    """A fit of 10 steps in the folder `run`, held after the third. It is stopped afterwards."""

    @contextlib.asynccontextmanager
    async def paused(**options):
        options = {"journal": True, "checkpoint": True, "log_dir": "run", **options}
        trainer = quiet(subscribers=[server, recorder], **options)
        trainer.hook(ev.AfterTrainIter)(lambda e, run: e.step == 3 and ev.send(ev.Pause()))
        trainer.fitting = asyncio.create_task(trainer.afit(ones(10), ones(1)))
        try:
            await recorder.wait_for(ev.CommandApplied)
            yield trainer
        finally:
            trainer.send(ev.Stop())
            await trainer.fitting

    return paused
