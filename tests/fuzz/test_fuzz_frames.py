"""Ring frames and devices' replies: each is decoded to the shape that was asked for, or raises its own error."""

import struct
from contextlib import suppress

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import struct_to_binary
from hypothesis import example, given
from hypothesis import strategies as st

from pipeline.model.batch import Batch
from pipeline.model.driver import LinkError
from pipeline.model.types import ARRAY, DataType
from pipeline.ring.frames import decode_values, encode_values
from tests.support.damage import cases, damaged
from workers.cip import messages
from workers.modbus import requests
from workers.modbus.address import Table
from workers.modbus.frames import with_crc
from workers.modbus.framing import Garbled, TcpFraming
from workers.modbus.serial_framing import RtuFraming
from workers.opcua import columns
from workers.opcua.session import decoding
from workers.s7 import packets
from workers.s7.address import Span


def ring_frame():
    types = np.array([DataType.INT16, DataType.STRING, DataType.STRING | ARRAY, DataType.INT32 | ARRAY], np.uint8)
    batch = Batch.null(np.arange(4), types, 0, 1)
    batch.boxed.update({1: "Tür", 2: np.array(["a", "b"], object), 3: np.arange(3, dtype=np.int32)})
    kind, parts = encode_values(batch)
    return kind, b"".join(parts)


KIND, FRAME = ring_frame()
READ, ANSWER = requests.read(1, Table.HR, 0, 2), bytes.fromhex("01 03 04 AAAA BBBB")
S7_REPLY = bytes.fromhex("3203 0000 0001 0002 000E 0000 0402 FF04 0008 AA00 FF04 0020 01020304")
CIP_REPLY = messages.reply_head(messages.MULTIPLE) + messages.join(
    [messages.reply_head(messages.READ) + b"\xc3\0\1\0"] * 2
)
VALUES = [ua.DataValue(ua.Variant(value)) for value in (1.5, "Tür", [1, 2], ua.LocalizedText("a"), None, True)]
CHANGES = [ua.MonitoredItemNotification(columns.FIRST_HANDLE + row, value) for row, value in enumerate(VALUES)]


@cases(400)
@given(damaged([FRAME]))
def test_ring_frames(payload):
    with suppress(ValueError):
        assert len(decode_values(KIND, 4, payload)) == 4


@cases(300)
@given(damaged([b"\0\1" + len(ANSWER).to_bytes(4) + ANSWER]), st.integers(0, 13))
def test_modbus_tcp_replies(data, split):
    framing = TcpFraming()
    framing.send(READ)
    with suppress(Garbled):
        for piece in (data[:split], data[split:]):
            reply = framing.receive(piece)
            assert reply is None or isinstance(reply, int) or (len(reply) == 4 and ANSWER[:3] + reply in data)


@cases(300)
@given(damaged([with_crc(ANSWER)]))
def test_a_damaged_modbus_rtu_reply_is_never_taken(data):
    framing = RtuFraming()
    framing.send(READ)
    with suppress(Garbled):
        assert framing.receive(data) == (ANSWER[3:] if with_crc(ANSWER) in data else None)


@cases(300)
@given(damaged([S7_REPLY]))
def test_s7_replies(data):
    spans = [Span(0x84, 1, 0, 1), Span(0x84, 1, 4, 4)]
    assert packets.read_results(S7_REPLY, spans) == [b"\xaa", b"\1\2\3\4"]
    with suppress(LinkError):
        for span, result in zip(spans, packets.read_results(data, spans), strict=True):
            assert isinstance(result, int) or len(result) == span.size


@cases(300)
@given(damaged([CIP_REPLY]))
def test_cip_replies(data):
    with suppress(LinkError):
        assert len([messages.parse_reply(reply, messages.READ) for reply in messages.unpack(data, 2)]) == 2


@cases(400)
@given(damaged([struct_to_binary(ua.DataChangeNotification(CHANGES))]))
def test_notifications_from_an_opc_ua_device(body):
    with suppress(LinkError), decoding():
        rows, reading, _ = columns.decode_notification(body, len(VALUES), 0)
        assert len(rows) == len(reading.status) and ((rows >= 0) & (rows < len(VALUES))).all()


@cases(400)
@given(damaged([struct.pack("<i", len(VALUES)) + b"".join(map(struct_to_binary, VALUES))]))
@example(b"\1\0\0\0\x01\x46\1\0\0\0\xff\xff\xff\xff")  # dimensions, and no array
def test_read_results_from_an_opc_ua_device(body):
    with suppress(LinkError), decoding():
        assert len(columns.decode_results(body, 0).status) == max(0, struct.unpack("<i", body[:4].ljust(4, b"\0"))[0])
