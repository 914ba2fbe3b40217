import struct

import numpy as np
import pytest

from pipeline.model import status
from pipeline.model.types import DataType, scalar_of
from workers.engine.image import Field, Image, encode_numbers


def read(data, *fields):
    image = Image(len(data), fields)
    image.data[:] = data
    reading = image.reading()
    return [reading.boxed.get(row, scalar_of(reading.bits[row], field.type)) for row, field in enumerate(fields)]


@pytest.mark.parametrize(
    ("order", "single", "double"),
    [
        ("ABCD", "449A 5000", "0102 0304 0506 0708"),
        ("CDAB", "5000 449A", "0708 0506 0304 0102"),
        ("BADC", "9A44 0050", "0201 0403 0605 0807"),
        ("DCBA", "0050 9A44", "0807 0605 0403 0201"),
    ],
)
def test_each_byte_order_reads_and_writes_the_same_value(order, single, double):
    for data_type, value, text in ((DataType.FLOAT32, 1234.5, single), (DataType.UINT64, 0x0102030405060708, double)):
        raw = bytes.fromhex(text)
        assert read(b"\0" + raw, Field(1, data_type, order)) == [value]
        assert read(raw * 2, Field(0, data_type, order, count=2))[0].tolist() == [value, value]
        assert encode_numbers(data_type, order, value) == raw


def test_overlapping_fields_of_mixed_types():
    fields = [Field(0, DataType.INT16), Field(0, DataType.INT8), Field(1, DataType.UINT8), Field(0, DataType.UINT16)]
    bits = [Field(0, DataType.BOOL, bit=bit) for bit in (7, 8, 9)]
    assert read(struct.pack(">h", -2), *fields, *bits) == [-2, -1, 254, 65534, True, False, True]


def test_a_bool_array_may_start_inside_a_byte():
    assert np.array_equal(read(b"\x80\x02", Field(0, DataType.BOOL, count=3, bit=7))[0], [True, False, True])


def test_text_that_does_not_decode_is_bad_until_it_does():
    image = Image(1, [Field(0, DataType.STRING, size=1, decode=bytes.decode)])
    for byte, expected in [(0xFF, status.BAD_TYPE_MISMATCH)] * 2 + [(0x41, status.GOOD)]:
        image.data[0] = byte
        assert image.reading().status[0] == expected
    assert image.reading().boxed == {0: "A"}


def test_an_array_is_a_new_object_only_when_its_own_bytes_change():
    image = Image(12, [Field(at, DataType.INT16, "BADC", count=2) for at in (8, 0, 4)])
    before = dict(image.reading().boxed)
    image.data[:4], image.data[8:] = b"\1\0\2\0", b"\xff\xff\3\0"
    after = image.reading().boxed
    assert [after[row].tolist() for row in range(3)] == [[-1, 3], [1, 2], [0, 0]]
    assert [after[row] is before[row] for row in range(3)] == [False, False, True]
    assert [each.tolist() for each in before.values()] == [[0, 0]] * 3
    assert after[0].base is None


def test_a_decoder_that_breaks_leaves_no_old_value_behind():
    def fragile(raw):
        return str(1 // (raw[0] - 1))

    image = Image(
        2, [Field(at, DataType.STRING, size=1, decode=each) for at, each in enumerate((fragile, bytes.decode))]
    )
    image.reading()
    image.data[:] = b"\1B"
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            image.reading()
    image.data[0] = 2
    assert image.reading().boxed == {0: "1", 1: "B"}


def test_every_change_of_a_field_s_bytes_is_seen():
    image = Image(4, [Field(at, DataType.STRING, size=3, decode=bytes.hex) for at in (1, 0)])
    for data in (b"\0\0\0\0", b"\0\0\0 ", b"\0\0\1 ", b"a\0\1\0", b"a\0\2\0", b"a \0\0", b"a\0\0\0"):
        image.data[:] = data
        assert image.reading().boxed == {0: data[1:].hex(), 1: data[:3].hex()}
