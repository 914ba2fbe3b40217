"""The driver against node-opcua. Single reads and writes are in the contract suite."""

import asyncio
import re
import shutil
import stat
import time
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from asyncua import Client, ua

from pipeline.cli.commissioning.reading_values import values_of
from pipeline.model import status
from pipeline.model.driver import LinkError, load_driver
from pipeline.model.types import DataType
from tests.support.drivers import connected, tag
from tests.support.gateway import Gateway, eventually
from tests.support.node_device import NodeDevice, address
from tests.support.proxy import HOST, FaultProxy
from workers.opcua import browsing, stream, trust
from workers.opcua.session import Session

PERIOD = 0.05
LIMIT = 500


@pytest.fixture(scope="module")
def shared_device(tmp_path_factory):
    with NodeDevice(tmp_path_factory.mktemp("node"), limit=LIMIT) as device:
        yield device


@pytest.fixture
def device(shared_device):
    shared_device.end_subscriptions()  # those that a cut link left behind
    return shared_device


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def proxy(device):
    with FaultProxy(device.port) as proxy:
        yield proxy


class Watcher:
    """Subscribes as the engine does, to new Int32 variables that start at 0."""

    def __init__(self, device, session, count, folder="Watched"):
        self.device, self.session, self.link = device, session, session.link
        self.names = [f"{folder}/{uuid.uuid4().hex}" for _ in range(count)]
        self.tags = [tag(address(name)) for name in self.names]
        self.values, self.facts, self.gaps = defaultdict(list), {}, []
        self.after_losses, self.times = [], {}  # rows with their values; by value
        self.link.on_gap = lambda: self.gaps.append(None)
        for row in range(count):
            self.put(row, 0)

    def put(self, row, value, *more):
        self.device.put(self.names[row], "Int32", value, *more)

    def push(self, rows, reading):
        assert len(set(rows.tolist())) == len(rows)
        for at, (row, value) in enumerate(zip(rows.tolist(), values_of(reading), strict=True)):
            self.values[row].append(value)
            self.facts[row] = int(reading.status[at]), int(reading.time[at])
            self.times[str(value)] = reading.time[at] / 1e9
            if reading.missed_since is not None:
                self.after_losses.append((row, value))

    async def subscribe(self):
        await self.link.subscribe(self.tags, PERIOD, self.push)

    async def sees(self, row, value):
        await eventually(lambda: self.values[row][-1:] == [value], what=f"{value} in {self.values}")

    async def reconnect(self):
        await eventually(lambda: self.session.losses)
        self.session.losses.clear()
        await self.link.close()
        self.values.clear()
        await self.link.open()
        await self.subscribe()


@asynccontextmanager
async def watching(device, port=None, count=2, folder="Watched", **keys):
    keys = {"security": "none", "connect_timeout": 60.0} | keys
    async with connected("opcua", host=HOST, port=port or device.port, **keys) as session:
        watcher = Watcher(device, session, count, folder)
        await watcher.subscribe()
        for row in range(count):
            await watcher.sees(row, 0)
        yield watcher


async def lose_a_message(watcher, proxy, value):
    """The server sends a value, and the link is cut before it arrives."""
    await eventually(lambda: not watcher.device.unacknowledged())
    while True:
        proxy.hold_replies()
        watcher.put(0, value)
        await asyncio.sleep(10 * PERIOD)
        if watcher.device.unacknowledged():
            break
        proxy.heal()  # a keep-alive had used up the Publish request
        await watcher.sees(0, value)
        watcher.put(0, 0)
        await watcher.sees(0, 0)
        await eventually(lambda: not watcher.device.unacknowledged())
    proxy.stop()
    proxy.start()


async def test_status_and_source_time_pass_unchanged(device):
    async with watching(device) as watcher:
        for value, code in enumerate([0x00960000, 0x40940000, 0x808C0000], 1):
            watcher.put(0, value, code, 1_700_000_000_123 + value)
            expected = code, (1_700_000_000_123 + value) * 10**6
            await eventually(lambda expected=expected: watcher.facts[0] == expected)
        assert watcher.values[0] == [0, 1, 2, None]


