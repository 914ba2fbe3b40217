"""The services of a server in this process, used by node-opcua and by asyncua's client."""

import asyncio
import base64
import gc
import json
import weakref
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import pytest_asyncio
import yaml
from asyncua import Client, ua
from asyncua.ua.ua_binary import struct_to_binary
from cryptography import x509

from pipeline.auth.accounts import Account, AccountFile
from pipeline.auth.trust import CertificateStore
from pipeline.config.load import load_plan
from pipeline.config.placement import place
from pipeline.model.access import Role
from pipeline.model.batch import Batch
from pipeline.model.types import DataType, to_bits
from pipeline.opcua import OpcUaServer
from pipeline.opcua.subscriptions import Event
from pipeline.opcua.subscriptions.subscription import MAX_PUBLISH_REQUESTS, Subscription
from pipeline.publisher.hub import Hub
from tests.support.gateway import PATIENCE, eventually, free_port

pytestmark = pytest.mark.asyncio(loop_scope="module")

PASSWORD, MANY = "correct horse", 3000
POLICIES = ["None", "Basic256Sha256", "Aes128_Sha256_RsaOaep", "Aes256_Sha256_RsaPss"]
TAGS = {
    "a": {"address": "hr0", "type": "float32", "min": 0, "max": 200},
    "b": {"address": "hr2", "type": "float32"},
    "text": {"address": "hr4", "type": "string", "length": 20},
} | {f"t{number}": {"address": f"hr{100 + 2 * number}", "type": "float32"} for number in range(MANY)}


