"""Creates, changes and deletes monitored items in bulk (OPC 10000-4, 5.12), and keeps them on the right tags."""

import math
from typing import Any, TypeAlias

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import extensionobject_to_binary
from asyncua.ua.uaprotocol_auto import DataChangeFilter  # what is decoded; `ua` names a subclass
from numpy.typing import NDArray

from pipeline.model.batch import boxed_rows
from pipeline.model.status import BAD_NODE_ID_UNKNOWN, BAD_USER_ACCESS_DENIED
from pipeline.model.types import ARRAY, DataType, Slots, Statuses, element_type
from pipeline.opcua.address_space.space import RANGE, UNITS, Space
from pipeline.opcua.encoding.ranges import parse_range
from pipeline.opcua.encoding.wire import Node, as_node
from pipeline.opcua.services.reply import DECODED
from pipeline.opcua.subscriptions import wire
from pipeline.opcua.subscriptions.event_items import MAX_BACKLOG, EventListener
from pipeline.opcua.subscriptions.events import EventQuery
from pipeline.opcua.subscriptions.filters import is_numeric
from pipeline.opcua.subscriptions.items import EVENT, MAX_ROWS, NO_SLOT, NODE, ON_VALUE, REPORTING, TAG
from pipeline.opcua.subscriptions.memory import ITEM_BYTES
from pipeline.opcua.subscriptions.nodes import NODE_ITEM_BYTES, NodeItem
from pipeline.opcua.subscriptions.registry import Registry
from pipeline.opcua.subscriptions.subscription import MAX_INTERVAL, Subscription
from pipeline.publisher.hub import Hub
from pipeline.runtime.turns import Steps

MAX_QUEUE_SIZE = 10_000
EVENT_QUEUE_SIZE, MAX_EVENT_QUEUE_SIZE = 10_000, 100_000
# What items cost in bytes, beside their rows and their last values.
_ARRAY_BYTES = 2048  # an index range, and working through it or a deadband for each item alone
_EVENT_BYTES = 8 * MAX_BACKLOG
_LINK_BYTES = 100
NODE_INTERVAL = 0.1  # the step of the intervals at which other variables are read
STATIC_INTERVAL = 5.0  # and the least for what seldom changes: attributes, and the properties of tags
_Codes, _Attributes = ua.StatusCodes, ua.AttributeIds
_NO_SUCH_TARGET = (BAD_NODE_ID_UNKNOWN, BAD_USER_ACCESS_DENIED, _Codes.BadAttributeIdInvalid, _Codes.BadNodeIdInvalid)
_PERCENT = ua.DeadbandType.Percent

Refused: TypeAlias = dict[int, list[Node]]  # what the audit log is told of, by status


class _Draft:
    """What a call asks for, while it is checked. A check does not replace the verdict of an earlier one."""

    def __init__(self, requested: wire.Requested, result: np.dtype[Any]) -> None:
        count = len(requested.parameters)
        self.requested = requested
        self.results = np.zeros(count, result)
        self.status: Statuses = self.results["status"]
        self.kind = np.full(count, TAG, np.uint8)
        self.slot = np.full(count, NO_SLOT, np.intp)
        self.trigger = np.full(count, ON_VALUE, np.uint8)
        self.deadband, self.percent = np.zeros(count), np.zeros(count)
        self.cost = np.full(count, ITEM_BYTES)
        self.nodes: dict[int, NodeItem] = {}
        self.filter_results: dict[int, bytes] = {}

    def refuse(self, which: Any, code: int) -> None:
        self.status[which] = np.where(self.status[which] == 0, np.uint32(code), self.status[which])