async def test_calls_stay_within_the_limits_and_each_item_has_its_result(device, monkeypatch):
    device.fill("Bulk", 2 * LIMIT + 1)
    device.put("Locked", "Int32", 1, 0, None, "CurrentRead")
    good = [tag(address(f"Bulk/v{at}"), "int32") for at in range(2 * LIMIT + 1)]
    async with connected("opcua", host=HOST, port=device.port, security="none") as session:
        watcher = Watcher(device, session, 0)
        watcher.tags = [*good, tag(address("Later")), tag("nsu=urn:absent;i=1")]
        device.calls()
        await watcher.subscribe()
        await eventually(lambda: len(watcher.values) == len(watcher.tags))
        assert [watcher.values[row] for row in range(len(good))] == [[row] for row in range(len(good))]
        assert watcher.facts[len(good)][0] == watcher.facts[len(good) + 1][0] == status.BAD_NODE_ID_UNKNOWN
        statuses = await session.write((tag(address("Locked"), "int32"), 2), *((each, -1) for each in good))
        assert statuses == [status.BAD_NOT_WRITABLE] + [status.GOOD] * len(good)
        calls = device.calls()
        assert calls.count("Write") == calls.count("CreateMonitoredItems") == 3
        device.put("Later", "Int32", 9)
        monkeypatch.setattr(stream, "_ASK_AGAIN", 0)
        await watcher.sees(len(good), 9)


@pytest.mark.parametrize(
    ("limits", "subscriptions"),
    [
        ({"maxMonitoredItemsPerSubscription": 2}, 3),
        ({"maxMonitoredItemsPerSubscription": 2, "maxSubscriptionsPerSession": 2}, 2),
        ({"maxSubscriptionsPerSession": 0}, 0),
    ],
    ids=["more subscriptions", "then polling", "only polling"],
)
async def test_tags_past_the_limits_of_subscriptions_get_their_values_also_after_a_cut(
    device, proxy, limits, subscriptions
):
    device.limit(limits)
    try:
        async with watching(device, proxy.port, count=5) as watcher:
            assert device.subscriptions() == subscriptions
            for value in (1, 2):
                for row in range(5):
                    watcher.put(row, 10 * value + row)
                for row in range(5):
                    await watcher.sees(row, 10 * value + row)
                proxy.hang_up()
                await watcher.reconnect()
            assert device.subscriptions() == subscriptions and not watcher.gaps
    finally:
        device.limit({"maxMonitoredItemsPerSubscription": 100_000, "maxSubscriptionsPerSession": 10})


async def test_closing_frees_the_subscription_and_is_no_gap(device):
    before = device.subscriptions()
    async with watching(device) as watcher:
        assert device.subscriptions() == before + 1
    await eventually(lambda: device.subscriptions() == before)
    assert not watcher.gaps and not watcher.session.losses


@pytest.mark.parametrize("security", ["none", "encrypt"])
async def test_what_a_cut_link_missed_is_replayed(device, proxy, security):
    async with watching(device, proxy.port, security=security, server_certificate=device.certificate()) as watcher:
        await lose_a_message(watcher, proxy, 1)
        for value in (2, 3):
            watcher.put(0, value)
            await asyncio.sleep(10 * PERIOD)
        device.calls()
        await watcher.reconnect()
        await watcher.sees(0, 3)
        assert watcher.values == {0: [1, 2, 3], 1: [0]}
        calls = device.calls()
        assert "Republish" in calls and "CreateSubscription" not in calls
        assert not watcher.gaps and not watcher.after_losses


async def test_a_message_that_cannot_be_replayed_is_a_gap(device, proxy):
    async with watching(device, proxy.port) as watcher:
        await lose_a_message(watcher, proxy, 1)
        device.forget_messages()
        await watcher.reconnect()
        await watcher.sees(0, 1)
        await watcher.sees(1, 0)
        assert watcher.values[0] == [1]  # the old value was never Good again
        assert len(watcher.gaps) == 1 and sorted(watcher.after_losses) == [(0, 1), (1, 0)]


async def test_a_missed_sequence_number_is_asked_for_again(device, monkeypatch):
    async with watching(device) as watcher:
        take, dropped = stream.Stream._take, []

        async def drop_one(self, body, *times):
            if dropped or stream.parse_published(body).message.keep_alive:
                return await take(self, body, *times)
            dropped.append(body)
            return []

        monkeypatch.setattr(stream.Stream, "_take", drop_one)
        watcher.put(0, 1)
        await eventually(lambda: dropped)
        watcher.put(0, 2)
        await watcher.sees(0, 2)
        assert watcher.values[0] == [0, 1, 2]
        assert not watcher.gaps