class Plant:
    def __init__(self, directory):
        self.directory, self.url = directory, f"opc.tcp://127.0.0.1:{free_port()}"
        self.hub = Hub(place(self.plan(TAGS, {"alias": "d.a"})))
        self.server = OpcUaServer(self.hub)
        self.hub.surfaces.append(self.server)
        self.allow("ann")
        self.allow("bob")

    def plan(self, tags, aliases):
        opcua = {"endpoint": self.url, "security": POLICIES, "anonymous": "read"}
        devices = {"d": {"driver": "modbus", "host": "127.0.0.1", "tags": tags}}
        config = {"name": "subs", "state_dir": "state", "opcua": opcua, "devices": devices, "aliases": aliases}
        (path := self.directory / "gateway.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        return load_plan(path)

    def reload(self, tags, aliases):
        self.hub.prepare_reload(place(self.plan(tags, aliases), self.hub.plan))()

    def allow(self, name, *patterns):
        with AccountFile(self.directory / "state").edit() as accounts:
            old = accounts.get(name) or Account.create(PASSWORD, Role.READ)
            accounts[name] = Account(old.role, patterns, old.salt, old.hash)

    def set(self, tags, value, status=0):
        slots = np.array([self.hub.table.slot_of[f"d.{tag}"] for tag in tags.split()])
        batch = Batch.null(slots, self.hub.table.types[slots], status)
        if isinstance(value, str):
            batch.boxed[int(slots[0])] = value
        elif status < 0x80000000:
            batch.bits[:] = to_bits(np.array([value], DataType(batch.types[0]).dtype))
        self.hub.emit(batch)

    def subscriptions(self):
        return [each for session in self.server.sessions for each in self.server.subscriptions.state_of(session)]

    @asynccontextmanager
    async def watch(self, *names, user=None, queue=10):
        client, seen = Client(self.url, timeout=PATIENCE, watchdog_intervall=3600), Seen()
        if user:
            client.set_user(user)
            client.set_password(PASSWORD)
        async with client:
            seen.client, seen.subscription = client, await client.create_subscription(10, seen)
            wanted = [client.get_node(ua.NodeId(name, 2) if isinstance(name, str) else name) for name in names]
            if wanted:
                seen.results = await seen.subscription.subscribe_data_change(
                    wanted, queuesize=queue, sampling_interval=0
                )
            yield seen


class Seen(dict):
    """Values, or the names of Bad statuses, by the identifier of their node."""

    def datachange_notification(self, node, value, data):
        status = data.monitored_item.Value.StatusCode
        self.setdefault(node.nodeid.Identifier, []).append(status.name if status and status.is_bad() else value)

    def event_notification(self, event):
        self.setdefault("events", []).append(event.Severity)

    async def reaches(self, wanted):
        try:
            await eventually(lambda: all(len(self.get(key, ())) >= len(values) for key, values in wanted.items()))
        finally:
            assert self == wanted


def event(severity, **options):
    fields = {"Severity": ua.Variant(severity, ua.VariantType.UInt16)}
    return Event(ua.NodeId(ua.ObjectIds.BaseEventType), ua.NodeId("d", 2), fields, **options)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def plant(tmp_path_factory):
    plant = Plant(tmp_path_factory.mktemp("subscriptions"))
    await plant.server.prepare()
    await plant.server.start()
    yield plant
    await plant.server.stop()


@pytest.mark.parametrize("policy", POLICIES)
async def test_node_opcua_exercises_every_feature(plant, policy):
    options = json.dumps({"url": plant.url, "directory": str(plant.directory / "client"), "policy": policy})
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    node = await asyncio.create_subprocess_exec("node", Path(__file__).with_name("client.js"), options, **pipes)
    said = []
    try:
        while line := (await asyncio.wait_for(node.stdout.readline(), 3 * PATIENCE)).decode():
            if not line.startswith("ASK "):
                said.append(line)
                continue
            match json.loads(line[4:]):
                case {"tag": tag, "value": value, "status": status}:
                    plant.set(tag, value, status)
                case {"severity": severity}:
                    plant.server.subscriptions.raise_event(event(severity))
                case {"gone": number}:
                    await eventually(lambda number=number: all(each["id"] != number for each in plant.subscriptions()))
                case {"trust": encoded}:
                    certificate = x509.load_der_x509_certificate(base64.b64decode(encoded))
                    CertificateStore(plant.directory / "state").put("trusted", certificate)
            node.stdin.write(b"\n")
        assert await node.wait() == 0, "".join(said[-40:])
        assert "checking transfer\n" in said
    finally:
        if node.returncode is None:
            node.kill()


async def test_items_follow_a_reload(plant):
    plant.set("a b t0", 1)
    plant.set("t1", 9)
    async with plant.watch("d.a", "d.b", "d.t0", "alias") as seen:
        changed = {name: keys for name, keys in TAGS.items() if name != "t0"} | {
            "b": {"address": "hr2", "type": "int16"}
        }
        plant.reload(changed, {"alias": "d.t1"})
        plant.set("b", 2)
        plant.reload(TAGS, {"alias": "d.a"})
        plant.set("a b t0", 3)
        waiting = "BadWaitingForInitialData"
        await seen.reaches(
            {
                "d.a": [1, 3],
                "d.b": [1, waiting, 2, waiting, 3],
                "d.t0": [1, "BadNodeIdUnknown", waiting, 3],
                "alias": [1, 9, 1, 3],
            }
        )


async def test_rights_apply_to_items_and_follow_the_account(plant):
    plant.set("a b", 1)
    plant.allow("cy", "d.b")
    async with plant.watch("d.b", "d.a", "alias", user="cy") as seen:
        assert [result.name for result in seen.results[1:]] == ["BadUserAccessDenied"] * 2
        await seen.reaches({"d.b": [1]})
        plant.allow("cy", "d.a")
        await seen.reaches({"d.b": [1, "BadUserAccessDenied"]})
        plant.set("b", 2)
        plant.set("b", 3)
        plant.allow("cy")
        await seen.reaches({"d.b": [1, "BadUserAccessDenied", 3]})


async def test_an_announced_variable_is_read_for_each_user_and_only_while_watched(plant):
    node = await plant.server.nodes.nodes.objects.add_variable(ua.NodeId("list", 1), "1:list", "")
    subscriptions, reads, state = plant.server.subscriptions, [], ["old"]
    plant.server.bind_value(node.nodeid, lambda who: reads.append(who) or ua.Variant(f"{state[0]} {who.name}"))
    changed = subscriptions.announce(node.nodeid)
    async with plant.watch(node.nodeid, user="ann") as ann, plant.watch(node.nodeid) as other:
        assert subscriptions.watched(node.nodeid)
        state[0] = "new"
        changed()
        await ann.reaches({"list": ["old ann", "new ann"]})
        await other.reaches({"list": ["old anonymous", "new anonymous"]})
    reads.clear()
    changed()
    assert not reads
    assert not subscriptions.watched(node.nodeid)


async def test_events_obey_rights_and_a_refresh_reaches_one_subscription(plant):
    subscriptions = plant.server.subscriptions
    async with plant.watch(user="ann") as ann, plant.watch() as other:
        assert not subscriptions.wants_events
        for seen in ann, other:
            await seen.subscription.subscribe_events()
        subscriptions.raise_event(event(100, may=lambda identity: identity.name == "ann"))
        session = next(each for each in plant.server.sessions if each.identity.name == "ann")
        await subscriptions.refresh_in_turns(session, ann.subscription.subscription_id, [event(200)])
        with pytest.raises(ua.uaerrors.BadUserAccessDenied):
            await subscriptions.refresh_in_turns(session, other.subscription.subscription_id, [])
        subscriptions.raise_event(event(300))
        await ann.reaches({"events": [100, 1, 200, 1, 300]})
        await other.reaches({"events": [300]})


async def test_a_client_that_stops_reading_is_bounded_and_delays_no_other(plant):
    names = " ".join(f"t{number}" for number in range(MANY))
    plant.set(names, 0)
    plant.set("text", "")
    async with plant.watch("d.text", *(f"d.{name}" for name in names.split()), queue=2) as stuck:
        await eventually(lambda: len(stuck) == MANY + 1)
        session = plant.server.sessions[-1]
        socket = stuck.client.uaclient.protocol
        socket.transport.pause_reading()
        for _ in range(100):
            socket._send_request(ua.PublishRequest(), timeout=0).cancel()
        async with plant.watch("d.a") as other:
            rounds = 0
            while not session.congested:
                plant.set("text", f"{(rounds := rounds + 1):1000000}")
                await asyncio.sleep(0.02)
            unsent = session.channel._transport.get_write_buffer_size()
            for value in range(1, 200):
                plant.set(names, value)
            plant.set("a", 77)
            await eventually(lambda: other.get("d.a", [0])[-1] == 77)
        assert plant.subscriptions()[-1]["queued"] < 6 * MANY
        assert session.channel._transport.get_write_buffer_size() <= unsent < 4_000_000
        socket.transport.resume_reading()
        await eventually(lambda: plant.subscriptions()[-1]["queued"] == 0)


async def test_clients_that_vanish_leave_nothing(plant):
    left = []
    for number in range(8):
        client = Client(plant.url, timeout=PATIENCE, watchdog_intervall=3600)
        if number % 4 == 0:
            client.set_user("ann")
            client.set_password(PASSWORD)
        await client.connect()
        subscription = await client.create_subscription(ua.CreateSubscriptionParameters(10, 300, 10, 0, True), Seen())
        await subscription.subscribe_data_change([client.get_node("ns=2;s=d.a"), client.get_node("i=2258")])
        left += [weakref.ref(each) for each in plant.server.subscriptions._registry.by_id.values()]
        client.uaclient.protocol.transport.abort()
        with suppress(Exception):
            await client.disconnect()
    assert left
    await eventually(lambda: not plant.server.subscriptions._registry.by_id)
    gc.collect()
    assert not any(each() for each in left)
    await eventually(lambda: plant.hub.budget.held == 0)
    assert len(plant.server.subscriptions._items.owner) == 0
    assert not plant.server.subscriptions.watched(ua.NodeId(2258))


async def test_an_idle_subscription_sleeps(plant, monkeypatch):
    ticks, tick = [], Subscription._tick
    monkeypatch.setattr(Subscription, "_tick", lambda self: ticks.append(self.id) or tick(self))
    async with plant.watch("d.a") as idle, plant.watch("d.b") as busy:
        for value in range(100, 130):
            plant.set("b", value)
            await eventually(lambda value=value: busy.get("d.b", [0])[-1] == value)
        assert ticks.count(busy.subscription.subscription_id) >= 30
        assert ticks.count(idle.subscription.subscription_id) < 10


async def test_limits_refuse_or_revise(plant):
    async with plant.watch(ua.NodeId(2258)) as seen:
        (modified,) = await seen.subscription.modify_monitored_item(seen.results[0], 150, 10**6)
        assert (modified.RevisedSamplingInterval, modified.RevisedQueueSize) == (200, 10_000)

        socket = seen.client.uaclient.protocol
        requests = [socket._send_request(ua.PublishRequest(), timeout=0) for _ in range(2 * MAX_PUBLISH_REQUESTS)]
        with pytest.raises(ua.uaerrors.BadTooManyPublishRequests):
            socket.check_answer(await requests[MAX_PUBLISH_REQUESTS // 2], "")

        with pytest.raises(ua.uaerrors.BadTooManySubscriptions):
            for _ in range(plant.server.settings.max_subscriptions):
                await seen.client.create_subscription(60_000, seen)


async def test_a_request_that_is_cut_short_creates_nothing(plant):
    async with plant.watch() as seen:
        item = ua.MonitoredItemCreateRequest(ua.ReadValueId(ua.NodeId("d.a", 2), ua.AttributeIds.Value))
        data = struct_to_binary(ua.CreateMonitoredItemsParameters(seen.subscription.subscription_id, 2, [item] * 1500))
        create = plant.server.services[ua.ObjectIds.CreateMonitoredItemsRequest_Encoding_DefaultBinary]
        session = plant.server.sessions[-1]
        for cut in range(1, 50, 4):
            with pytest.raises(ua.uaerrors.BadDecodingError):
                list(create(Mock(session=session, data=data[:-cut])))
        assert plant.subscriptions()[-1]["items"] == 0
        list(create(Mock(session=session, data=data)))
        assert plant.subscriptions()[-1]["items"] == 1500


async def test_many_other_items_are_sampled_and_changed_in_turns(plant, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.turns.TURN", 0)
    level, reads, first_turn = ua.NodeId(ua.ObjectIds.Server_ServiceLevel), [], []

    def compute(identity):
        if not reads:
            asyncio.get_running_loop().call_soon(lambda: first_turn.append(len(reads)))
        reads.append(identity)
        return ua.Variant(9, ua.VariantType.Byte)

    plant.server.bind_value(level, compute)
    plant.server.subscriptions.announce(level)
    async with plant.watch(*[level] * MANY, "d.a") as seen:
        raw, number = seen.client.uaclient, seen.subscription.subscription_id
        await eventually(lambda: len(seen.get(level.Identifier, ())) == MANY)

        async def set_mode(mode):
            ids = [*seen.results, 0]
            codes = await raw.set_monitoring_mode(ua.SetMonitoringModeParameters(number, mode, ids))
            assert [code.is_good() for code in codes] == [True] * (MANY + 1) + [False]

        async def switch_off_and_on():
            await set_mode(ua.MonitoringMode.Disabled)
            await set_mode(ua.MonitoringMode.Reporting)

        async def transfer():
            await raw.transfer_subscriptions(ua.TransferSubscriptionsParameters([number], SendInitialValues=True))

        for action in switch_off_and_on, transfer:
            for each in seen, reads, first_turn:
                each.clear()
            await action()
            await eventually(lambda: len(seen.get(level.Identifier, ())) == MANY)
            assert 0 < first_turn[0] <= 200
        ids = [*seen.results, seen.results[0]]
        codes = await raw.delete_monitored_items(ua.DeleteMonitoredItemsParameters(number, ids))
        assert [code.is_good() for code in codes] == [True] * (MANY + 1) + [False]


async def test_a_client_can_list_its_items_and_ask_for_their_values_again(plant):
    plant.set("b", 4)
    async with plant.watch("d.b") as seen, plant.watch() as other:
        await seen.reaches({"d.b": [4]})
        number = ua.Variant(seen.subscription.subscription_id, ua.VariantType.UInt32)
        ids, handles = await seen.client.nodes.server.call_method("0:GetMonitoredItems", number)
        assert (ids, len(handles)) == (seen.results, 1)
        await seen.client.nodes.server.call_method("0:ResendData", number)
        await seen.reaches({"d.b": [4, 4]})
        for method in "0:GetMonitoredItems", "0:ResendData":
            with pytest.raises(ua.uaerrors.BadUserAccessDenied):
                await other.client.nodes.server.call_method(method, number)


async def test_each_of_many_items_keeps_its_own_deadband(plant):
    names = [f"t{number}" for number in range(500)]
    plant.set(" ".join(names), 0)
    async with plant.watch() as seen:
        make, mode = seen.subscription._make_monitored_item_request, ua.MonitoringMode.Reporting
        await seen.subscription.create_monitored_items(
            make(seen.client.get_node(f"ns=2;s=d.{name}"), 13, ua.DataChangeFilter(1, 1, band), 10, mode, 0)
            for band, name in enumerate(names)
        )
        for value in 300, 1000:
            plant.set(" ".join(names), value)
        await seen.reaches(
            {f"d.{name}": [0, 300, 1000] if band < 300 else [0, 1000] for band, name in enumerate(names)}
        )


async def test_a_long_refresh_lets_others_in_and_survives_the_loss_of_its_item(plant, monkeypatch):
    monkeypatch.setattr("pipeline.runtime.turns.TURN", 0)
    async with plant.watch() as seen:
        handle, subscriptions = await seen.subscription.subscribe_events(), plant.server.subscriptions
        whose = plant.server.sessions[-1], seen.subscription.subscription_id

        def events():
            while plant.subscriptions()[-1]["items"]:
                yield event(5)
            yield event(6)

        refresh = asyncio.create_task(subscriptions.refresh_in_turns(*whose, events()))
        await eventually(lambda: 5 in seen.get("events", ()))
        with pytest.raises(ua.uaerrors.BadRefreshInProgress):
            await subscriptions.refresh_in_turns(*whose, [])
        await seen.subscription.unsubscribe(handle)
        await refresh
        assert plant.subscriptions()[-1]["queued"] == 0


async def test_a_value_that_is_still_being_fetched_is_the_first_notification(plant):
    node_id = ua.NodeId(ua.ObjectIds.Server_Auditing)
    waiting = ua.DataValue(None, ua.StatusCode(ua.StatusCodes.BadWaitingForInitialData))
    now = [waiting]
    plant.server.bind_value(node_id, lambda identity: now[0])
    changed = plant.server.subscriptions.announce(node_id)
    async with plant.watch(node_id) as seen:
        for now[0] in ua.Variant(True), waiting:
            changed()
        await seen.reaches({node_id.Identifier: [True, "BadWaitingForInitialData"]})


async def test_values_are_sent_again_in_turns_and_items_may_end_meanwhile(plant, monkeypatch):
    monkeypatch.setattr("pipeline.opcua.subscriptions.items._ROWS_A_TURN", 2)
    names = [f"t{number}" for number in range(6)]
    plant.set(" ".join(names), 1)
    async with plant.watch(*(f"d.{name}" for name in names)) as seen:
        await seen.reaches({f"d.{name}": [1] for name in names})
        subscriptions = plant.server.subscriptions
        subscription = subscriptions._registry.by_id[seen.subscription.subscription_id]
        steps = subscriptions._monitoring.resend(subscription)
        next(steps)
        assert 0 < len(subscription.queues.ready) <= 2 and not subscription.has_news
        await seen.subscription.unsubscribe(seen.results[5])
        plant.set("t4", 2)
        assert list(steps)
        await seen.reaches({f"d.{name}": [1, 1] for name in names} | {"d.t4": [1, 2], "d.t5": [1]})


async def test_each_filter_of_one_call_gets_its_own_verdict(plant):
    invalid, not_allowed = "BadDeadbandFilterInvalid", "BadFilterNotAllowed"
    cases = [
        ("d.a", 13, (2, 100), "Good"),
        ("d.a", 13, (2, 101), invalid),
        ("d.b", 13, (2, 100), invalid),  # it has no range
        ("alias", 13, (1, 101), "Good"),
        ("d.b", 13, (1, -1), invalid),
        ("d.b", 13, (1, float("nan")), invalid),
        ("d.b", 13, (3, 1), invalid),
        ("d.b", 13, (0, -1), "Good"),
        ("d.text", 13, (1, 101), not_allowed),
        ("d.text", 13, (0, 0), "Good"),
        ("d.none", 13, (3, 1), "BadNodeIdUnknown"),
        ("d.none", 4, None, "BadNodeIdUnknown"),
        ("d.a", 4, (0, 0), not_allowed),
        ("d.a", 4, None, "Good"),
        ("d.a", 99, None, "BadAttributeIdInvalid"),
        ("d", 12, (0, 0), not_allowed),
    ]
    async with plant.watch() as seen:
        make, mode = seen.subscription._make_monitored_item_request, ua.MonitoringMode.Reporting
        results = await seen.subscription.create_monitored_items(
            make(seen.client.get_node(f"ns=2;s={name}"), attribute, band and ua.DataChangeFilter(1, *band), 1, mode, 0)
            for name, attribute, band, _ in cases
        )
    assert ["Good" if isinstance(each, int) else each.name for each in results] == [case[-1] for case in cases]
