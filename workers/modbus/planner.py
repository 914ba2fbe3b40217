"""Merges tags into few reads, and lays their replies out in one image. No I/O.

A number is never spread over two requests. Each block has its own part of the image, so that tags that overlap cannot
be put together from two replies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.model.tag import Tag
from workers.engine.image import Field
from workers.modbus.address import BIT_TABLES, Table, extent, parse
from workers.modbus.settings import ModbusSettings
from workers.modbus.values import field_at


class Span(NamedTuple):
    """What one tag takes of one block."""

    start: int
    end: int
    row: int


@dataclass(slots=True)
class Block:
    table: Table
    start: int
    end: int
    offset: int  # of `start`, in the image
    spans: list[Span]  # sorted
    goes_on: bool = False  # its one tag ends in a later block

    def offset_of(self, address: int) -> int:
        return self.offset + (address - self.start) * (1 if self.table in BIT_TABLES else 2)


class Layout(NamedTuple):
    blocks: list[Block]
    fields: list[Field]  # one for each tag
    size: int


def plan(tags: Sequence[Tag], settings: ModbusSettings) -> Layout:
    tags = list(tags)  # packed tags are slow to index
    addresses = [parse(tag.address) for tag in tags]
    blocks: list[Block] = []
    fields: dict[int, Field] = {}
    growing: Block | None = None

    def add_block(table: Table, span: Span) -> Block:
        blocks.append(Block(table, span.start, span.end, _image_size(blocks), [span]))
        return blocks[-1]

    for row in sorted(range(len(tags)), key=lambda row: addresses[row][:2]):
        address, spec = addresses[row], tags[row].spec
        table, start = address.table, address.start
        count, together = extent(address, spec)
        end = start + count
        bits = table in BIT_TABLES
        most, gap = (settings.max_bits, 16 * settings.max_gap) if bits else (settings.max_block, settings.max_gap)
        if count > most:  # a long array or string: blocks of its own, side by side in the image
            offset, step, growing = _image_size(blocks), most - most % together, None
            for at in range(start, end, step):
                add_block(table, Span(at, min(at + step, end), row)).goes_on = at + step < end
        else:
            if growing and growing.table is table and start - growing.end <= gap and end - growing.start <= most:
                growing.spans.append(Span(start, end, row))
                growing.end = max(growing.end, end)
            else:
                growing = add_block(table, Span(start, end, row))
            offset = growing.offset_of(start)
        fields[row] = field_at(offset, address, spec)
    return Layout(blocks, [fields[row] for row in range(len(tags))], _image_size(blocks))


def _image_size(blocks: list[Block]) -> int:
    return blocks[-1].offset_of(blocks[-1].end) if blocks else 0