async def test_a_subscription_that_the_server_ended_is_made_anew(device):
    async with watching(device) as watcher:
        device.end_subscriptions()
        watcher.put(0, 5)
        await watcher.sees(0, 5)
        assert len(watcher.gaps) == 1


async def test_a_session_that_the_server_dropped_is_made_anew_without_losing_the_device(device):
    async with watching(device) as watcher:
        watcher.link.on_lost = (lost := []).append
        device.end_sessions()
        watcher.put(0, 5)
        await watcher.reconnect()
        await watcher.sees(0, 5)
        assert len(watcher.gaps) == 1 and not lost and (0, 5) in watcher.after_losses


async def test_an_overflow_while_the_link_was_cut_is_a_gap(device, proxy):
    async with watching(device, proxy.port, queue_size=2) as watcher:
        await lose_a_message(watcher, proxy, 1)
        for value in range(2, 8):
            watcher.put(0, value)
            await asyncio.sleep(4 * PERIOD)
        await watcher.reconnect()
        await watcher.sees(0, 7)
        assert len(watcher.gaps) == (watcher.values[0] != list(range(1, 8)))
        assert watcher.after_losses == [(0, watcher.values[0][-2])] * len(watcher.gaps)


async def test_a_server_that_gives_no_source_times_is_asked_for_its_own(device, proxy):
    device.calls()
    async with watching(device, proxy.port):
        assert "ModifyMonitoredItems" not in device.calls()
    async with watching(device, proxy.port, folder="Undated") as watcher:
        await eventually(lambda: "ModifyMonitoredItems" in device.calls())
        await lose_a_message(watcher, proxy, 1)
        spans = {}
        for value in (2, 3):
            before = time.time()
            watcher.put(0, value)
            await asyncio.sleep(2)
            spans[str(value)] = before, time.time()
        await watcher.reconnect()
        await watcher.sees(0, 3)
        assert watcher.values[0] == [1, 2, 3] and not watcher.after_losses
        assert spans["2"][0] - 1 < watcher.times["2"] < watcher.times["3"] - 1 < spans["3"][1]


async def test_one_subscription_that_vanishes_among_others_is_made_anew(device):
    async with watching(device) as watcher:
        other = Watcher(device, watcher.session, 1)
        await other.link.subscribe(other.tags, 2 * PERIOD, other.push)
        await other.sees(0, 0)
        await other.link._stream._delete(other.link._stream._subscriptions[1].id)
        other.put(0, 6)
        await other.sees(0, 6)
        assert len(other.gaps) == 1


async def test_tags_that_changed_while_the_link_was_cut_get_a_new_subscription(device, proxy):
    async with watching(device, proxy.port) as watcher:
        before = device.subscriptions()
        proxy.hang_up()
        watcher.put(1, 4)
        watcher.tags = watcher.tags[1:]
        await watcher.reconnect()
        await watcher.sees(0, 4)
        await eventually(lambda: watcher.gaps and device.subscriptions() == before)
        assert watcher.values == {0: [4]}


async def test_a_silent_server_is_noticed(device, proxy):
    async with watching(device, proxy.port) as watcher:
        watcher.link._session.settings = watcher.session.settings.model_copy(update={"timeout": 0.5})
        proxy.hold_replies()
        assert "no reply within" in (await eventually(lambda: watcher.session.losses))[0]


async def test_a_server_that_has_stopped_work_counts_as_lost(device):
    async with watching(device) as watcher:
        try:
            device.state("Suspended")
            assert "the server's state is Suspended" in (await eventually(lambda: watcher.session.losses))[0]
            await watcher.link.close()
            with pytest.raises(LinkError, match="Suspended"):
                await watcher.link.open()
        finally:
            device.state("Running")


async def test_a_namespace_that_appears_later_is_found(device, monkeypatch):
    monkeypatch.setattr(stream, "_ASK_AGAIN", 0)
    async with connected("opcua", host=HOST, port=device.port, security="none") as session:
        watcher = Watcher(device, session, 0)
        watcher.tags = [tag("nsu=urn:late;s=a")]
        await watcher.subscribe()
        await watcher.sees(0, None)
        device.add_namespace("urn:late", "a", 7)
        await watcher.sees(0, 7)


