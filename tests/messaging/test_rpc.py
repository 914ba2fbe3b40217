"""A real gateway, called through pynvim's MessagePack-RPC client, and by hand where no client would go."""

import math
import socket
import ssl
from contextlib import closing

import msgpack
import pytest
from pynvim.msgpack_rpc import tcp_session

from pipeline.model import status
from tests.support.gateway import PATIENCE, Gateway, free_port, wait_until
from tests.support.messaging import certificate, oven
from workers.modbus.simulator import ModbusSimulator

RECIPE = "steps: {a: {do: [{call: rpc.event, with: {subject: scale}, into: it}, record: {grams: result.it.grams}]}}"
USERS = {"ann": ["--role", "write"], "bob": ["--role", "read"], "cat": ["--role", "write", "--device", "belt"]}


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("plant"), free_port()
    (directory / "weigh.yaml").write_text(RECIPE)
    with ModbusSimulator() as device:
        device.hr[0] = 215
        config = {
            "devices": {"oven": oven(device), "belt": oven(device, unit_id=2)},
            "aliases": {"hall/temp": "oven.temp"},
            "jobs": {"stations": {"cell1": {}}, "recipes": ["weigh.yaml"]},
            "rpc": {"port": port, "max_size": "64KiB"},
        }
        with Gateway(directory, config) as gateway:
            for name, options in USERS.items():
                assert gateway.command("user", "add", "CONFIG", name, *options, input="password1\n").returncode == 0
            yield gateway, device, port
            assert "Traceback" not in gateway.log()


class Refused(Exception):
    pass


def connect(port, user=None):
    session = tcp_session("127.0.0.1", port)
    session.error_wrapper = lambda error: Refused(*error)
    if user:
        assert session.request("login", user, "password1")["user"] == user
        wait_until(lambda: session.request("read", "belt.temp")[0]["status"] == 0)
    return closing(session)


@pytest.fixture
def ann(plant):
    with connect(plant[2], "ann") as session:
        wait_until(lambda: session.request("read", "oven.temp")[0]["status"] == 0)
        yield session


def event(kind, event_id, data, **more):
    return {"specversion": "1.0", "source": "/sidecar", "id": event_id, "type": kind, "data": data, **more}


def test_only_heartbeat_needs_no_login(plant):
    with connect(plant[2]) as session:
        assert session.request("heartbeat", 123)["timestamp"] == 123
        calls = [("read", ["oven.temp"]), ("write", {"oven.setpoint": 1}), ("subscribe", ["*"]), ("job.list",)]
        for call in [*calls, ("publish", event("x", "1", {})), ("login", "ann", "wrong")]:
            with pytest.raises(Refused, match="denied"):
                session.request(*call)


def test_calls_that_come_together_are_answered_in_order_and_a_fault_is_told_last(plant):
    with socket.create_connection(("127.0.0.1", plant[2]), PATIENCE) as connection:
        texts = ["x" * (20_000 if number % 7 == 3 else number) for number in range(25)]
        connection.sendall(b"".join(msgpack.packb([0, n, "heartbeat", [text]]) for n, text in enumerate(texts)))
        messages = msgpack.Unpacker(connection.makefile("rb", 0))
        assert [next(messages)[3]["timestamp"] for _ in texts] == texts
        connection.sendall(msgpack.packb([0, 1, "heartbeat", []]) * 3 + b"\xc1")
        assert list(messages)[-1][1] == "error"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (5, "values.0: must be an object"),
        ({"tag": "oven.setpoint"}, "values.0.value: is missing"),
        ({"tag": b"oven.setpoint", "value": 1}, "values.0.tag"),
        ({"tag": "oven.setpoint", "value": 1, "unit": "K"}, "values.0.unit"),
    ],
)
def test_a_wrong_entry_of_a_write_is_named(ann, entry, cause):
    with pytest.raises(Refused, match=cause):
        ann.request("write", [entry])


