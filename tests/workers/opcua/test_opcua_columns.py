"""The column decoder against asyncua's encoder, and the pure parts around it."""

import struct
import sys
import uuid
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from asyncua import ua
from asyncua.ua.ua_binary import struct_to_binary, variant_to_binary
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from pipeline.cli.commissioning.reading_values import values_of
from pipeline.model import status
from pipeline.model.types import DataType
from tests.support.drivers import tag
from workers.opcua import columns, readings
from workers.opcua.address import parse_address
from workers.opcua.sequence import following, is_before
from workers.opcua.settings import OpcUaClientSettings

ITEMS, NOW = 6, 77
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DECOY = struct.pack("<IBB", columns.FIRST_HANDLE + 1, 1, 6) + b"\0\0"  # looks like the start of an item


def elements(kind):
    if kind is DataType.BOOL:
        return st.booleans()
    if kind is DataType.STRING:
        return st.text(max_size=8)
    if kind.is_float:
        return st.floats(allow_nan=False, width=8 * kind.dtype.itemsize)
    limits = np.iinfo(kind.dtype)
    return st.integers(limits.min, limits.max) | st.just(np.frombuffer(DECOY, kind.dtype)[0].item())


def variants(kind):
    values = elements(kind) | st.lists(elements(kind), max_size=4)
    return values.map(lambda value: (ua.Variant(value, ua.VariantType(kind)), value))


VARIANTS = st.one_of(
    *(variants(kind) for kind in DataType if kind not in (DataType.UNKNOWN, DataType.DATETIME)),
    st.sampled_from(
        [
            (None, None),
            (ua.Variant(), None),
            (ua.Variant(DECOY * 3), list(DECOY * 3)),
            (ua.Variant(ua.LocalizedText("Tür")), "Tür"),
            (ua.Variant(EPOCH + timedelta(seconds=2)), 2 * 10**9),
            (ua.Variant(datetime(1601, 1, 1, tzinfo=UTC)), None),
            (ua.Variant([1, 2], ua.VariantType.Int16, [2]), [1, 2]),
            (ua.Variant([[1, 2], [3, 4]], ua.VariantType.Int16), None),
            (ua.Variant(uuid.UUID(bytes_le=DECOY * 2)), None),
            (ua.Variant(ua.Range(0, 1)), list(variant_to_binary(ua.Variant(ua.Range(0, 1))))),
        ]
    ),
)
CODES = st.sampled_from([None, 0, 0x480, 0x00960000, 0x40940600, 0x808C0000])
ITEM = st.tuples(st.integers(0, ITEMS - 1), VARIANTS, CODES, st.none() | st.integers(1, 2**32), st.booleans())


def data_value(variant, code=None, seconds=None, more=False):
    value = ua.DataValue(variant, None if code is None else ua.StatusCode(code))
    value.Value = variant
    value.SourceTimestamp = seconds and EPOCH + timedelta(seconds=seconds)
    if more:
        value.ServerTimestamp, value.SourcePicoseconds, value.ServerPicoseconds = EPOCH, 0xA700, 5
    return value


def notification(pairs):
    items = [ua.MonitoredItemNotification(columns.FIRST_HANDLE + row, value) for row, value in pairs]
    return struct_to_binary(ua.DataChangeNotification(items))


def plain(reading):
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values_of(reading)]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(ITEM, max_size=12))
def test_columns_hold_what_asyncua_encoded(items):
    pairs = [(row, data_value(variant, *rest)) for row, (variant, _), *rest in items]
    rows, notified, _ = columns.decode_notification(notification(pairs), ITEMS, NOW)
    read = columns.decode_results(struct.pack("<i", len(pairs)) + b"".join(struct_to_binary(v) for _, v in pairs), NOW)
    assert rows.tolist() == [item[0] for item in items]
    for reading in (notified, read):
        for at, (_, (_, value), code, seconds, _) in enumerate(items):
            bad = status.is_bad(code or 0)
            assert plain(reading)[at] == (None if bad else value)
            assert reading.time[at] == (seconds * 10**9 if seconds else NOW)
            assert reading.status[at] == (code or 0) if bad or value is not None else status.is_bad(reading.status[at])
    turns = list(readings.in_turns(rows, notified))
    assert all(len(set(part.tolist())) == len(part) for part, _ in turns)
    replayed = [pair for part, reading in turns for pair in zip(part.tolist(), plain(reading), strict=True)]
    original = zip(rows.tolist(), plain(notified), strict=True)
    assert sorted(replayed, key=lambda pair: pair[0]) == sorted(original, key=lambda pair: pair[0])