async def test_namespaces_that_are_numbered_anew_end_the_subscriptions(device):
    async with watching(device) as watcher:
        watcher.link._session.namespaces.reverse()
        assert "namespaces" in (await eventually(lambda: watcher.session.losses))[0]
        await watcher.reconnect()
        await watcher.sees(0, 0)
        assert len(watcher.gaps) == 1


async def test_subscriptions_are_not_taken_for_those_of_a_session_that_was_cut_while_opening(device, monkeypatch):
    """After a restart the server may give their ids to others."""
    async with watching(device) as watcher:
        session = watcher.link._session
        session.fail("cut")
        await watcher.link.close()
        session._resumable = False  # as when the server has restarted

        async def cut(self):
            raise self.fail("cut again")

        with monkeypatch.context() as patch, pytest.raises(LinkError):
            patch.setattr(Session, "_learn_server", cut)
            await watcher.link.open()
        device.calls()
        await watcher.reconnect()
        await watcher.sees(0, 0)
        assert "Republish" not in device.calls()
        assert len(watcher.gaps) == 1


async def test_old_values_stay_bad_if_the_server_publishes_nothing_after_a_cut(device, proxy, monkeypatch):
    async with watching(device, proxy.port) as watcher:
        proxy.hang_up()
        catch_up = stream.Stream._catch_up

        async def impatiently(self, subscription):
            self._session.settings = self._session.settings.model_copy(update={"timeout": 2.5})
            await catch_up(self, subscription)

        monkeypatch.setattr(stream.Stream, "_catch_up", impatiently)
        monkeypatch.setattr(stream.Stream, "_publish", lambda self: asyncio.Event().wait())
        with pytest.raises(LinkError):
            await watcher.reconnect()
        assert not watcher.values


async def test_discovery_pages_through_a_subtree(device, monkeypatch):
    device.fill("Plant/Big", 5001)
    device.put("Plant/Line 1/a.b", "Double", 1.5)
    device.put("Plant/Line 1/a b", "String", ["x"], 0, None, "CurrentRead")
    keys = {"host": HOST, "port": device.port, "security": "none"}
    async with connected("opcua", mirror=address("Plant"), **keys) as session:
        device.calls()
        tags = {each.name: each for each in await session.link.discover()}
        assert device.calls().count("BrowseNext") == 1
    assert len(tags) == 5003
    assert tags["Big.v5000"] == tag(address("Plant/Big/v5000"), "int32")._replace(name="Big.v5000")
    monkeypatch.setattr(browsing, "PAGE", 1)  # two folders now want the server's one continuation point
    device.fill("Small/A", 3)
    device.fill("Small/B", 3)
    async with connected("opcua", mirror=address("Small"), **keys) as session:
        assert len(await session.link.discover()) == 6
    async with connected("opcua", mirror=address("Plant/Line 1"), mirror_writable=True, **keys) as session:
        found = {each.address[-3:]: each.spec for each in await session.link.discover()}
    assert [(spec.type, spec.writable) for spec in (found["a.b"], found["a b"])] == [
        (DataType.FLOAT64, True),
        (DataType.UNKNOWN, False),
    ]
    async with connected("opcua", mirror=address("Nowhere"), **keys) as session:
        with pytest.raises(LinkError, match="BadNodeIdUnknown"):
            await session.link.discover()


async def refusal(port, **keys):
    with pytest.raises(LinkError) as raised:
        async with connected("opcua", host=HOST, port=port, **keys):
            pass
    return str(raised.value)


async def test_a_server_is_refused_until_its_fingerprint_is_in_the_config(device, proxy):
    login = {"username": "ann", "password": "sesame"}
    device.calls()
    message = await refusal(proxy.port, **login)
    assert "not trusted yet" in message
    assert "not the one in the config" in await refusal(proxy.port, server_fingerprint="0" * 64, **login)
    assert "not trusted yet" in await refusal(proxy.port, security="none", **login)
    assert "ActivateSession" not in device.calls()
    fingerprint = re.search(r"server_fingerprint: (\w+)", message)[1]
    for security in ("none", "sign", "encrypt"):
        proxy.sent.clear()
        async with watching(device, proxy.port, security=security, server_fingerprint=fingerprint, **login):
            assert b"sesame" not in b"".join(proxy.sent)
            assert (b"Watched" in b"".join(proxy.sent)) == (security != "encrypt")
    assert "check `username`" in await refusal(proxy.port, server_fingerprint=fingerprint, username="ann", password="x")
    assert stat.S_IMODE(Path("state/opcua-client/client.key").stat().st_mode) == 0o600


