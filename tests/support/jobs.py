"""Redis servers, a small plant and job services for tests and benchmarks."""

import asyncio
import subprocess
import textwrap
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import numpy as np
import redis
import yaml

from pipeline.config.load import load_plan, load_settings
from pipeline.config.placement import place
from pipeline.jobs.api import Jobs, JobService, Method, parse_order
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.model.types import DataType, to_bits
from pipeline.publisher.hub import Hub
from tests.support.gateway import eventually, free_port, wait_until

ADMIN = Identity("ada", Role.ADMIN, "test")


class RedisServer:
    """A real redis-server on loopback. Options are as on its command line; `kill` and `start` keep its data."""

    def __init__(self, directory, **options):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.options = {"port": self.port, "bind": "127.0.0.1", "save": "", "appendonly": "yes"}
        self.options |= {"appendfsync": "always"} | {name.replace("_", "-"): to for name, to in options.items()}
        self.client = redis.Redis("127.0.0.1", self.port, decode_responses=True, retry=None)
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.client.close()

    def start(self):
        words = [str(word) for name, value in self.options.items() for word in (f"--{name}", value)]
        self.process = subprocess.Popen(["redis-server", *words], cwd=self.directory, stdout=subprocess.DEVNULL)
        wait_until(self._answers, what="redis-server")
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def settings(self):
        """A `jobs.redis` section with a key prefix of its own."""
        return {"host": "127.0.0.1", "port": self.port, "prefix": uuid.uuid4().hex}

    def is_master(self):
        try:
            return self.client.info("replication")["role"] == "master"
        except redis.ConnectionError:  # Sentinel throws out the clients of a server that it promotes
            return False

    def _answers(self):
        try:
            return self.client.ping()
        except redis.RedisError as error:
            return isinstance(error, redis.AuthenticationError)


def write_config(directory, jobs, recipes=None, name="gateway", **sections):
    directory = Path(directory)
    (directory / "recipes").mkdir(parents=True, exist_ok=True)
    for recipe_id, text in (recipes or {}).items():
        (directory / "recipes" / f"{recipe_id}.yaml").write_text(textwrap.dedent(text))
    jobs = {"stations": {"cell1": {}, "cell2": {}}, "recipes": ["recipes"]} | jobs
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"jobs": jobs, **sections}))
    return path


@asynccontextmanager
async def job_service(directory, redis_settings, **jobs):
    """A service that follows events, with no runner: jobs move only by calls."""
    service = JobService(load_settings(write_config(directory, {"redis": redis_settings, **jobs})))
    following = asyncio.create_task(service.follower.run())
    try:
        await eventually(service.follower.connected.is_set)
        yield service
    finally:
        following.cancel()
        with suppress(asyncio.CancelledError):
            await following
        await service.close()


def order(job_id, work_master=(), priority=None, **parameters):
    return parse_order({"id": job_id, "work_master": work_master or [], "priority": priority, "parameters": parameters})


def _device(**types):
    tags = {
        name: {"address": f"hr{8 * at}", "type": to, "writable": True} for at, (name, to) in enumerate(types.items())
    }
    return {"driver": "modbus", "host": "127.0.0.1", "tags": tags}


DEVICES = {"oven": _device(temp="float32", heat="int16", fan="int16", count="int32"), "belt": _device(speed="int16")}


class Cell:
    """The jobs surface in this process, on a hub whose devices the test plays."""

    def __init__(self, directory, redis_settings, recipes=None, name="gateway", **jobs):
        self.path = write_config(directory, {"redis": redis_settings, **jobs}, recipes, name, devices=DEVICES)
        self.hub = Hub(place(load_plan(self.path)))
        self.jobs = Jobs(self.hub)
        self.hub.surfaces.append(self.jobs)
        self.service = self.jobs.service
        self.writes = []  # (tag, value) for all that reached a device
        self.answers = {}  # by tag: a status, or a future of one
        for device in self.hub.plan.devices.values():
            self.hub.writes.senders[device.index] = self._send
            for tag in device.tags:
                self.set(f"{device.name}.{tag.name}", 0)

    async def __aenter__(self):
        await self.jobs.prepare()
        await self.jobs.start()
        await eventually(self.service.follower.connected.is_set)
        return self

    async def __aexit__(self, *_):
        await self.jobs.stop()

    def set(self, name, value, code=status.GOOD):
        slots = np.array([self.hub.table.slot_of[name]])
        batch = Batch.null(slots, self.hub.table.types[slots], code)
        batch.bits[:] = to_bits(np.array([value], DataType(batch.types[0]).dtype))
        self.hub.emit(batch)

    async def crash(self):
        """Stop as a killed process does: nothing more reaches Redis or a device."""
        await self.jobs.runner._chores.cancel()
        await self.jobs.runner._executions.cancel()

    def reload(self):
        self.hub.prepare_reload(place(load_plan(self.path), self.hub.plan))()

    async def submit(self, job_id, work_master=(), who=ADMIN, station="cell1", **rest):
        return await self.service.call(who, Method.StoreAndStart, order(job_id, work_master, **rest), station)

    async def call(self, method, job_id, who=ADMIN, **options):
        return await self.service.call(who, Method[method], job_id, **options)

    async def reaches(self, job_id, state, *steps):
        """The response, once the job is in that state and those steps, with no duty left."""

        async def there():
            response = await self.service.response(ADMIN, job_id)
            settled = response.job.state.name == state and not response.job.duties
            return settled and (not steps or set(response.steps) == set(steps)) and response

        return await eventually(there, what=f"{job_id} to be {state} {steps}")

    async def waits_on(self, name):
        """Until a recipe watches the tag."""
        await eventually(lambda: self.hub.table.slot_of[name] in self.hub.watches._callbacks)

    async def _send(self, items, *_):
        [(slot, _, value)] = items
        name = self.hub.table.names[slot]
        self.writes.append((name, value))
        answer = self.answers.get(name, status.GOOD)
        return [await answer if isinstance(answer, asyncio.Future) else answer]