def test_values_are_exact_both_ways(plant, ann):
    plant[1].set(2, math.nan, ">f4")
    assert ann.request("write", {"oven.total": 2**64 - 1}) == [{"tag": "oven.total", "status": 0, "name": "Good"}]
    wait_until(lambda: ann.request("read", "oven.total")[0]["value"] == 2**64 - 1)
    wait_until(lambda: math.isnan(ann.request("read", "oven.speed")[0]["value"]))
    known, unknown = ann.request("read", ["hall/temp", "nope"])
    assert (known["value"], unknown["value"], unknown["status"]) == (21.5, None, status.BAD_NODE_ID_UNKNOWN)


def test_a_subscription_gives_current_values_and_then_changes(plant, ann):
    number = ann.request("subscribe", ["oven.set*", "hall/temp"])
    first = ann.next_message()
    assert (first.name, first.args[:2]) == ("values", [number, ["oven.temp", "oven.setpoint"]])
    plant[1].hr[1] = 42
    assert ann.next_message().args[:4] == [number, ["oven.setpoint"], [42], [0]]
    assert [ann.request("unsubscribe", number) for _ in "ab"] == [True, False]
    assert ann.next_message().name == "ended"


def test_a_pattern_matches_aliases_within_the_users_rights_and_after_a_reload(tmp_path):
    port = free_port()
    with ModbusSimulator() as device:
        aliases = {"hall/a": "belt.temp", "hall/b": "belt.temp", "hall/hidden": "oven.temp"}
        devices = {"oven": oven(device), "belt": oven(device, unit_id=2)}
        with Gateway(tmp_path, config := {"devices": devices, "aliases": aliases, "rpc": {"port": port}}) as gateway:
            assert gateway.command("user", "add", "CONFIG", "cat", *USERS["cat"], input="password1\n").returncode == 0
            with connect(port, "cat") as cat:
                cat.request("subscribe", "hall/*")
                assert cat.next_message().args[1] == ["belt.temp"]
                gateway.configure(config | {"aliases": aliases | {"hall/c": "belt.speed"}})
                assert gateway.command("reload").returncode == 0
                assert cat.next_message().args[1] == ["belt.speed"]


def test_a_subscription_ends_if_an_alias_that_it_used_leaves_its_tag(tmp_path):
    port = free_port()
    with ModbusSimulator() as device:
        aliases = {"moves/a": "oven.temp", "goes/a": "oven.speed", "stays/a": "oven.temp", "dies/a": "belt.temp"}
        devices = {"oven": oven(device), "belt": oven(device, unit_id=2)}
        config = {"devices": devices, "aliases": aliases, "rpc": {"port": port, "anonymous": "read"}}
        asked = ["moves/a", "moves/*", "goes/a", "goes/*", "stays/a", "stays/*", "dies/a", "dies/*", "oven.temp", "*"]
        with Gateway(tmp_path, config) as gateway, connect(port) as session:
            numbers = {name: session.request("subscribe", name) for name in asked}
            aliases = {"moves/a": "oven.total", "stays/a": "oven.temp"}
            gateway.configure(config | {"devices": {"oven": devices["oven"]}, "aliases": aliases})
            assert gateway.command("reload", "CONFIG", "--force").returncode == 0
            assert [name for name in asked if not session.request("unsubscribe", numbers[name])] == asked[:4]


def test_every_job_method(ann):
    def state(method, *arguments):
        return ann.request(f"job.{method}", *arguments)["state"]

    assert state("store_and_start", {"id": "A"}) == "AllowedToStart"
    wait_until(lambda: state("response", "A") == "Running")
    assert state("store", {"id": "B"}, "cell1") == "NotAllowedToStart"
    assert ann.request("job.update", {"id": "B", "priority": 3})["order"]["priority"] == 3
    assert [state("start", "B"), state("revoke_start", "B")] == ["AllowedToStart", "NotAllowedToStart"]
    assert [job["id"] for job in ann.request("job.list", None, ["Running"])] == ["A"]
    assert [state(method, "A", "why") for method in ("pause", "resume", "stop")] == ["Interrupted", "Running", "Ended"]
    with pytest.raises(Refused, match="wrong_state"):
        state("pause", "A")
    state("cancel", "B")
    state("store", {"id": "C"})
    assert state("abort", "C") == "Aborted"
    state("clear", "A")
    assert [job["id"] for job in ann.request("job.list")] == ["C"]


