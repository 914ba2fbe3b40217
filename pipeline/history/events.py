"""Alarm events as rows of the file. No I/O.

A row is the zlib of MessagePack [[keys, a list of values for each key], ...], since a column compresses better than an
event. Rows that format 1 wrote are one event each, as JSON text.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import groupby

import msgpack

from pipeline.model.records import AlarmEvent

MAX_SPAN = 60 * 10**6  # the events of a row are less than this apart, so its first time is index enough
_MOST_A_ROW = 1000


def time_of(event: AlarmEvent) -> int:
    return int(event["time"]) // 1000


def encode_events(events: Sequence[AlarmEvent]) -> Iterator[tuple[int, bytes]]:
    """Each row, with its earliest time."""
    for _, close in groupby(sorted(events, key=time_of), lambda event: time_of(event) // MAX_SPAN):
        run = list(close)
        for start in range(0, len(run), _MOST_A_ROW):
            alike = groupby(run[start : start + _MOST_A_ROW], tuple)
            tables = [[keys, list(zip(*map(dict.values, group), strict=True))] for keys, group in alike]
            yield time_of(run[start]), zlib.compress(msgpack.packb(tables, unicode_errors="replace"), level=1)


def decode_events(row: bytes | str) -> list[AlarmEvent]:
    if isinstance(row, str):
        return [json.loads(row)]
    tables = msgpack.unpackb(zlib.decompress(row))
    return [dict(zip(keys, values, strict=True)) for keys, columns in tables for values in zip(*columns, strict=True)]
