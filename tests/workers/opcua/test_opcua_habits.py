"""Servers as they really behave, on our simulator. Limits on subscriptions are also tried on node-opcua."""

import struct
from contextlib import asynccontextmanager

import pytest
from asyncua import ua
from asyncua.ua.ua_binary import extensionobject_to_binary, struct_to_binary

from pipeline.cli.commissioning.reading_values import values_of
from pipeline.model import status
from pipeline.model.driver import load_driver
from tests.support.drivers import connected, tag
from tests.support.gateway import eventually
from tests.support.proxy import HOST
from workers.opcua import columns, habits
from workers.opcua.sequence import parse_message
from workers.opcua.texts import Texts


@pytest.fixture(scope="module")
def running_press():
    with load_driver("opcua").simulate(HOST, 0) as press:
        yield press


@pytest.fixture
def press(running_press):
    yield running_press
    running_press.habits.clear()


@asynccontextmanager
async def watching(press, tags, **keys):
    """Gives the session, and the values so far of each tag."""
    seen = [[] for _ in tags]

    def push(rows, reading):
        for row, value in zip(rows.tolist(), values_of(reading), strict=True):
            seen[row].append(value)

    async with connected("opcua", connect_timeout=60.0, **press.keys, **keys) as session:
        await session.link.subscribe(tags, 0.05, push)
        await eventually(lambda: all(seen))
        yield session, seen
        assert not session.losses


@pytest.mark.parametrize(
    "switched",
    [
        {habits.NO_LENGTH: 1},
        {habits.FEW_ITEMS: 2},
        {habits.FEW_ITEMS: 0},
        {habits.FEW_OPERATIONS: 1},
        {habits.REFUSE_PUBLISHES: 1},
        {habits.NO_SUBSCRIPTIONS: 1, habits.FEW_OPERATIONS: 2},
        {habits.NO_LENGTH: 1, habits.FEW_ITEMS: 1, habits.FEW_OPERATIONS: 2},
    ],
    ids=str,
)
async def test_every_tag_gets_its_values(press, switched):
    press.habits.update(switched)
    tags = [tag(press.tags[name]["address"]) for name in ("running", "strokes", "tool", "setpoint", "pressure")]
    async with watching(press, [*tags, tag("i=999999")]) as (_, seen):
        await eventually(lambda: len(set(seen[4])) > 2)
        assert [None in values for values in seen] == [False] * 5 + [True]
        assert (seen[0][-1], seen[3][-1]) == (True, 180)


async def test_text_is_read_and_written_in_its_encoding_and_is_otherwise_bad(press, caplog):
    press.habits[habits.CP1252] = 1
    address = press.tags["tool"]["address"]
    own, plain = tag(address, "string", encoding="cp1252"), tag(address, "string")
    async with watching(press, [own, plain]) as (session, seen):
        await eventually(lambda: [values[-1] for values in seen] == ["Tür", None])
        assert f"tag {address}: the server's text is not utf-8; set `encoding`" in caplog.text
        assert await session.write((own, "Maß"), (own, "Ω")) == [status.GOOD, status.BAD_OUT_OF_RANGE]
        assert await session.read(own, plain) == ["Maß", None]
    async with connected("opcua", encoding="cp1252", **press.keys) as session:
        assert await session.read(plain) == ["Maß"]


def notification(*values):
    items = [
        ua.MonitoredItemNotification(columns.FIRST_HANDLE + row, ua.DataValue(value))
        for row, value in enumerate(values)
    ]
    return ua.DataChangeNotification(items)


@pytest.mark.parametrize(
    ("encoding", "expected"), [("cp1252", [["a", "", "Tür"], "Tür", "Tür"]), ("utf-8", [None] * 3)]
)
def test_arrays_and_localized_texts_go_by_the_encoding_too(encoding, expected):
    raw = "Tür".encode("cp1252").decode(errors="surrogateescape")
    texts = ua.Variant(["a", None, raw], ua.VariantType.String), ua.LocalizedText(raw, "de"), ua.LocalizedText(raw)
    decoder = Texts([tag("i=1")] * 3, encoding, lambda message: None)
    _, reading, _ = columns.decode_notification(struct_to_binary(notification(*texts)), 3, 0, decoder)
    assert [value.tolist() if hasattr(value, "tolist") else value for value in values_of(reading)] == expected


def test_several_notifications_of_length_minus_one_are_told_apart():
    encoded = [extensionobject_to_binary(notification(value, "x")) for value in (1.5, 2.5)]
    parts = b"".join(each[:5] + struct.pack("<i", -1) + each[9:] for each in encoded)
    message = parse_message(struct.pack("<I8xi", 1, 2) + parts + struct.pack("<iIi", 1, 0, -1))
    values = [values_of(columns.decode_notification(body, 2, 0)[1]) for body in message.changes]
    assert values == [[1.5, "x"], [2.5, "x"]]
