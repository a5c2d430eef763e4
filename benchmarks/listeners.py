"""Clients of a monitor, in one process without torch. `observed.py` starts it."""

import asyncio
import json
import sys
import time

import evtrain as ev


async def listen(link, connected):
    """How long each step's event took to arrive."""
    delays = []
    async for event in ev.connect(link):
        if isinstance(event, ev.BeforeRun):
            await connected.wait()
        elif isinstance(event, ev.AfterTrainIter):
            delays.append(time.time() - event.time)
            if event.step != len(delays):
                sys.exit(f"A client got step {event.step} in place of {len(delays)}.")
    return delays


async def main(link, count):
    connected = asyncio.Barrier(count + 1)
    clients = asyncio.gather(*(listen(link, connected) for _ in range(count)))
    await connected.wait()
    print("connected", flush=True)
    print(json.dumps(await clients))


if __name__ == "__main__":
    asyncio.run(main(input(), int(sys.argv[1])))
