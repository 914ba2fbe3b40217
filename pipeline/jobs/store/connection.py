"""The way to Redis, and the one place where its failures become StoreDown."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from pydantic import SecretStr
from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript
from redis.exceptions import RedisError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from pipeline.config.sections.gateway import GatewaySettings
from pipeline.config.sections.jobs import RedisSettings, host_and_port
from pipeline.jobs.rules.states import StoreDown
from pipeline.jobs.store.keys import Keys
from pipeline.jobs.store.server import socket_path
from pipeline.runtime.sockets import short_path

TIMEOUT = 5.0
_CALLS_AT_ONCE = 32
_CHECK_EVERY = 60.0  # seconds; someone may change an external server's settings while it runs
_NOTHING = "return 0"


@contextmanager
def redis_errors() -> Iterator[None]:
    """Around commands. The library sends with `wait_for`, which in Python 3.11 can swallow a task's cancellation."""
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        yield
    except (RedisError, OSError) as error:
        raise StoreDown(error) from error
    finally:
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError


class _SendsAtOnce(AbstractConnection):
    """Under a timeout, the library sends from a new task, which costs each command three turns of the event loop."""

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        patience, self.socket_timeout = self.socket_timeout, None
        try:
            async with asyncio.timeout(patience):
                await super().send_packed_command(command, check_health)
        except TimeoutError:
            raise RedisTimeoutError("Timeout writing to socket") from None
        finally:
            self.socket_timeout = patience


