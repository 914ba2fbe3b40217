"""The main function of a worker process."""

import asyncio
import gc
from functools import partial

from pipeline.model.device import Device, with_news
from pipeline.model.driver import load_driver
from pipeline.ring.channel import Handlers
from pipeline.ring.context import Context
from pipeline.ring.notebook import Notebook
from workers.engine.engine import Engine


async def run(context: Context) -> None:
    rings = context.receive_rings()
    notebook = Notebook(rings.notes)
    engine = Engine(rings, context.counters, partial(context.channel.call, "discovered"))

    gc.freeze()  # for good: a collection writes to what it visits, which a fork then no longer shares

    devices: dict[str, Device] = {}
    in_turn = asyncio.Lock()

    async def configure(news: dict[str, Device | None]) -> None:
        nonlocal devices
        async with in_turn:
            replaced, devices = bool(devices), with_news(devices, news)
            for device in devices.values():
                load_driver(device.driver).notes = notebook
            await engine.configure(list(devices.values()))
        if replaced:
            gc.collect()  # frees the scan groups that the last plan left behind

    queries: Handlers = {name: getattr(engine, name) for name in ("structure", "set_traces", "take_trace")}
    await context.serve({"configure": configure, **queries}, engine.tick)
    await engine.stop()