def test_publish_runs_a_command_once_and_ends_a_recipes_wait(plant, ann):
    plant[1].writes.clear()
    write = event("ringway.tags.write", "w1", {"values": {"oven.setpoint": 9}})
    assert [ann.request("publish", write)["results"][0]["status"] for _ in "ab"] == [0, 0]
    assert len(plant[1].writes) == 1
    ann.request("job.store_and_start", {"id": "W", "work_master": "weigh"})
    wait_until(lambda: ann.request("publish", event("weighed", "e1", {"grams": 5}, subject="scale"))["waits_ended"])
    wait_until(lambda: ann.request("job.response", "W")["values"].get("grams") == 5)


def test_rights_are_those_of_the_account_as_it_is_now(plant):
    gateway, device, port = plant
    with connect(port, "bob") as bob:
        assert bob.request("write", {"oven.setpoint": 1})[0]["status"] == status.BAD_USER_ACCESS_DENIED
        with pytest.raises(Refused, match="denied"):
            bob.request("job.store", {"id": "X"})
    with connect(port, "cat") as cat:
        assert cat.request("read", "hall/temp")[0]["status"] == status.BAD_NODE_ID_UNKNOWN
        cat.request("subscribe", "*.setpoint")
        assert cat.next_message().args[1] == ["belt.setpoint"]
        assert gateway.command("user", "remove", "CONFIG", "cat").returncode == 0
        device.hr[1] += 1
        assert cat.next_message().name == "ended"
        with pytest.raises(Refused, match="denied"):
            cat.request("read", "belt.temp")


def test_asking_for_hidden_tags_is_audited_without_a_flood(tmp_path):
    port = free_port()
    with ModbusSimulator() as device:
        config = {"devices": {"oven": oven(device), "belt": oven(device, unit_id=2)}, "rpc": {"port": port}}
        with Gateway(tmp_path, config) as gateway:
            assert gateway.command("user", "add", "CONFIG", "cat", *USERS["cat"], input="password1\n").returncode == 0
            with connect(port, "cat") as cat:
                for other in ("oven.speed", "oven.total", "oven.typo"):
                    cat.request("read", ["belt.temp", "oven.temp", other])
                with pytest.raises(Refused, match="unknown_tag"):
                    cat.request("subscribe", "oven.total")
            assert gateway.stop() == 0
    assert [line.partition("audit: ")[2] for line in gateway.log().splitlines() if "AccessDenied" in line] == [
        'read user=cat via=rpc outcome=BadUserAccessDenied count=2 tags=["oven.temp","oven.speed"]',
        'subscribe user=cat via=rpc outcome=BadUserAccessDenied count=1 tags=["oven.total"]',
        'read user=cat via=rpc outcome=BadUserAccessDenied count=3 tags=["oven.temp","oven.total"]',
    ]


@pytest.mark.parametrize(
    ("user", "call", "line"),
    [
        ("ann", ("job.update", {"id": "X", "colour": 1}), "job Update user=ann via=rpc outcome=not_accepted"),
        ("ann", ("job.pause", 5), "command user=ann via=rpc outcome=malformed method=job.pause"),
        ("bob", ("write", [5]), "command user=bob via=rpc outcome=malformed method=write"),
        (None, ("job.abort", "X"), "command user=anonymous via=rpc outcome=denied method=job.abort"),
    ],
)
def test_a_change_that_is_refused_at_the_door_is_audited(plant, user, call, line):
    gateway, _, port = plant
    with connect(port, user) as session, pytest.raises(Refused):
        session.request(*call)
    assert wait_until(lambda: gateway.log().count(line)) == 1


