"""Long runs of names are cut up in one go, and come out as asyncua reads them one by one."""

import random
import struct
from datetime import UTC, datetime

import pytest
from asyncua import ua
from asyncua.ua.ua_binary import nodeid_to_binary, struct_to_binary

from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.encoding.wire import as_node, scan_nodes
from pipeline.opcua.sessions import Request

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


@pytest.mark.parametrize("audit_entry", [None, "", "shift 2"])
@pytest.mark.parametrize("token", [ua.NodeId(b"\n" * 32), ua.NodeId(b"\n" * 32, 1), ua.NodeId()])
def test_a_request_header_reads_the_same_in_every_form(token, audit_entry):
    header = ua.RequestHeader(token, datetime.fromtimestamp(1000, UTC), 7, 0, audit_entry, 2500)
    request = Request(None, 1, nodeid_to_binary(ua.NodeId(631)) + struct_to_binary(header) + b"body")
    assert (request.service, request.token, request.stamp, request.handle) == (631, token, 1000, 7)
    assert (request.timeout_hint, request.data) == (2.5, b"body")


def test_an_id_is_skipped_to_its_end():
    reader = BoundedBuffer(b"".join(map(nodeid_to_binary, ODD_NODES)) + b"\x03\x02\0\x02\0\0\0a")
    for _ in ODD_NODES:
        reader.skip_node_id()
    assert len(reader) == 8
    with pytest.raises(ua.uaerrors.BadDecodingError):
        reader.skip_node_id()