class Monitoring:
    def __init__(self, hub: Hub, space: Space, registry: Registry) -> None:
        self._hub, self._space, self._registry = hub, space, registry
        self._engine, self._nodes = registry.engine, registry.nodes
        self._items, self._table = registry.engine.items, hub.table

    def create(self, subscription: Subscription, requested: wire.Requested, timestamps: int, refused: Refused) -> bytes:
        items, table, draft = self._items, self._table, _Draft(requested, wire.CREATE_RESULT)
        names: list[Any] = list(requested.targets)
        ranges: dict[int, slice] = {}
        draft.slot[:] = [table.slot_of.get(name, NO_SLOT) if type(name) is str else NO_SLOT for name in names]
        for at in np.flatnonzero(draft.slot == NO_SLOT).tolist():
            target = names[at]
            if isinstance(target, str):
                target = wire.Target(ua.NodeId(target, self._space.namespace), _Attributes.Value, "", "")
            names[at] = target.node_id.Identifier
            try:
                self._resolve(subscription, target, draft, at)
                if target.index_range:
                    ranges[at] = parse_range(target.index_range)
            except ua.UaStatusCodeError as error:
                draft.status[at] = error.code
        tags = np.flatnonzero(draft.slot != NO_SLOT)
        draft.refuse(
            tags[~self._space.visible(subscription.session.identity, draft.slot[tags])], BAD_USER_ACCESS_DENIED
        )
        draft.refuse(requested.parameters["lead"] > REPORTING, _Codes.BadMonitoringModeInvalid)
        self._check_filters(subscription, draft)
        room = min(self._hub.plan.settings.opcua.max_monitored_items, MAX_ROWS) - items.count
        draft.refuse(np.flatnonzero(draft.status == 0)[max(0, room) :], _Codes.BadTooManyMonitoredItems)
        self._price(draft)
        self._pay(subscription, draft)
        for code in BAD_USER_ACCESS_DENIED, _Codes.BadTooManyMonitoredItems:
            targets = (requested.targets[at] for at in np.flatnonzero(draft.status == code).tolist())
            refused.setdefault(code, []).extend(
                each if isinstance(each, str) else as_node(each.node_id) for each in targets
            )

        good = np.flatnonzero(draft.status == 0)
        rows = items.allocate(len(good), subscription.key)
        subscription.item_count += len(rows)
        items.cost[rows] = draft.cost[good]
        items.kind[rows], items.slot[rows] = draft.kind[good], draft.slot[good]
        items.mode[rows] = requested.parameters["lead"][good]
        items.reindex(rows)
        for at, row, slot in zip(good.tolist(), rows.tolist(), draft.slot[good].tolist(), strict=True):
            if slot != NO_SLOT and names[at] == table.names[slot]:
                items.name[row] = table.names[slot]  # shared, where the request's copy would be kept for each item
            elif slot != NO_SLOT:
                items.name[row], items.aliased[row] = names[at], True
            if at in ranges:
                items.ranged[row] = True
                items.put("index_range", row, ranges[at])
        self._apply(subscription, draft, good, rows, timestamps)
        draft.results["id"][good] = items.ids(rows)
        self.send_current(rows)
        return wire.item_results(draft.results, draft.filter_results)

    def modify(self, subscription: Subscription, requested: wire.Requested, timestamps: int) -> bytes:
        items, draft = self._items, _Draft(requested, wire.MODIFY_RESULT)
        rows, found = items.find(requested.parameters["lead"], subscription.key)
        draft.refuse(~found, _Codes.BadMonitoredItemIdInvalid)
        row_of = np.zeros(len(found), np.intp)
        row_of[found], draft.kind[found], draft.slot[found] = rows, items.kind[rows], items.slot[rows]
        for at in np.flatnonzero(draft.kind != TAG).tolist():
            item = self._nodes.by_row[int(row_of[at])]
            draft.nodes[at] = NodeItem(item.node_id, item.attribute)
        self._check_filters(subscription, draft)
        for at in np.flatnonzero((draft.kind == EVENT) & (draft.status == 0)).tolist():
            if not self._engine.charge(int(row_of[at]), NODE_ITEM_BYTES + int(draft.cost[at])):
                draft.refuse(at, _Codes.BadOutOfMemory)
        good = np.flatnonzero(draft.status == 0)
        rows = np.unique(row_of[good])
        self._apply(subscription, draft, good, row_of[good], timestamps)
        for queue in (subscription.queues.ready, subscription.queues.parked):
            queue.resized(rows)
        items.put("due", rows, 0)
        self._engine.read(rows[items.held[rows]])
        return wire.item_results(draft.results, draft.filter_results)

    def set_mode(self, subscription: Subscription, rows: Slots, mode: int) -> None:
        enabled = self._engine.set_mode(subscription.key, rows, mode)
        for row in rows[self._items.kind[rows] != TAG].tolist():
            self._nodes.put(row, self._nodes.by_row[row])
        self.send_current(enabled)

    def link(self, subscription: Subscription, row: int, add: NDArray[np.uint32], remove: NDArray[np.uint32]) -> bytes:
        links = self._engine.links_of(row)
        removed = [0 if number in links else _Codes.BadMonitoredItemIdInvalid for number in remove.tolist()]
        links.difference_update(remove.tolist())
        found = self._items.find(add, subscription.key)[1]
        added = np.where(found, 0, _Codes.BadMonitoredItemIdInvalid)
        cost = int(self._items.cost[row]) + _LINK_BYTES * len(set(add[found].tolist()) - links)
        if not self._engine.charge(row, cost):
            added[found] = _Codes.BadTooManyOperations
        links.update(add[added == 0].tolist())
        return wire.results(added) + wire.results(removed)

    def send_current(self, rows: Slots) -> None:
        """Queue the present value of each enabled data item, whatever its filter."""
        items = self._items
        self._engine.restart(rows)
        self._engine.read(rows)
        self._nodes.sample(rows[items.kind[rows] == NODE].tolist())
        lost = rows[(items.kind[rows] == TAG) & (items.slot[rows] == NO_SLOT)]
        self._refuse(lost, np.array([name in self._table.slot_of for name in items.name[lost]], np.bool_))

    def resend(self, subscription: Subscription) -> Steps[None]:
        """The subscription sends nothing meanwhile, so that its next message begins the whole set."""
        items = self._items
        subscription.edits += 1
        try:
            for rows in items.pieces_of(subscription.key):
                if self._registry.by_key.get(subscription.key) is not subscription:
                    return
                self._registry.coalescer.flush()
                self.send_current(rows[(items.mode[rows] == REPORTING) & (items.ready[rows] == 0)])
                yield
        finally:
            subscription.edits -= 1
            subscription.wake()

    def check_rights(self, subscription: Subscription) -> None:
        """Follow the rights of the session's user, if they have changed."""
        self._registry.coalescer.flush()
        self._registry.events.flush()
        if subscription.identity == subscription.session.identity:
            return
        subscription.identity = subscription.session.identity
        rows = self._items.of(subscription.key)
        kinds = self._items.kind[rows]
        # What is kept for Republish, or queued by other items, was chosen under the old rights.
        if self._follow(subscription, rows[kinds == TAG]) or (kinds != TAG).any():
            subscription.sent.clear()
        self._rescale()
        self._engine.discard(subscription.key, rows[kinds != TAG])
        self.send_current(rows[kinds == NODE])

    def reload(self, retired: Slots) -> None:
        self._registry.coalescer.flush()
        items = self._items
        doubtful = items.aliased | (items.slot == NO_SLOT) | np.isin(items.slot, retired)
        rows = np.flatnonzero((items.owner != 0) & (items.kind == TAG) & doubtful)
        for key in np.unique(items.owner[rows]).tolist():
            self._follow(self._registry.by_key[key], rows[items.owner[rows] == key])
        self._rescale()

    def _follow(self, subscription: Subscription, rows: Slots) -> bool:
        """Look up tag items again, by name and with the rights of their user. True if one has lost its rights."""
        items, slot_of = self._items, self._table.slot_of
        slots = np.array([slot_of.get(name, NO_SLOT) for name in items.name[rows]], np.intp)
        exists = slots != NO_SLOT
        denied = exists.copy()
        denied[exists] = ~self._space.visible(subscription.session.identity, slots[exists])
        slots[denied] = NO_SLOT
        changed = slots != items.slot[rows]
        items.slot[rows] = slots
        items.reindex(rows[changed])
        self._engine.discard(subscription.key, rows[changed & denied])
        self._engine.restart(rows[changed])
        self._engine.read(rows[changed])
        self._refuse(rows[slots == NO_SLOT], exists[slots == NO_SLOT])
        return bool((changed & denied).any())

    def _rescale(self) -> None:
        """Follow the tags' ranges with the percent deadbands."""
        items, rows = self._items, np.flatnonzero(self._items.percent)
        items.put("deadband", rows, np.nan_to_num(self._spans(items.slot[rows])) * items.percent[rows] / 100)

    def _refuse(self, rows: Slots, exists: NDArray[np.bool_]) -> None:
        if len(rows):
            self._engine.refuse(rows[exists], BAD_USER_ACCESS_DENIED)
            self._engine.refuse(rows[~exists], BAD_NODE_ID_UNKNOWN)

    def _resolve(self, subscription: Subscription, target: wire.Target, draft: _Draft, at: int) -> None:
        is_value = target.attribute == _Attributes.Value
        slot = self._space.slot_of(target.node_id) if is_value else None
        if target.encoding and (not is_value or slot is not None):
            raise ua.UaStatusCodeError(_Codes.BadDataEncodingInvalid)
        if target.encoding not in ("", "Default Binary"):
            raise ua.UaStatusCodeError(_Codes.BadDataEncodingUnsupported)
        if slot is not None:
            draft.slot[at] = slot
            return
        value = self._space.read(subscription.session.identity, target.node_id, target.attribute)
        if value.StatusCode is not None and value.StatusCode.value in _NO_SUCH_TARGET:
            raise ua.UaStatusCodeError(value.StatusCode.value)
        is_event = target.attribute == _Attributes.EventNotifier
        if is_event and not (value.Value and (value.Value.Value or 0) & 1):
            raise ua.UaStatusCodeError(_Codes.BadNotReadable)
        draft.kind[at] = EVENT if is_event else NODE
        draft.nodes[at] = NodeItem(target.node_id, target.attribute)

    def _price(self, draft: _Draft) -> None:
        draft.cost[draft.kind != TAG] += NODE_ITEM_BYTES
        tags = np.flatnonzero(draft.slot != NO_SLOT)
        for at in tags[boxed_rows(self._table.types[draft.slot[tags]])].tolist():
            slot = int(draft.slot[at])
            spec, code, value = self._table.specs[slot], self._table.types.item(slot), self._table.boxed.get(slot, "")
            width = spec.length or (1 if code == DataType.STRING else element_type(code).dtype.itemsize)
            draft.cost[at] += max(spec.count, 1) * width if spec.count or spec.length else len(value) * width
            draft.cost[at] += _ARRAY_BYTES * bool(code & ARRAY)

    def _pay(self, subscription: Subscription, draft: _Draft) -> None:
        """For as many of the good items as the budget allows."""
        good = np.flatnonzero(draft.status == 0)
        count = len(good)
        while not self._registry.pay(subscription, int(draft.cost[good[:count]].sum())):
            count //= 2
        draft.refuse(good[count:], _Codes.BadTooManyMonitoredItems)

    def _check_filters(self, subscription: Subscription, draft: _Draft) -> None:
        for number, encoded in enumerate(draft.requested.filters):
            chosen = wire.decode_filter(encoded)
            users = np.flatnonzero((draft.requested.filter_of == number) & (draft.status == 0))
            is_event = draft.kind[users] == EVENT
            events, others = users[is_event], users[~is_event]
            if chosen is None:
                draft.refuse(events, _Codes.BadMonitoredItemFilterInvalid)
            elif isinstance(chosen, ua.EventFilter):
                draft.refuse(others, _Codes.BadFilterNotAllowed)
                query = EventQuery(chosen, self._space.is_subtype)
                draft.refuse(events, query.status)
                draft.cost[events] += _EVENT_BYTES + DECODED * len(encoded)
                result = extensionobject_to_binary(query.result)
                for at in events.tolist():
                    draft.nodes[at].listener = EventListener(draft.nodes[at].node_id, query, encoded)
                    draft.filter_results[at] = result
            elif isinstance(chosen, DataChangeFilter):
                draft.refuse(events, _Codes.BadFilterNotAllowed)
                self._check_data_filter(subscription, chosen, draft, others)
            else:
                code = _Codes.BadMonitoredItemFilterUnsupported if chosen else _Codes.BadMonitoredItemFilterInvalid
                draft.refuse(users, code)

    def _check_data_filter(self, subscription: Subscription, chosen: Any, draft: _Draft, users: Slots) -> None:
        kind, size = chosen.DeadbandType, chosen.DeadbandValue
        draft.trigger[users] = chosen.Trigger
        for at in users[draft.kind[users] == NODE].tolist():
            item = draft.nodes[at]
            value = self._space.read(subscription.session.identity, item.node_id, item.attribute).Value
            if item.attribute != _Attributes.Value or (kind and not (value and is_numeric(value.VariantType.value))):
                draft.refuse(at, _Codes.BadFilterNotAllowed)
        if not kind:
            return
        if kind > _PERCENT or not 0 <= size <= (100 if kind == _PERCENT else math.inf):
            draft.refuse(users, _Codes.BadDeadbandFilterInvalid)
            return
        tags = users[draft.slot[users] != NO_SLOT]
        types = self._table.types[draft.slot[tags]] & np.uint8(ARRAY - 1)
        draft.refuse(
            tags[(types == DataType.BOOL.value) | (types > DataType.FLOAT64.value)], _Codes.BadFilterNotAllowed
        )
        draft.deadband[users] = size
        if kind == _PERCENT:
            spans = self._spans(draft.slot[users])
            draft.refuse(users[np.isnan(spans)], _Codes.BadDeadbandFilterInvalid)  # OPC 10000-8, 7.3.2
            draft.deadband[users], draft.percent[users] = spans * size / 100, size

    def _spans(self, slots: Slots) -> NDArray[np.float64]:
        ranges = (None if slot == NO_SLOT else self._space.eu_range(slot) for slot in slots.tolist())
        return np.array([abs(limits[1] - limits[0]) if limits else math.nan for limits in ranges], np.float64)

    def _apply(self, subscription: Subscription, draft: _Draft, good: Slots, rows: Slots, timestamps: int) -> None:
        items, asked, kinds = self._items, draft.requested.parameters[good], draft.kind[good]
        milliseconds = np.where(asked["interval"] >= 0, asked["interval"], 1000 * subscription.interval)
        milliseconds = np.where(kinds == EVENT, 0, np.minimum(milliseconds, 1000 * MAX_INTERVAL))
        for at in np.flatnonzero(kinds == NODE).tolist():
            item, step = draft.nodes[int(good[at])], 1000 * NODE_INTERVAL
            static = item.attribute != _Attributes.Value or str(item.node_id.Identifier).startswith((RANGE, UNITS))
            milliseconds[at] = max(
                math.ceil(milliseconds[at] / step) * step, 1000 * STATIC_INTERVAL if static else step
            )
        wanted = asked["queue"].astype(np.int64)
        for_events = np.where(wanted <= 1, EVENT_QUEUE_SIZE, np.minimum(wanted, MAX_EVENT_QUEUE_SIZE))
        sizes = np.where(kinds == EVENT, for_events, np.clip(wanted, 1, MAX_QUEUE_SIZE))

        items.handle[rows], items.discard_oldest[rows] = asked["handle"], asked["discard"]
        items.queue_size[rows], items.timestamps[rows], items.trigger[rows] = sizes, timestamps, draft.trigger[good]
        items.put("interval", rows, milliseconds / 1000)
        items.put("deadband", rows, draft.deadband[good])
        items.put("percent", rows, draft.percent[good])
        draft.results["interval"][good], draft.results["queue"][good] = milliseconds, sizes
        if (kinds == EVENT).any():
            items.writable("last_encoded")  # where each notes its last event
        for at, row in zip(good[kinds != TAG].tolist(), rows[kinds != TAG].tolist(), strict=True):
            self._nodes.put(row, draft.nodes[at])
