"""Items on anything but a tag's value: other attributes, and stored and computed variables.

Their samples join the same columns and queues as those of tags. Items on events are listed here too.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import variant_to_binary

from pipeline.model.access import Identity
from pipeline.model.status import BAD, BAD_INTERNAL_ERROR
from pipeline.model.types import ARRAY, DataType, to_bits
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.encoding.packing import DataValues
from pipeline.opcua.subscriptions.engine import ItemEngine
from pipeline.opcua.subscriptions.event_items import EventItems, EventListener
from pipeline.opcua.subscriptions.events import slice_variant
from pipeline.opcua.subscriptions.items import DISABLED, NEVER_SENT
from pipeline.runtime.turns import TURN, Turn

log = logging.getLogger(__name__)

NODE_ITEM_BYTES = 1024  # without its value
_ANY_VARIANT = ARRAY  # the type code of a value that is kept encoded
_AT_ONCE = 200  # samples
_VALUE = ua.AttributeIds.Value


@dataclass(slots=True)
class NodeItem:
    node_id: ua.NodeId
    attribute: int
    listener: EventListener | None = None
    interval: float = 0.0  # of the poll that it is in, if any


class NodeItems:
    def __init__(
        self, engine: ItemEngine, space: Space, events: EventItems, identity_of: Callable[[int], Identity]
    ) -> None:
        self._engine, self._space, self._events, self._identity_of = engine, space, events, identity_of
        self.by_row: dict[int, NodeItem] = {}
        self.by_node: dict[ua.NodeId, set[int]] = {}  # the items on values
        self.announced: set[ua.NodeId] = set()
        self._polls: dict[float, tuple[set[int], asyncio.Task[None]]] = {}
        self._backlog: dict[int, None] = {}  # rows that wait for a sample
        self._catching_up: asyncio.Task[None] | None = None

    def stop(self) -> None:
        if self._catching_up:
            self._catching_up.cancel()

    def put(self, row: int, item: NodeItem) -> None:
        """Add an item, or follow a change to its mode or interval."""
        if before := self.by_row.get(row):
            self._stop_sampling(row, before)
        self.by_row[row] = item
        if self._engine.items.mode[row] == DISABLED:
            self._events.remove(row)
            return
        if item.listener:
            self._events.put(row, item.listener)
            return
        if item.attribute == _VALUE:
            self.by_node.setdefault(item.node_id, set()).add(row)
            if item.node_id in self.announced:
                return
        item.interval = float(self._engine.items.interval[row])
        if item.interval not in self._polls:
            rows: set[int] = set()
            self._polls[item.interval] = rows, asyncio.create_task(self._poll(item.interval, rows))
        self._polls[item.interval][0].add(row)

    def remove(self, rows: Iterable[int]) -> None:
        for row in rows:
            if (item := self.by_row.pop(row)).listener:
                self._events.remove(row)
            else:
                self._stop_sampling(row, item)

    def _stop_sampling(self, row: int, item: NodeItem) -> None:
        if item.attribute == _VALUE and (watchers := self.by_node.get(item.node_id)) is not None:
            watchers.discard(row)
            if not watchers:
                del self.by_node[item.node_id]
        if item.interval:
            rows, task = self._polls[item.interval]
            rows.remove(row)
            if not rows:
                task.cancel()
                del self._polls[item.interval]
            item.interval = 0.0

    def sample(self, rows: Collection[int]) -> None:
        """A few are sampled at once, and many in turns."""
        if len(rows) <= _AT_ONCE:
            self._sample(rows)
            return
        self._backlog.update(dict.fromkeys(rows))
        if not self._catching_up or self._catching_up.done():
            self._catching_up = asyncio.create_task(self._catch_up())

    def _sample(self, rows: Iterable[int]) -> None:
        items = self._engine.items
        rows = [row for row in rows if row in self.by_row and not self.by_row[row].listener and items.mode[row]]
        if not rows:
            return
        values = DataValues.blank(rows, _ANY_VARIANT)
        for at, row in enumerate(rows):
            try:
                self._read(row, values, at)
            except Exception:
                log.exception("%s could not be sampled", self.by_row[row].node_id.to_string())
                values.status[at] = BAD_INTERNAL_ERROR
        # A value that is being fetched comes in a moment, and makes a better first notification.
        fetching = values.status == ua.StatusCodes.BadWaitingForInitialData
        self._engine.sample(values.take(~(fetching & (items.last_type[values.keys] == NEVER_SENT))))

    def _read(self, row: int, values: DataValues, at: int) -> None:
        item, items = self.by_row[row], self._engine.items
        value = self._space.read(self._identity_of(row), item.node_id, item.attribute)
        variant = value.Value or ua.Variant()
        values.status[at] = value.StatusCode.value if value.StatusCode is not None else 0
        if value.SourceTimestamp and item.attribute == _VALUE:
            values.time[at] = max(0, round(value.SourceTimestamp.timestamp() * 1e6) * 1000)
        if values.status[at] >= BAD:
            return
        if items.ranged[row] and (variant := slice_variant(variant, items.index_range[row])).Value is None:
            values.status[at] = ua.StatusCodes.BadIndexRangeNoData
        elif DataType.BOOL <= (code := variant.VariantType.value) <= DataType.FLOAT64 and not variant.is_array:
            values.types[at] = code
            values.bits[at] = to_bits(np.array([variant.Value], DataType(code).dtype))[0]
        else:
            assert values.encoded is not None
            encoded = variant_to_binary(variant)
            if self._engine.charge(row, NODE_ITEM_BYTES + len(encoded)):  # the item keeps it, to compare with the next
                values.encoded[at] = encoded
            else:
                values.status[at] = ua.StatusCodes.BadOutOfMemory

    async def _poll(self, interval: float, rows: set[int]) -> None:
        while True:
            await asyncio.sleep(interval - time.monotonic() % interval + 0.001)
            await self._sample_in_turns(list(rows))

    async def _catch_up(self) -> None:
        while rows := list(self._backlog):
            self._backlog.clear()
            await self._sample_in_turns(rows)

    async def _sample_in_turns(self, rows: list[int]) -> None:
        turn = Turn()
        for start in range(0, len(rows), 32):
            self._sample(rows[start : start + 32])
            await turn.give_way(rest=TURN)  # so that sampling takes half of the time at most