def calls_to_decode(variants):
    body = notification((row, data_value(variant, None, 1000)) for row, variant in enumerate(variants))
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        columns.decode_notification(body, len(variants), NOW)
    finally:
        sys.setprofile(None)
    return len(calls)


def test_numbers_of_mixed_types_cost_no_call_each_while_strings_do():
    mixed = [ua.Variant(1.5), ua.Variant(True), ua.Variant(7, ua.VariantType.Int16)]
    assert calls_to_decode(mixed * 1000) <= calls_to_decode(mixed)
    assert calls_to_decode([ua.Variant("x")] * 1000) > 1000


def test_a_message_cut_short_or_for_an_unknown_item_is_refused():
    body = notification([(0, data_value(ua.Variant(1.5), 0, 5)), (1, data_value(ua.Variant("text"), 0, 5))])
    for size in range(4, len(body) - 4):
        with pytest.raises(ValueError, match="a value"):
            columns.decode_notification(body[:size], 2, NOW)
    with pytest.raises(ValueError, match="does not exist"):
        columns.decode_notification(body, 1, NOW)


def test_a_value_of_another_type_or_length_than_declared_is_bad():
    tags = [tag("a", "float64"), tag("b", "int16"), tag("c", "float64", count=3), tag("d", count=2), tag("e", count=2)]
    values = [1.5, 1.5, [1.5, 2.5], [1.5, 2.5], 1.5]
    rows, reading, _ = columns.decode_notification(notification(enumerate(map(ua.DataValue, values))), 5, NOW)
    assert plain(readings.Declared(tags).check(rows, reading)) == [1.5, None, None, [1.5, 2.5], None]
    assert set(reading.status.tolist()) == {status.GOOD, status.BAD_TYPE_MISMATCH}


def test_sequence_numbers_wrap_to_one():
    assert following(2**32 - 1) == 1
    assert is_before(2**32 - 1, 1)
    assert not is_before(1, 2**32 - 1)
    assert not is_before(5, 5)


@pytest.mark.parametrize(
    "text", ["i=2258", 'ns=3;s="DB"."a;b=c"', "nsu=urn:a%3Bb;i=7", "ns=1;b=AAE=", f"ns=2;g={uuid.UUID(int=5)}"]
)
def test_an_address_prints_as_it_was_typed(text):
    assert str(parse_address(text)) == text


@pytest.mark.parametrize("text", ["", "Speed", "ns=70000;i=1", "ns=1;i=-1", "i=4294967296", "g=5", "b=!", "ns=1;s="])
def test_what_is_no_node_id_is_refused(text):
    with pytest.raises(ValueError, match="not a NodeId"):
        parse_address(text)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({}, "either `endpoint`"),
        ({"endpoint": "http://127.0.0.1"}, "not an OPC UA URL"),
        ({"endpoint": "opc.tcp://ann:x@127.0.0.1"}, "not in the URL"),
        ({"host": "127.0.0.1", "server_fingerprint": "ab" * 20}, "SHA-256"),
        ({"host": "127.0.0.1", "password": "x"}, "needs a `username`"),
        ({"host": "127.0.0.1", "certificate": "a.der"}, "go together"),
        ({"host": "127.0.0.1", "mirror": "Plant"}, "not a NodeId"),
    ],
)
def test_wrong_settings_are_refused(keys, reason):
    with pytest.raises(ValidationError, match=reason):
        OpcUaClientSettings(**keys)


def test_the_defaults():
    made = OpcUaClientSettings(endpoint="opc.tcp://127.0.0.1/UA")
    assert (made.security, made.connect_timeout, made.timeout, made.poll) == ("encrypt", 10, 25, 1)
    assert made.url == "opc.tcp://127.0.0.1:4840/UA"
