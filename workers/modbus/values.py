"""How each type lies in registers and coils. No I/O.

In the image a register takes two bytes, as on the wire, and a coil takes one. Bits, bytes and strings are counted in
the register as it is after the byte swap of the tag's `order`, and never follow its word swap.
"""

import struct
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from pipeline.model.tag import TagSpec
from pipeline.model.types import Boxed, DataType, Value
from workers.engine.image import Decode, Field, decode_text, encode_numbers
from workers.modbus import bcd
from workers.modbus.address import BIT_TABLES, Address, extent, first_byte, swaps_bytes

_WHOLE_REGISTERS = frozenset(kind for kind in DataType if kind.is_number and kind.dtype.itemsize > 1)


def field_at(offset: int, address: Address, spec: TagSpec) -> Field:
    """Where a tag lies in the image, given where its first register or coil does."""
    if spec.form in bcd.TYPE_NAMES:
        size = 2 * extent(address, spec)[0]
        return Field(offset, spec.type, count=spec.count, size=size, decode=partial(bcd.decode, spec))
    if spec.type in _WHOLE_REGISTERS:
        return Field(offset, spec.type, spec.order, spec.count)
    if address.table in BIT_TABLES:
        if spec.count:
            return Field(offset, spec.type, count=spec.count, size=spec.count, decode=_decode_coils)
        return Field(offset, spec.type)
    if spec.type is DataType.STRING and not spec.count and not swaps_bytes(spec):
        return Field(
            offset + first_byte(address, spec), spec.type, size=spec.length, decode=_text_decoder(spec.encoding)
        )
    if spec.count or spec.type is DataType.STRING:
        size = 2 * extent(address, spec)[0]
        return Field(offset, spec.type, count=spec.count, size=size, decode=partial(_decode_packed, address, spec))
    if address.bit is not None:
        return Field(offset + ((address.bit < 8) ^ swaps_bytes(spec)), spec.type, bit=address.bit % 8)
    return Field(offset + (first_byte(address, spec) ^ swaps_bytes(spec)), spec.type)


def encode(address: Address, spec: TagSpec, value: Value) -> tuple[list[int], list[int]]:
    """The registers or coils of a value, and for each a mask of the bits that belong to the tag."""
    if address.table in BIT_TABLES:
        coils: list[int] = np.atleast_1d(value).astype(np.uint8).tolist()
        return coils, [0xFFFF] * len(coils)
    if spec.type in _WHOLE_REGISTERS:
        value = bcd.encode(value) if spec.form in bcd.TYPE_NAMES else value
        raw = encode_numbers(spec.type, spec.order, value)
        return list(struct.unpack(f">{len(raw) // 2}H", raw)), [0xFFFF] * (len(raw) // 2)
    size = extent(address, spec)[0]
    place: Callable[[bytes], bytes]
    if address.bit is not None:
        raw, full = np.asarray(value, np.bool_).tobytes(), b"\x01"
        place = partial(_place_bits, address.bit, size)
    else:
        raw, full = _bytes_of(spec, value), b"\xff"
        place = partial(_place_bytes, first_byte(address, spec), size)
    word = _word_type(spec)
    return np.frombuffer(place(raw), word).tolist(), np.frombuffer(place(full * len(raw)), word).tolist()


def _word_type(spec: TagSpec) -> str:
    return "<u2" if swaps_bytes(spec) else ">u2"


def _bytes_of(spec: TagSpec, value: Value) -> bytes:
    if spec.type is not DataType.STRING:
        return encode_numbers(spec.type, "ABCD", value)
    texts = value.tolist() if isinstance(value, np.ndarray) else [value]
    return b"".join(str(text).encode(spec.encoding).ljust(spec.length, b"\0") for text in texts)


def _place_bytes(first: int, registers: int, raw: bytes) -> bytes:
    return (bytes(first) + raw).ljust(2 * registers, b"\0")


def _place_bits(first: int, registers: int, bits: bytes) -> bytes:
    padded = np.frombuffer((bytes(first) + bits).ljust(16 * registers, b"\0"), np.uint8)
    return np.packbits(padded, bitorder="little").view("<u2").astype(">u2").tobytes()


@cache
def _text_decoder(encoding: str) -> Decode:
    return lambda raw: decode_text(raw, encoding)


def _decode_coils(raw: bytes) -> Boxed:
    return np.frombuffer(raw, np.bool_)


def _decode_packed(address: Address, spec: TagSpec, raw: bytes) -> Boxed:
    words = np.frombuffer(raw, _word_type(spec))
    if address.bit is not None:
        bits = np.unpackbits(words.astype("<u2").view(np.uint8), bitorder="little")
        return bits[address.bit : address.bit + spec.count].astype(np.bool_)
    raw = words.astype(">u2").tobytes()[first_byte(address, spec) :]
    if spec.type is not DataType.STRING:
        return np.frombuffer(raw, spec.type.dtype, spec.count)
    starts = range(0, (spec.count or 1) * spec.length, spec.length)
    texts = [decode_text(raw[at : at + spec.length], spec.encoding) for at in starts]
    return np.array(texts, object) if spec.count else texts[0]