class RedisConnection:
    def __init__(self, settings: GatewaySettings) -> None:
        assert settings.jobs
        self.external = external = settings.jobs.redis
        self.keys = Keys(external.prefix if external else "ringway")
        self.outage: str | None = None  # while it is known that Redis is down, calls fail without trying
        self._change_failed = False  # a server may answer reads and yet refuse changes
        self.run_id = ""  # of the server, as of the last `check`
        self._checked_at: float | None = None
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._sentinel: Sentinel | None = None
        self._replica_wait = int(external.replica_wait * 1000) if external and external.sentinels else 0
        self._replicas = 1  # that Sentinel might promote, as of the last `check`
        # The library must not retry: only the caller knows whether a change can be made twice.
        options = {"retry": Retry(NoBackoff(), 0), "protocol": 2, "decode_responses": True}
        options |= {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT}
        options |= {"encoding_errors": "surrogatepass"}  # a name that is not Unicode finds nothing
        self.redis: Any = self._connect(external, options) if external else _connect_own(settings, options)
        pool = self.redis.connection_pool
        pool.connection_class = type(pool.connection_class.__name__, (_SendsAtOnce, pool.connection_class), {})

    def _connect(self, server: RedisSettings, options: dict[str, Any]) -> Any:
        if server.tls:
            files = {"ssl_ca_certs": server.ca_file, "ssl_certfile": server.cert_file, "ssl_keyfile": server.key_file}
            options |= {"ssl": True, "ssl_check_hostname": True} | {key: str(to) for key, to in files.items() if to}
        login: dict[str, Any] = {"db": server.db, "username": server.username, "password": _reveal(server.password)}
        if server.host:
            return Redis(host=server.host, port=server.port, **options, **login)
        quick = {"socket_timeout": 1.0, "socket_connect_timeout": 1.0, "password": _reveal(server.sentinel_password)}
        self._sentinel = Sentinel(map(host_and_port, server.sentinels), sentinel_kwargs=options | quick)
        return self._sentinel.master_for(server.master, **options, **login)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Any]:
        """The client, for a few quick commands. Raises StoreDown."""
        async with self._turns:
            if self.outage:
                raise StoreDown(self.outage)
            with redis_errors():
                yield self.redis

    async def change(self, script: AsyncScript, keys: list[str], arguments: list[Any]) -> Any:
        """Run a script. With Sentinel, it counts as failed unless each replica that may be promoted has it."""
        async with self.use():
            if self._checked_at is None:
                await self._count_replicas()
                await self._refuse_eviction()
            try:
                if self._replica_wait:
                    return await self._replicated(str(script.script), keys, arguments)
                return await script(keys, arguments)
            except (RedisError, StoreDown):
                self._change_failed = True
                raise

    async def await_replica(self) -> None:
        """Before telling of a change that an earlier call made, and that may have reached none."""
        if self._replica_wait:
            async with self.use():
                await self._replicated(_NOTHING, [], [])

    @property
    def check_is_due(self) -> bool:
        return self._change_failed or bool(self.external and time.monotonic() - (self._checked_at or 0) > _CHECK_EVERY)

    async def check(self) -> None:
        """Raises StoreDown unless the server is fit to take changes. Asks even during an outage."""
        with redis_errors():
            await self._count_replicas()
            await self._refuse_eviction()
            self.run_id = await self.ask_run_id()
            if self._replica_wait:
                await self._replicated(_NOTHING, [], [])
            else:
                await self.redis.incr(self.keys.probe)
        self._change_failed = False

    async def ask_run_id(self) -> str:
        with suppress(ResponseError):  # an ACL may withhold INFO
            return str((await self.redis.info("server")).get("run_id", ""))
        return ""

    async def _replicated(self, script: str, keys: list[str], arguments: list[Any]) -> Any:
        # WAIT speaks of its own connection's last write. The probe is one, even if the script only reads.
        needed = self._replicas
        pipeline = self.redis.pipeline(transaction=False).eval(script, len(keys), *keys, *arguments)
        answer, _, replicas = await pipeline.incr(self.keys.probe).wait(needed, self._replica_wait).execute()
        if replicas < needed:
            who = f"only {replicas} of {needed} replicas" if replicas else "no replica"
            raise StoreDown(f"{who} took the change within {self._replica_wait} ms (jobs.redis.replica_wait)")
        return answer

    async def _count_replicas(self) -> None:
        """Sentinel promotes among those that it can reach, and by priority before it looks at what they hold.

        So a replica is left out only if most Sentinels say so: the others may be on the far side of a split network.
        """
        if not (self._replica_wait and self._sentinel and self.external):
            return
        sentinels, name = self._sentinel.sentinels, self.external.master
        answers = await asyncio.gather(*(each.sentinel_slaves(name) for each in sentinels), return_exceptions=True)
        views = [answer for answer in answers if isinstance(answer, list)]
        known = {replica["name"] for view in views for replica in view}
        excuses = Counter(replica["name"] for view in views for replica in view if _is_passed_over(replica, view))
        if views:
            self._replicas = max(1, sum(excuses[name] <= len(sentinels) // 2 for name in known))

    async def _refuse_eviction(self) -> None:
        if self.external:
            memory = await self._memory_settings()
            policy = memory.get("maxmemory_policy", "noeviction")
            if policy != "noeviction" and str(memory.get("maxmemory")) != "0":
                raise StoreDown(f"it can evict jobs, since its maxmemory-policy is {policy}; set that to noeviction")
        self._checked_at = time.monotonic()

    async def _memory_settings(self) -> dict[str, Any]:
        """Hosted servers withhold CONFIG, and an ACL may withhold INFO. Empty if both are."""
        with suppress(ResponseError):
            return dict(await self.redis.info("memory"))
        with suppress(ResponseError):
            return {key.replace("-", "_"): value for key, value in (await self.redis.config_get("maxmemory*")).items()}
        return {}

    async def risks(self) -> list[str]:
        """The ways in which an external server is set up to lose jobs when it restarts."""
        if not self.external:
            return []
        async with self.use() as redis:
            await redis.ping()  # so that a refused login is not taken for hidden settings
            try:
                config = await redis.config_get("append*")
            except ResponseError:
                return ["it does not show its settings; see that it has appendfsync always and noeviction"]
        risks = []
        if config.get("appendonly") != "yes":
            risks.append("appendonly is off, so a restart loses jobs")
        elif config.get("appendfsync") != "always":
            risks.append(f"appendfsync is {config.get('appendfsync')}, so a power cut loses changes; set always")
        return risks

    async def close(self) -> None:
        await self.redis.aclose()
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            await sentinel.aclose()


def _is_passed_over(replica: dict[str, Any], all_replicas: list[dict[str, Any]]) -> bool:
    """Whether it is down, or has yet to catch up and would lose to one that has. Both as one Sentinel sees it."""
    up = [each for each in all_replicas if not (each["is_sdown"] or each["is_disconnected"])]
    if replica not in up:
        return True
    # Priority 0 is never promoted, and of the rest the lowest is.
    ranks = [each["slave-priority"] or math.inf for each in up if each["master-link-status"] == "ok"]
    return replica["master-link-status"] != "ok" and (replica["slave-priority"] or math.inf) >= min(ranks, default=0)


def _connect_own(settings: GatewaySettings, options: dict[str, Any]) -> Any:
    path = socket_path(settings)
    if not path.parent.is_dir():
        raise StoreDown("the gateway has never run with jobs")
    return Redis(unix_socket_path=short_path(path), **options)


def _reveal(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None