async def test_an_expired_server_certificate_is_refused(device, monkeypatch):
    class Future(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(UTC) + timedelta(days=40 * 365)

    monkeypatch.setattr(trust, "datetime", Future)
    assert "is valid only from" in await refusal(device.port, server_certificate=device.certificate())
    async with watching(device, security="encrypt", server_certificate=device.certificate(), check_dates=False):
        pass


async def test_the_keys_of_the_channel_are_renewed(device, monkeypatch):
    async with watching(device, security="encrypt", server_certificate=device.certificate()) as watcher:
        client, renewals = watcher.link._session._client, []
        renew = client.renew_channel

        async def counted():
            renewals.append(await renew())
            client.secure_channel_timeout = 3_600_000

        monkeypatch.setattr(client, "renew_channel", counted)
        client.secure_channel_timeout = 1
        await eventually(lambda: renewals)
        for value in (1, 2):
            watcher.put(0, value)
            await watcher.sees(0, value)
        assert not watcher.session.losses


async def test_the_simulator_moves_and_offers_no_secure_endpoint():
    with load_driver("opcua").simulate(HOST, 0) as simulation:
        assert "no SignAndEncrypt endpoint" in await refusal(simulation.keys["port"])
        async with connected("opcua", **simulation.keys) as session:
            watcher = Watcher(None, session, 0)
            watcher.tags = [tag(simulation.tags["pressure"]["address"])]
            await watcher.subscribe()
            await eventually(lambda: len(set(watcher.values[0])) > 2)
            assert await session.write((tag(simulation.tags["tool"]["address"], "string"), "Lid")) == [status.GOOD]


async def test_a_gateway_mirrors_a_server_through_a_cut_link_and_a_restart(tmp_path):
    with NodeDevice(tmp_path / "node", trusting=False) as device, FaultProxy(device.port) as proxy:
        device.put("Cell/Oven/temp", "Double", 21.5)
        keys = {"driver": "opcua", "endpoint": f"opc.tcp://{HOST}:{proxy.port}", "poll": "100ms"}
        keys |= {"server_certificate": device.certificate(), "mirror": address("Cell"), "mirror_writable": True}
        with Gateway(tmp_path / "gateway", {"devices": {"plc": keys}}) as gateway:
            await eventually(lambda: "make the server trust" in gateway.log())
            own = gateway.state_dir / "opcua-client/client.der"
            assert str(own) in gateway.log()
            for rejected in (tmp_path / "node/pki/rejected").iterdir():
                shutil.move(rejected, tmp_path / "node/pki/trusted/certs")
            device.kill()
            device.start()
            device.put("Cell/Oven/temp", "Double", 21.5)
            async with Client(gateway.url, timeout=60, watchdog_intervall=60) as client:
                namespace = await client.get_namespace_index("urn:ringway:tags")

                async def shows(name, value):
                    async def holds():
                        read = await client.get_node(ua.NodeId(name, namespace)).read_data_value(False)
                        return read.StatusCode.is_bad() if value is None else read.Value.Value == value

                    await eventually(holds, what=f"{name} = {value}")

                await shows("plc.Oven.temp", 21.5)
                await client.get_node(ua.NodeId("plc.Oven.temp", namespace)).write_value(ua.Variant(30.0))
                assert device.get("Cell/Oven/temp") == 30

                proxy.stop()
                await shows("plc.Oven.temp", None)
                device.put("Cell/Oven/temp", "Double", 31)
                proxy.start()
                await shows("plc.Oven.temp", 31)
                assert gateway.state()["counters"]["replay_gaps"] == 0

                proxy.stop()
                device.kill()
                await shows("plc.Oven.temp", None)
                device.start(padding=True)
                device.put("Cell/Oven/temp", "Double", 32)
                device.put("Cell/Oven/door", "Boolean", True)
                proxy.start()
                await shows("plc.Oven.temp", 32)
                await shows("plc.Oven.door", True)
                await eventually(lambda: gateway.state()["counters"]["replay_gaps"] == 1)
