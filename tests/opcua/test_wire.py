"""Long runs of names are cut up in one go, and come out as asyncua reads them one by one."""

import random
import struct

import pytest
from asyncua import ua
from asyncua.ua.ua_binary import nodeid_to_binary

from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.encoding.wire import as_node, scan_nodes

REST = b"\x0d\0\0\0"
BETWEEN = (REST + b"\x03\x02\0").decode()
ODD_NODES = [
    *(ua.NodeId(name, 2) for name in ("Tür", BETWEEN, f"a{BETWEEN}\x01\0\0\0b{BETWEEN}", "x" * 13, "x" * 200_000)),
    ua.NodeId("", 2, ua.NodeIdType.String),
    ua.NodeId("other", 3),
    ua.NodeId(85),
]


def scanned(data):
    steps = scan_nodes(data, BoundedBuffer(data), 10_000, lambda reader: reader.read(4), lambda size: None)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def encoded(nodes, rests):
    return struct.pack("<i", len(nodes)) + b"".join(nodeid_to_binary(n) + r for n, r in zip(nodes, rests, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_odd_nodes_among_many_alike(seed):
    chance = random.Random(seed)
    count = chance.choice([60, 1000, 2100])
    nodes, rests = [ua.NodeId(f"d.t{number}", 2) for number in range(count)], [REST] * count
    for odd in chance.sample(ODD_NODES, seed % 4):
        nodes[chance.randrange(count)] = odd
    for _ in range(seed % 3):
        rests[chance.randrange(count)] = b"\x05\0\0\0"
    assert scanned(encoded(nodes, rests)) == (list(map(as_node, nodes)), rests)


@pytest.mark.parametrize("odd", ODD_NODES, ids=range(len(ODD_NODES)))
def test_each_odd_node_ends_a_run(odd):
    nodes = [ua.NodeId(f"d.t{number}", 2) for number in range(100)]
    nodes[40] = odd
    assert scanned(encoded(nodes, [REST] * 100))[0] == list(map(as_node, nodes))


def test_only_as_many_are_read_as_the_count_says():
    data = encoded([ua.NodeId("d.t", 2)] * 100, [REST] * 100)
    assert scanned(struct.pack("<i", 70) + data[4:]) == (["d.t"] * 70, [REST] * 70)


@pytest.mark.parametrize("cut", range(1, 30))
def test_a_request_that_is_cut_short_is_refused(cut):
    with pytest.raises(ua.UaError):
        scanned(encoded([ua.NodeId("d.t", 2)] * 100, [REST] * 100)[:-cut])