def test_wrong_calls_are_answered_and_the_connection_goes_on(ann):
    deep = []
    for _ in range(70):
        deep = [deep]
    for call in (("read",), ("read", 5), ("read", [], 1), ("heartbeat", deep), ("publish", {}), ("write", {})):
        with pytest.raises(Refused, match="malformed"):
            ann.request(*call)
    with pytest.raises(Refused, match="unknown_method"):
        ann.request("nope")
    assert ann.request("heartbeat")["time"]


def by_hand(connection):
    return msgpack.Unpacker(connection.makefile("rb", 0))


def test_an_oversized_request_ends_the_connection(plant):
    with socket.create_connection(("127.0.0.1", plant[2]), PATIENCE) as connection:
        connection.sendall(msgpack.packb([0, 1, "heartbeat", ["x" * 2**16]]))
        assert [(name, code) for _, name, (code, _) in by_hand(connection)] == [("error", "too_large")]


def test_ten_calls_run_at_once_and_the_rest_wait(plant):
    gateway, _, port = plant
    redis = gateway.child("redis")
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        answers = by_hand(connection)
        connection.sendall(msgpack.packb([0, 0, "login", ["ann", "password1"]]))
        next(answers)
        redis.suspend()
        try:
            connection.sendall(b"".join(msgpack.packb([0, number, "job.list", []]) for number in range(25)))
            assert wait_until(lambda: max(client["calls"] for client in gateway.state()["rpc"]["clients"])) == 10
        finally:
            redis.resume()
        assert {next(answers)[1] for _ in range(25)} == set(range(25))


def test_a_connection_past_the_limit_of_working_clients_is_turned_away_until_there_is_room(tmp_path):
    port = free_port()
    with Gateway(tmp_path, {"rpc": {"port": port, "max_connections": 1, "anonymous": "read"}}) as gateway:
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as first:
            first.sendall(msgpack.packb([0, 1, "subscribe", ["*"]]))
            assert next(by_hand(first))[3] == 1
            with socket.create_connection(("127.0.0.1", port), PATIENCE) as second:
                assert [(name, code) for _, name, (code, _) in by_hand(second)] == [("error", "too_many")]
            first.sendall(msgpack.packb([0, 1, "heartbeat", [5]]))
            assert next(by_hand(first))[3]["timestamp"] == 5
            first.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not gateway.state()["rpc"]["clients"])
        with connect(port) as third:
            assert third.request("heartbeat", 6)["timestamp"] == 6


def test_tls_on_a_gateway_with_no_redis(tmp_path):
    port, (cert, key) = free_port(), certificate(tmp_path, "gateway")
    with Gateway(
        tmp_path, {"rpc": {"port": port, "cert_file": cert, "key_file": key, "anonymous": "write"}}
    ) as gateway:
        plain = socket.create_connection(("127.0.0.1", port), PATIENCE)
        with ssl.create_default_context(cafile=cert).wrap_socket(plain, server_hostname="127.0.0.1") as connection:
            answers = by_hand(connection)
            connection.sendall(msgpack.packb([0, 1, "heartbeat", [5]]))
            assert next(answers)[3]["timestamp"] == 5
            connection.sendall(
                msgpack.packb([0, 2, "publish", [event("ringway.tags.write", "1", {"values": {"a": 1}})]])
            )
            assert next(answers)[3]["results"][0]["name"] == "BadNodeIdUnknown"
            assert gateway.stop() == 0
        assert "Traceback" not in gateway.log()


def test_a_start_does_not_overtake_the_update_before_it(plant, ann):
    def order(value):
        return {"id": "in-order", "parameters": {f"p{at}": value for at in range(500)}}

    ann.request("job.store", order(1))
    ann.request("job.update", order(2), async_=True)
    assert ann.request("job.start", "in-order")["order"]["parameters"][0]["value"] == 2
    ann.request("job.abort", "in-order")
