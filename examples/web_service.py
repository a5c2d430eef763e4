"""A web service that starts runs with `afit` and streams their events.

    python examples/web_service.py
    curl localhost:8000/runs --json '{"epochs": 300, "lr": 0.01}'
    curl --no-buffer localhost:8000/runs/version_0/events           # from the start, then live
    curl --no-buffer localhost:8000/runs/version_0/events?since=90  # after the last `seq` you saw
    curl -X DELETE localhost:8000/runs/version_0                    # stop and save

Ctrl-C or SIGTERM stops and saves every run. It has no login, so it listens on loopback only.
"""

import argparse
import asyncio
import contextlib
import logging
import socket

import torch
import uvicorn
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import evtrain as ev

STREAMED = ev.AfterTrainEpoch, ev.AfterValEpoch, ev.CheckpointSaved, ev.AfterRun


class Job(BaseModel, extra="forbid", strict=True):
    epochs: int = Field(100, ge=1, le=100_000)
    lr: float = Field(0.01, gt=0, le=1)


def spirals(size):
    """Points on two arms that wind around each other, labelled by arm."""
    arm, radius = torch.arange(size) % 2, 0.2 + 1.8 * torch.rand(size)
    angle = torch.pi * (1.5 * radius + arm)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return DataLoader(TensorDataset(points + 0.03 * torch.randn(size, 2), arm), batch_size=64)


def step(model, batch):
    points, arm = batch
    logits = model(points)
    return {"loss": F.cross_entropy(logits, arm), "acc": (logits.argmax(1) == arm).float().mean()}


def make_trainer(job, root):
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    return ev.Trainer(
        model,
        torch.optim.Adam(model.parameters(), lr=job.lr),
        step,
        hparams=job.model_dump(),
        max_epochs=job.epochs,
        num_sanity_val_steps=0,
        default_root_dir=root,
        progress_bar_refresh_rate=0,
    )


class Service:
    def __init__(self, root, max_running):
        self.root, self.max_running = root, max_running
        self.trainers = {}
        self.running = {}  # the task of each run that has not ended
        self.closing = False
        self.app = Starlette(
            routes=[
                Route("/runs", self.start, methods=["POST"]),
                Route("/runs/{name}", self.stop, methods=["DELETE"]),
                Route("/runs/{name}/events", self.events),
            ],
            # With the JSON content type, this keeps other sites' pages from starting runs.
            middleware=[Middleware(TrustedHostMiddleware, ["localhost", "127.0.0.1"])],
            max_body_size=4096,
        )

    async def start(self, request):
        if not request.headers.get("content-type", "").startswith("application/json"):
            raise HTTPException(415, "Send the job as application/json.")
        try:
            job = Job.model_validate_json(await request.body())
        except ValidationError as error:
            raise HTTPException(422, str(error)) from None
        if self.closing:
            raise HTTPException(503, "The service is shutting down.")
        if len(self.running) >= self.max_running:
            raise HTTPException(429, "Too many runs. Stop one, or wait for it to end.")
        trainer = make_trainer(job, self.root)
        name = trainer.log_dir.name
        self.trainers[name] = trainer
        self.running[name] = asyncio.create_task(self.train(name))
        return JSONResponse({"name": name}, 201)

    async def train(self, name):
        try:
            await self.trainers[name].afit(spirals(2048), spirals(512))
        except Exception:  # clients find it in `AfterRun`
            logging.exception("%s failed.", name)
        finally:
            del self.running[name]

    async def events(self, request):
        since = request.query_params.get("since", "0")
        if not (since.isdecimal() and len(since) < 20):
            raise HTTPException(400, "since must be an event's seq, or 0 for all.")
        trainer = self.trainers[self.name_in(request)]

        async def lines():
            # The journal and then the live events, with no gap. A slow client holds up nobody.
            async with trainer.events(*STREAMED, since=int(since)) as stream:
                async for event in stream:
                    yield event.model_dump_json() + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    async def stop(self, request):
        name = self.name_in(request)
        await self.end(name, "a client asked")
        result = self.trainers[name].result
        return JSONResponse({"status": result.status, "step": result.step})

    def name_in(self, request):
        if (name := request.path_params["name"]) not in self.trainers:
            raise HTTPException(404, "There is no such run.")
        return name

    async def end(self, name, reason):
        if task := self.running.get(name):
            self.trainers[name].send(ev.Stop(reason=reason))
            await asyncio.wait([task])  # until it has saved

    async def close(self):
        self.closing = True
        await asyncio.gather(*(self.end(name, "shutdown") for name in self.running))


class Server(uvicorn.Server):
    def __init__(self, service):
        super().__init__(uvicorn.Config(service.app, timeout_graceful_shutdown=5, access_log=False))
        self.service = service

    async def shutdown(self, sockets=None):
        # Not in a lifespan: uvicorn first waits for open streams, and they end with their runs.
        await self.service.close()
        await super().shutdown(sockets)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--root", default=".", help="runs are written to ROOT/runs")
    parser.add_argument("--max-running", type=int, default=2)
    args = parser.parse_args()

    with socket.create_server(("127.0.0.1", args.port)) as listener:
        print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises it again once it is done
            Server(Service(args.root, args.max_running)).run([listener])


if __name__ == "__main__":
    main()
