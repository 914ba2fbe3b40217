"""What an edge node says within one MQTT session. No I/O; times are milliseconds since 1970.

- Data names only metrics that the last birth of their device has declared, and with that type.
- A birth has the values of now. All that is older follows it as history, and so never passes for current.
- Each method returns messages that must be sent in order, with none between them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipeline.model import status
from pipeline.model.batch import boxed_rows
from pipeline.model.table import grown
from pipeline.model.types import DataType, Mask, Slots, to_floats
from pipeline.mqtt.message import Message, escape
from pipeline.outputs.sparkplug import encoding
from pipeline.outputs.sparkplug.catalog import NODE, Catalog
from pipeline.outputs.sparkplug.roster import Roster
from pipeline.outputs.sparkplug.rows import Ids, Rows
from pipeline.outputs.sparkplug.settings import SparkplugSettings

NAMESPACE = "spBv1.0"
_ENVELOPE = 32  # bytes of a packet beside its topic and metrics
_DATA_LOST = np.uint32(status.BAD_DATA_LOST)
_TOO_LARGE = "it is larger than the broker allows"


class Topics(NamedTuple):
    group: str
    node: str

    def of(self, verb: str, device: str = "") -> str:
        """`verb` is without the N or D."""
        if device:
            return f"{NAMESPACE}/{self.group}/D{verb}/{self.node}/{escape(device)}"
        return f"{NAMESPACE}/{self.group}/N{verb}/{self.node}"


def node_death(topics: Topics, bd_seq: int, now: int) -> Message:
    metric = encoding.control_metric(encoding.BD_SEQ, DataType.INT64, bd_seq, now)
    return Message(topics.of("DEATH"), encoding.payload(now, metric, None), qos=1)


class EdgeNode:
    def __init__(
        self,
        settings: SparkplugSettings,
        topics: Topics,
        bd_seq: int,
        catalog: Catalog,
        roster: Roster,
        set_aside: Callable[[str, str, int], None],
        max_packet: int,
    ) -> None:
        self.roster = roster
        self._settings, self._topics, self._bd_seq, self._catalog = settings, topics, bd_seq, catalog
        self._set_aside, self._max_packet = set_aside, max_packet
        self._seq = self._now = 0
        self._types = np.zeros(0, np.uint8)  # by id: as declared, or 0
        self._born_at = np.zeros(0, np.int64)  # by id: its time in its last birth
        self._last_birth = 0  # the latest of those
        self._online = np.zeros(0, np.bool_)  # by device
        self._raised: set[int] = set()  # dead devices that have a birth only so that their history can be sent
        self._has_retired = False  # whether births hold metrics whose tags are gone, for the same reason

    def births(self, roster: Roster, now: int) -> list[Message]:
        """At the start of the session, and when a host asks."""
        self._begin(now)
        self.roster, self._has_retired = roster, False
        self._types[:] = 0
        return self._births()

    def changes(self, roster: Roster, rows: Rows, links: Iterable[int], now: int) -> list[Message]:
        """All that has happened since the last call. `links` are the devices whose connection has changed."""
        self._begin(now)
        ids, bad = rows.ids.astype(np.intp), rows.status >= status.BAD
        devices, declared = self._catalog.device_of.take(ids), self._types.take(ids)
        fits = self._online.take(devices) & (declared != 0) & (bad | (declared == rows.types))
        messages = self._live(replace(rows, types=declared).where(fits))
        if roster is not self.roster:
            messages += self._follow(roster)
        elif touched := {*links, *devices.take((bad | ~fits).nonzero()[0]).tolist()}:
            messages += self._settle(touched)
        if not fits.all():  # the host knows already that a dead device has no values
            worth_telling = self._online[devices] | np.isin(devices, devices[~fits & ~bad])
            messages += self.history(rows.take(~fits & worth_telling), now)
        return messages

    def history(self, rows: Rows, now: int) -> list[Message]:
        self._begin(now)
        rows = rows.where((rows.types != 0) | (self._types[rows.ids] != 0))
        undeclared = (self._types[rows.ids] == 0) & (rows.types != 0)
        self._types[rows.ids[undeclared]] = rows.types[undeclared]
        self._has_retired |= not self.roster.properties.keys() >= set(np.unique(rows.ids[undeclared]).tolist())
        devices = self._catalog.device_of[rows.ids]
        grew = set(np.unique(devices[undeclared]).tolist())
        dead = set(np.flatnonzero(np.bincount(devices[~self._online[devices]])).tolist()) - self._raised
        self._raised |= dead
        if NODE in grew:
            messages = self._births(self._raised)
        else:
            messages = [self._birth(device) for device in sorted(grew | dead)]
        return messages + self._data(self._as_declared(rows), historical=True)

    def end_replay(self, now: int) -> list[Message]:
        """Takes back what was born for its history alone."""
        self._now = now
        messages = [self._death(device) for device in sorted(self._raised)]
        return messages + self.births(self.roster, now) if self._has_retired else messages

    def type_to_write(self, metric: int) -> int:
        """0 unless the host has been told of the metric, and that its device is online."""
        known = metric < len(self._types) and self._online[self._catalog.device_of[metric]]
        return int(self._types[metric]) if known else 0

    def _begin(self, now: int) -> None:
        self._now, count = now, len(self._catalog)
        if len(self._types) < count or not len(self._online):
            self._types, self._born_at = grown(self._types, count), grown(self._born_at, count)
            self._online = grown(self._online, len(self._catalog.devices))

    def _follow(self, roster: Roster) -> list[Message]:
        """After a reload."""
        if roster.properties == self.roster.properties:
            self.roster = roster
            return self._settle({NODE, *roster.devices})
        born = {*np.flatnonzero(self._online).tolist(), *self._raised} - {NODE}
        deaths = [self._death(device) for device in sorted(born) if not roster.is_alive(device)]
        return deaths + self.births(roster, self._now)

    def _settle(self, devices: set[int]) -> list[Message]:
        """The births and deaths that bring the host up to date on these."""
        messages = []
        for device in sorted(devices - {NODE}):
            if not self.roster.is_alive(device):
                messages += [self._death(device)] if self._online[device] else []
            elif self._learn_types(device) or not self._online[device]:
                self._online[device] = True
                self._raised.discard(device)
                messages.append(self._birth(device))
        return messages + self._births() if NODE in devices and self._learn_types(NODE) else messages

    def _learn_types(self, device: int) -> bool:
        """Whether any is new. A tag whose device has not told its type yet is in no birth."""
        rows = self.roster.current(device)
        declared = self._types[rows.ids]
        news = (rows.types != 0) & (rows.types != declared) & ((rows.status < status.BAD) | (declared == 0))
        self._types[rows.ids[news]] = rows.types[news]
        return bool(news.any())

    def _births(self, raised: Iterable[int] = ()) -> list[Message]:
        alive = [NODE, *filter(self.roster.is_alive, self.roster.devices)]
        self._seq, self._raised = 0, set(raised) - set(alive)
        self._online[:] = False
        self._online[alive] = True
        for device in (NODE, *self.roster.devices):
            self._learn_types(device)
        return [self._birth(device) for device in (*alive, *sorted(self._raised))]

    def _birth(self, device: int) -> Message:
        """A host marks metrics stale at the time of a death, so only a later time can bring them back."""
        catalog, now = self._catalog, self._now
        rows = self.roster.current(device)
        if not self._online[device]:
            rows.status = np.where(rows.status < status.BAD, np.uint32(status.BAD_NO_COMMUNICATION), rows.status)
        if self._has_retired:
            rows = Rows.join([rows, _retired(np.setdiff1d(np.flatnonzero(catalog.device_of == device), rows.ids))])
        rows = replace(rows, types=self._types[rows.ids], time=np.maximum(rows.time, now))
        rows = rows.where(rows.types != 0)
        rows = rows.take(np.argsort(rows.time, kind="stable"))
        self._born_at[rows.ids], self._last_birth = rows.time, int(rows.time.max(initial=self._last_birth))
        encoded = b""
        if device == NODE:
            encoded += encoding.control_metric(encoding.BD_SEQ, DataType.INT64, self._bd_seq, now)
            encoded += encoding.control_metric(encoding.REBIRTH, DataType.BOOL, False, now)
        topic = self._topics.of("BIRTH", catalog.devices[device])
        if len(rows):
            encoded += self._definitions(rows, self._max_packet - _ENVELOPE - len(topic.encode()) - len(encoded))
        return self._message(topic, encoded)

    def _definitions(self, rows: Rows, room: int) -> bytes:
        """A long string or array must not keep its whole device from being born."""
        properties = [self.roster.properties.get(metric, ()) for metric in rows.ids.tolist()]
        aliases = self._catalog.aliases(rows.ids) if self._settings.metric_aliases else None
        data, offsets = encoding.metrics(rows, aliases, self._names(rows.ids), properties)
        if len(data) <= room:
            return data
        sizes = np.diff(offsets) * (boxed_rows(rows.types) & (rows.status < status.BAD))
        for share in (1 / 2, 1 / 16, 0):
            shortened = replace(rows, status=np.where(lost := sizes > share * room, _DATA_LOST, rows.status))
            if len(short := encoding.metrics(shortened, aliases, self._names(rows.ids), properties)[0]) <= room:
                self._lose(rows, lost, _TOO_LARGE)
                return short
        return data

    def _death(self, device: int) -> Message:
        self._online[device] = False
        self._raised.discard(device)
        return self._message(self._topics.of("DEATH", self._catalog.devices[device]), b"")

    def _live(self, rows: Rows) -> list[Message]:
        """A host may ignore a value that is dated before the birth. So its own time goes as history."""
        if not len(rows) or rows.time.min() >= self._last_birth:
            return self._data(rows)
        born_at = self._born_at[rows.ids]
        as_history = self._data(rows.take(rows.time < born_at), historical=True)
        return as_history + self._data(replace(rows, time=np.maximum(rows.time, born_at)))

    def _as_declared(self, rows: Rows) -> Rows:
        """History from before a tag's type changed is kept if a Double can hold it."""
        declared = self._types[rows.ids]
        if (differs := (declared != rows.types) & (rows.status < status.BAD)).any():
            narrow = [code for code in DataType if code.is_number and code.dtype.itemsize < 8]
            widened = differs & (declared == DataType.FLOAT64) & np.isin(rows.types, narrow)
            rows = replace(rows, bits=np.where(widened, to_floats(rows.bits, rows.types).view(np.uint64), rows.bits))
            rows = self._lose(rows, differs & ~widened, "its type has changed since, and a metric has only one")
        return replace(rows, types=declared)

    def _lose(self, rows: Rows, lost: Mask, why: str) -> Rows:
        """Leaves a mark in the place of each."""
        for metric, count in zip(*np.unique(rows.ids[lost], return_counts=True), strict=True):
            self._set_aside(f"values of {self._catalog.label(metric)}", why, int(count))
        return replace(rows, status=np.where(lost, _DATA_LOST, rows.status))

    def _data(self, rows: Rows, historical: bool = False) -> list[Message]:
        if not len(rows):
            return []
        devices = self._catalog.device_of.take(rows.ids)
        same, back = devices[1:] == devices[:-1], rows.time[1:] < rows.time[:-1]
        if same.all() and not back.any():
            bounds = [0, len(rows)]
        else:  # a message's metrics must be in the order of time
            runs = np.flatnonzero(~same) + 1
            if len(set(devices[runs].tolist()) - {devices[0]}) < len(runs) or (same & back).any():
                order = np.lexsort((rows.time, devices))
                rows, devices = rows.take(order), devices[order]
                runs = np.flatnonzero(devices[1:] != devices[:-1]) + 1
            bounds = [0, *runs.tolist(), len(rows)]
        topics = [self._topics.of("DATA", self._catalog.devices[devices[start]]) for start in bounds[:-1]]
        envelope = _ENVELOPE + max(len(topic.encode()) for topic in topics)
        data, offsets = self._encoded(rows, historical)
        if len(data) + envelope > self._max_packet and (huge := np.diff(offsets) + envelope > self._max_packet).any():
            data, offsets = self._encoded(self._lose(rows, huge, _TOO_LARGE), historical)
        room = min(self._settings.max_size, self._max_packet) - envelope
        return [
            self._message(topic, memoryview(data)[start:end])
            for topic, (first, last) in zip(topics, pairwise(bounds), strict=True)
            for start, end in _pieces(offsets[first : last + 1], room)
        ]

    def _encoded(self, rows: Rows, historical: bool) -> tuple[bytes, Slots]:
        if self._settings.metric_aliases:
            return encoding.metrics(rows, self._catalog.aliases(rows.ids), historical=historical)
        return encoding.metrics(rows, None, self._names(rows.ids), historical=historical)

    def _names(self, ids: Ids) -> list[str]:
        return [self._catalog.keys[metric][1] for metric in ids.tolist()]

    def _message(self, topic: str, encoded_metrics: bytes | memoryview) -> Message:
        seq, self._seq = self._seq, (self._seq + 1) % 256
        return Message(topic, encoding.payload(self._now, encoded_metrics, seq), qos=0)


def _retired(ids: Slots) -> Rows:
    zeros, codes = np.zeros(len(ids), np.int64), np.full(len(ids), status.BAD_NODE_ID_UNKNOWN, np.uint32)
    return Rows(ids.astype(np.int32), zeros.astype(np.uint8), zeros.view(np.uint64), codes, zeros)


def _pieces(offsets: Slots, room: int) -> Iterator[tuple[int, int]]:
    """Runs of whole metrics. One that is larger than `room` goes alone."""
    at = 0
    while at < len(offsets) - 1:
        end = max(at + 1, int(offsets.searchsorted(offsets[at] + room, "right")) - 1)
        yield int(offsets[at]), int(offsets[end])
        at = end
