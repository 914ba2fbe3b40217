"""The time of a value that comes with none, and the losses of a server's queues."""

import csv
import time
from datetime import UTC, datetime
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest
from asyncua import ua
from asyncua.sync import Server
from asyncua.ua.ua_binary import struct_to_binary

from pipeline.model import status
from pipeline.runtime.sender_clock import SenderClock
from tests.support.drivers import tag
from tests.support.gateway import Gateway, ringway, wait_until
from tests.support.proxy import HOST, FaultProxy
from workers.opcua import columns
from workers.opcua.sequence import Message
from workers.opcua.settings import OpcUaClientSettings
from workers.opcua.subscription import Subscription, WatchedGroup

QUEUE = 3
OVERFLOW = 0x480


class Source:
    """A subscription whose server last had nothing to send `waited` seconds ago. Times are in seconds before now."""

    def __init__(self, waited, ahead=0, **keys):
        self.now, self.ahead, self.pushed = time.time(), ahead, []
        settings = OpcUaClientSettings(host=HOST, **keys)
        session = SimpleNamespace(
            settings=settings, clock=SenderClock(introduced=True), keeper=SimpleNamespace(trace=None)
        )
        session.clock.sent(time.time() + ahead, time.monotonic())
        self.group = WatchedGroup(session, [tag("i=1"), tag("i=2")], 1, self.push)
        self.group.queue_sizes[:] = QUEUE
        self.group.last.status[:] = status.GOOD
        self.subscription = Subscription(session, self.group, [0, 1])
        self.subscription.emptied_at -= waited

    def ago(self, nanoseconds):
        return round(self.now - nanoseconds / 1e9)

    def push(self, rows, reading):
        missed = None if reading.missed_since is None else self.ago(reading.missed_since)
        for row, value, moment in np.array([rows, reading.bits.view(np.int64), reading.time]).T.tolist():
            self.pushed.append((row, value, self.ago(moment), missed))

    def item(self, row, value, source=None, server=None, code=0):
        stamps = (ago and datetime.fromtimestamp(self.now + self.ahead - ago, UTC) for ago in (source, server))
        data = ua.DataValue(ua.Variant(value), ua.StatusCode(code), *stamps)
        return ua.MonitoredItemNotification(columns.FIRST_HANDLE + row, data)

    def publish(self, *items, held_up=0, more=False):
        """Gives each value's row, number and time, and when a loss before it began."""
        body = struct_to_binary(ua.DataChangeNotification(list(items)))
        message, self.pushed = Message(1, [body], False, False, self.now + self.ahead - held_up), []
        self.subscription.take(message, self.subscription.wait_of(message, None, more))
        return sorted(self.pushed)


@pytest.fixture(autouse=True)
def standing_clocks(monkeypatch):
    for name in ("time", "time_ns", "monotonic"):
        monkeypatch.setattr(time, name, repeat(getattr(time, name)()).__next__)
    return monkeypatch


@pytest.mark.parametrize("ahead", [0, 3600, -3600])
@pytest.mark.parametrize("held_up", [0, 9])
def test_even_the_first_message_is_dated_when_the_server_sent_it(ahead, held_up):
    source = Source(held_up + 1, ahead)
    assert source.publish(source.item(0, 5), source.item(0, 6), held_up=held_up) == [
        (0, 5, held_up, None),
        (0, 6, held_up, None),
    ]
    assert source.subscription.lacks_times


def test_a_server_clock_that_was_set_back_dates_nothing_before_the_request():
    source = Source(5)
    message = Message(1, [], False, True, source.now - 3600)
    assert source.ago(source.subscription.wait_of(message, time.monotonic() - 1).sent) == 1


@pytest.mark.parametrize("ahead", [0, 3600, -3600])
def test_server_times_date_what_waited_in_the_queue(ahead):
    source = Source(9, ahead)
    items = source.item(0, 5, server=8), source.item(0, 6, server=2), source.item(1, 7, server=500)
    assert source.publish(*items) == [(0, 5, 8, None), (0, 6, 2, None), (1, 7, 9, None)]
    assert not source.subscription.lacks_times


def test_of_values_that_waited_long_with_no_time_only_the_newest_is_taken():
    source = Source(9)
    items = source.item(0, 5), source.item(0, 6), source.item(1, 7, source=8), source.item(1, 8, source=4)
    assert source.publish(*items) == [(0, 6, 0, 9), (1, 7, 8, None), (1, 8, 4, None)]


