"""Line protocol. No I/O.

- A field has one type whatever the tag's is, so no tag and no reload can cause a conflict of types.
- A newline only ever ends a line, so a body can be cut at any of them.
- Good numbers are written a column at a time, in fields of one width: 21.5 may be `00215000000e-07`.
"""

import math
import re
import zlib

import numpy as np
from numpy.typing import NDArray

from pipeline.formats.decimals import MOST_PLACES, Decimals, Integers, to_decimals
from pipeline.formats.text import printable
from pipeline.model.records import AlarmEvent
from pipeline.model.types import DataType, Objects, Slots
from pipeline.outputs.database.samples import Samples, storable, value_text

_FOUR_DIGITS = np.array([b"%04d" % number for number in range(10_000)]).view(np.uint32)
_EXPONENTS = np.array([b"e%+03d" % -places for places in range(-MOST_PLACES, MOST_PLACES + 1)]).view(np.uint32)
_TABLE_BYTES = 2**18  # such a table stays in the CPU's cache while its columns are written
_GOOD = b",status=0i "
_TAG_ESCAPES = str.maketrans({",": r"\,", "=": r"\=", " ": r"\ "})
_TEXT_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": "␊"})
_AMBIGUOUS_BACKSLASH = re.compile(r"\\(?=[\\,= ]|$)")  # servers disagree on these, and some take them for an escape


def tag_value(name: str) -> str:
    return _AMBIGUOUS_BACKSLASH.sub("%5C", printable(name)).translate(_TAG_ESCAPES)


def quoted(text: str) -> str:
    return f'"{storable(text).translate(_TEXT_ESCAPES)}"'


def name_of_line(line: bytes) -> str:
    found = re.search(rb",(?:tag|alarm)=((?:\\.|[^ ,])*)", line)
    return re.sub(r"\\([,= ])", r"\1", found[1].decode()) if found else "a point"


def event_line(measurement: str, gateway: str, event: AlarmEvent) -> bytes:
    """A refresh falls on the point of the event that it repeats. The nanoseconds part two events of one moment."""
    fields = [f"{key}={int(event[key])}i" for key in ("active", "acknowledged", "severity") if key in event]
    fields += [f"{key}={quoted(event.get(key, ''))}" for key in ("message", "comment", "user")]
    if event["change"] != "refresh":
        fields.append(f"change={quoted(event['change'])}")
    time = event["time"] // 1000 * 1000 + zlib.crc32(event.get("event_id", "").encode()) % 1000
    series = f"{measurement}_alarms,alarm={tag_value(event['alarm'])},gateway={tag_value(gateway)}"
    return f"{series} {','.join(fields)} {time}\n".encode()


class ValueLines:
    """For one list of names, by slot."""

    def __init__(self, measurement: str, gateway: str, names: Objects) -> None:
        self.names = names
        start = f"{measurement},gateway={tag_value(gateway)},tag="
        self._heads = [f"{start}{tag_value(name)} ".encode() if name else b"" for name in names.tolist()]
        self._lengths = np.array(list(map(len, self._heads)), np.uint16)
        # Lines whose heads have one length make a table with no padding.
        self._heads_by_length: dict[int, NDArray[np.void]] = {}
        self._places = np.zeros(len(names), np.intp)
        for length in filter(None, np.unique(self._lengths).tolist()):
            slots = np.flatnonzero(self._lengths == length)
            joined = b"".join([self._heads[slot] for slot in slots.tolist()])
            self._heads_by_length[length] = np.frombuffer(joined, f"V{length}")
            self._places[slots] = np.arange(len(slots))

    def encode(self, samples: Samples) -> list[bytes | memoryview]:
        """Each part has whole lines."""
        usual = samples.has_number & (samples.status == 0) & np.isfinite(samples.number) & (samples.time >= 0)
        usual[list(samples.texts)] = False
        decimals = to_decimals(samples.number if usual.all() else np.where(usual, samples.number, 0))
        usual &= decimals.exact
        parts: list[bytes | memoryview] = [self._line(samples, row) for row in np.flatnonzero(~usual).tolist()]
        lengths, tails = self._lengths.take(samples.slots), _Tails(decimals, samples.time)
        for length, heads in self._heads_by_length.items():
            alike, step = ((lengths == length) & usual).nonzero()[0], _TABLE_BYTES // (length + len(tails.blank))
            for start in range(0, len(alike), step):
                table = tails.table(rows := alike[start : start + step], length)
                _whole(table[:, :length])[:] = heads.take(self._places.take(samples.slots.take(rows)))
                parts.append(table.ravel().data)
        return parts

    def _line(self, samples: Samples, row: int) -> bytes:
        fields, text = "", samples.texts.get(row)
        if samples.has_number[row]:
            if math.isfinite(number := float(samples.number[row])):
                fields = f"value={number!r},"
            else:  # the protocol has no NaN and no infinity
                text = value_text(number, DataType.FLOAT64)
        if text is not None:
            fields += f"text={quoted(text)},"
        head: bytes = self._heads[samples.slots[row]]
        return head + f"{fields}status={samples.status[row]}i {samples.time[row]}\n".encode()


class _Tails:
    """What follows the series in each line."""

    def __init__(self, numbers: Decimals, times: Integers) -> None:
        self._numbers = numbers
        groups = (len(str(max(numbers.digits.max(), -numbers.digits.min()))) + 3) // 4
        self._digits_end, self._has_exponent = len("value=0") + 4 * groups, bool(numbers.places.any())
        self.blank = b"value=0" + b"0000" * groups + b"e+00" * self._has_exponent + _GOOD + b"0" * 19 + b"\n"
        # The values of one reply share a time, so each run of them is worked out once.
        self._starts = np.append(0, (times[1:] != times[:-1]).nonzero()[0] + 1)
        self._times, self._time_texts = times, np.empty((len(self._starts), 20), np.uint8)
        _write_digits(self._time_texts, np.maximum(times[self._starts], 0))

    def table(self, rows: Slots, indent: int) -> NDArray[np.uint8]:
        """The tails of some rows, each with room for a head before it."""
        times, digits, end = self._times.take(rows), self._numbers.digits.take(rows), indent + self._digits_end
        edges = np.concatenate([[0], (times[1:] != times[:-1]).nonzero()[0] + 1, [len(rows)]])
        runs = self._starts.searchsorted(rows.take(edges[:-1]), "right") - 1
        blanks = np.frombuffer(bytearray(bytes(indent) + self.blank) * len(runs), np.uint8).reshape(len(runs), -1)
        blanks[:, -20:-1] = self._time_texts[runs, 1:]
        table = blanks.repeat(edges[1:] - edges[:-1], axis=0)
        table[(digits < 0).nonzero()[0], indent + len("value=")] = ord("-")
        _write_digits(table[:, indent + len("value=0") : end], np.abs(digits))
        if self._has_exponent:
            places = self._numbers.places.take(rows)
            table[:, end : end + 4].view(np.uint32)[:, 0] = _EXPONENTS.take(places + MOST_PLACES)
        return table


def _whole(table: NDArray[np.uint8]) -> NDArray[np.void]:
    """Each row as one item, which is copied at once."""
    return table.view(f"V{table.shape[1]}")[:, 0]


def _write_digits(into: NDArray[np.uint8], numbers: Integers) -> None:
    for column in into.view(np.uint32).T[::-1]:
        rest = numbers // 10_000
        column[:] = _FOUR_DIGITS.take(numbers - rest * 10_000)
        numbers = rest
