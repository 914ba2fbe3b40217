import asyncio
from operator import itemgetter

import numpy as np

from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.batch import Batch
from pipeline.publisher.hub import Hub, PartialBatch
from tests.support.memory_plant import device, plan_of


def good(hub, *slots):
    return Batch.null(np.array(slots), hub.table.types[list(slots)], status.GOOD)


def test_a_sink_fails_alone_and_says_how_far_it_got(caplog):
    hub, received = Hub(plan_of(device("d", {"a": {}, "b": {}}))), []

    def failing(batch):
        raise PartialBatch(1)

    hub.sinks += [failing, received.append]
    hub.emit(good(hub, 0, 1))
    assert len(received) == 1
    assert "applied 1 of 2 values" in caplog.text


def test_what_a_sink_emits_reaches_every_sink_after_its_cause():
    hub, order = Hub(plan_of(device("d", {"a": {}, "b": {}}))), []
    hub.sinks += [lambda batch: batch.slots[0] or hub.emit(good(hub, 1)), lambda batch: order.append(batch.slots[0])]
    hub.emit(good(hub, 0))
    assert order == [0, 1]


def test_a_watch_is_called_once_a_batch_and_only_for_its_tags():
    hub, calls = Hub(plan_of(device("d", {"a": {}, "b": {}, "c": {}}))), []
    remove = hub.watches.add([0, 1], lambda: calls.append(1))
    hub.emit(good(hub, 2))
    assert calls == []
    hub.emit(good(hub, 0, 1, 2))
    remove()
    hub.emit(good(hub, 0))
    assert calls == [1]


async def test_each_write_gets_its_own_result_and_is_audited(caplog):
    hub, sent = Hub(plan_of(device("d", {"a": {}, "fixed": {"writable": False}}), device("e", {"a": {}}))), []

    async def send(items, *_):
        sent.extend(items)
        return [status.GOOD] * len(items)

    hub.writes.senders = {0: send, 1: send}
    writes = [("d.a", 1), ("d.fixed", 1), ("e.a", 1), ("nothing", 1), ("d.a", 1.5)]
    results = await hub.writes.write(Identity("ann", Role.WRITE, "test", ("d.*",)), writes)
    names = ["Good", "BadNotWritable", "BadUserAccessDenied", "BadNodeIdUnknown", "BadTypeMismatch"]
    assert [status.name_of(code) for code in results] == names
    assert [value for _, _, value in sent] == [1]
    assert [record.fields["outcome"] for record in caplog.records] == names
    assert caplog.records[0].fields == {"user": "ann", "via": "test", "outcome": "Good", "tags": [("d.a", "1")]}
    assert await hub.writes.write(Identity("bob", Role.READ, "test"), writes[:1]) == [status.BAD_USER_ACCESS_DENIED]


async def test_a_long_write_across_devices_keeps_each_devices_writes_together_and_in_order():
    hub, pieces = Hub(plan_of(*(device(name, {"a": {}, "b": {}}) for name in "def"))), []
    names = ["f.a", "nothing", "d.a", "f.b", "e.a", "d.b"]
    writes = [(names[row % 6], row) for row in range(3000)]

    async def send(items):
        pieces.append(items)
        return [row for _, row in items]

    assert await hub.writes.in_pieces(asyncio.Lock(), writes, itemgetter(0), send) == list(range(3000))
    assert list(map(len, pieces)) == [1000] * 3
    in_order = [write for owner in "fnde" for write in writes if write[0].startswith(owner)]
    assert [write for piece in pieces for write in piece] == in_order


async def test_a_long_write_goes_in_pieces_and_the_next_does_not_overtake_it():
    hub, turn, pieces = Hub(plan_of(device("d", {"a": {}}))), asyncio.Lock(), []

    async def send(items):
        pieces.append(items)
        await asyncio.sleep(0.01 / len(pieces))
        return items

    long, short = list(range(2500)), [2500]
    calls = [hub.writes.in_pieces(turn, writes, lambda _: "d.a", send) for writes in (long, short)]
    assert await asyncio.gather(*calls) == [long, short]
    assert pieces == [long[:1000], long[1000:2000], long[2000:], short]