def test_a_backlog_in_several_messages_has_waited_as_long_in_each():
    source = Source(9)
    source.publish(source.item(0, 5), more=True)
    assert source.publish(source.item(1, 6)) == [(1, 6, 0, 9)]
    assert source.publish(source.item(1, 7)) == [(1, 7, 0, None)]


@pytest.mark.parametrize(("waited", "missed"), [(9, 9), (2, None)])
def test_a_queue_that_is_full_after_a_long_wait_has_lost_values(waited, missed):
    source = Source(waited)
    items = [source.item(0, value, source=1) for value in range(QUEUE)]
    assert [each[3] for each in source.publish(*items, source.item(1, 9, source=1))] == [missed, None, None, None]


def test_a_first_value_that_fills_its_queue_has_lost_nothing():
    source = Source(9)
    source.group.queue_sizes[:], source.group.last.status[0] = 1, status.BAD_WAITING_FOR_INITIAL_DATA
    assert [each[3] for each in source.publish(source.item(0, 5, source=1), source.item(1, 6, source=1))] == [None, 9]


@pytest.mark.parametrize(("ahead", "keys", "since"), [(0, {}, 2), (-60, {}, 62), (-60, {"time": "arrival"}, 2)])
def test_the_overflow_bit_tells_of_a_loss_that_began_before_its_value(ahead, keys, since):
    source = Source(2, ahead, **keys)
    items = source.item(0, 5, source=1, code=OVERFLOW), source.item(0, 6, source=1), source.item(1, 7, source=1)
    assert [each[3] for each in source.publish(*items)] == [since, None, None]


def test_each_first_value_after_a_lost_subscription_follows_a_loss():
    source = Source(1)
    source.group.lose([0, 1], time.monotonic() - 30)
    for row in (0, 1):
        items = source.item(row, 5, source=1), source.item(row, 6, source=1)
        assert [each[3] for each in source.publish(*items)] == [30, None]
    assert source.publish(source.item(0, 7, source=1)) == [(0, 7, 1, None)]


def test_history_marks_what_a_stalled_asyncua_server_could_not_date_or_queue(tmp_path, standing_clocks):
    """It sends no time that it was not given, and no overflow bit."""
    standing_clocks.undo()
    server, names = Server(), ("undated", "overflowing", "queued", "still")
    server.set_endpoint(f"opc.tcp://{HOST}:0")
    server.set_security_policy([ua.SecurityPolicyType.NoSecurity])

    def put(name, value):
        now = None if name == "undated" else datetime.now(UTC)
        server.write_attribute_value(ua.NodeId(name, 1), ua.DataValue(ua.Variant(value), SourceTimestamp=now))

    def history():
        rows = list(csv.DictReader(ringway("history", gateway.path, "*").stdout.splitlines()))
        return {name: [row["value"] or row["status"] for row in rows if row["tag"] == f"ua.{name}"] for name in names}

    for name in names:
        server.nodes.objects.add_variable(ua.NodeId(name, 1), f"1:{name}", 0)
    server.start()
    try:
        with FaultProxy(server.aio_obj.bserver.port) as proxy:
            tags = {name: {"address": f"ns=1;s={name}", "type": "int64", "history": True} for name in names}
            tags["undated"]["deadband"] = 100
            keys = {"driver": "opcua", "host": HOST, "port": proxy.port, "security": "none", "poll": "100ms"}
            config = {"devices": {"ua": keys | {"queue_size": QUEUE, "tags": tags}}, "history": {"flush": "200ms"}}
            with Gateway(tmp_path, config) as gateway:
                wait_until(lambda: all(values[-1:] == ["0"] for values in history().values()))
                [subscription] = server.aio_obj.iserver.subscription_service.subscriptions.values()
                proxy.hold_replies()
                wait_until(lambda: subscription._publish_cycles_count > 1)  # it has no Publish request left
                for name, count in zip(names, (2, 9, 2, 0), strict=True):
                    for value in range(1, count + 1):
                        put(name, value)
                time.sleep(3.5)
                proxy.heal()
                wait_until(lambda: all(history()[name][-1] in "29" for name in names[:3]))
                assert {name: values[values.index("0") :] for name, values in history().items()} == {
                    "undated": ["0", "BadDataLost", "2"],
                    "overflowing": ["0", "BadDataLost", "7", "8", "9"],
                    "queued": ["0", "1", "2"],
                    "still": ["0"],
                }
    finally:
        server.stop()
