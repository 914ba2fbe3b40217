"""Creates, changes and deletes monitored items in bulk (OPC 10000-4, 5.12), and keeps them on the right tags."""

import math
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import extensionobject_to_binary
from asyncua.ua.uaprotocol_auto import DataChangeFilter  # what is decoded; `ua` names a subclass
from numpy.typing import NDArray

from pipeline.model.batch import boxed_rows
from pipeline.model.columns import as_range, distinct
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
_PERCENT = ua.DeadbandType.Percent.value
_VALUE, _EVENT_NOTIFIER = _Attributes.Value, _Attributes.EventNotifier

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
        if (before := self.status[which]).size:
            self.status[which] = np.where(before == 0, np.uint32(code), before)


class Monitoring:
    def __init__(self, hub: Hub, space: Space, registry: Registry) -> None:
        self._hub, self._space, self._registry = hub, space, registry
        self._engine, self._nodes = registry.engine, registry.nodes
        self._items, self._table = registry.engine.items, hub.table

    def create(self, subscription: Subscription, requested: wire.Requested, timestamps: int, refused: Refused) -> bytes:
        items, table, draft = self._items, self._table, _Draft(requested, wire.CREATE_RESULT)
        names: list[Any] = list(requested.targets)
        ranges: dict[int, slice] = {}
        draft.slot[:] = list(map(table.slot_of.get, names, repeat(NO_SLOT)))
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
        if room < len(names):
            draft.refuse(np.flatnonzero(draft.status == 0)[max(0, room) :], _Codes.BadTooManyMonitoredItems)
        self._price(draft, tags)
        good = self._pay(subscription, draft)
        if len(good) < len(names):
            for code in BAD_USER_ACCESS_DENIED, _Codes.BadTooManyMonitoredItems:
                targets = (requested.targets[at] for at in np.flatnonzero(draft.status == code).tolist())
                refused.setdefault(code, []).extend(
                    each if isinstance(each, str) else as_node(each.node_id) for each in targets
                )
            names = [names[at] for at in good.tolist()]

        rows = items.allocate(len(good), subscription.key)
        subscription.item_count += len(rows)
        where, chosen = as_range(rows), as_range(good)
        items.cost[where] = draft.cost[chosen]
        items.kind[where], items.slot[where] = draft.kind[chosen], draft.slot[chosen]
        items.mode[where] = requested.parameters["lead"][chosen]
        items.reindex(where)
        self._name(rows, names)
        if ranges:
            for at, row in zip(good.tolist(), rows.tolist(), strict=True):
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
        rows = distinct(row_of[good])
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
        if len(enabled):
            self.send_current(enabled)

    def link(self, subscription: Subscription, row: int, add: NDArray[np.uint32], remove: NDArray[np.uint32]) -> bytes:
        links = self._engine.links_of(row)
        removed: Statuses | list[int] = []
        if len(remove):
            removed, links = wire.item_statuses(np.isin(remove, links)), links[~np.isin(links, remove)]
        found = self._items.find(add, subscription.key)[1]
        added, wanted = wire.item_statuses(found), distinct(np.concatenate([links, add[found]]))
        if not self._engine.charge(row, int(self._items.cost[row]) + _LINK_BYTES * (len(wanted) - len(links))):
            added[found], wanted = _Codes.BadTooManyOperations, links
        self._engine.set_links(row, wanted)
        return wire.results(added) + wire.results(removed)

    def send_current(self, rows: Slots) -> None:
        """Queue the present value of each enabled data item, whatever its filter."""
        items, where = self._items, as_range(rows)
        self._engine.restart(where)
        self._engine.read(rows)
        if len(others := rows[items.slot[where] == NO_SLOT]):
            self._nodes.sample(others[items.kind[others] == NODE].tolist())
            lost = others[items.kind[others] == TAG]
            self._refuse(lost, np.array([name in self._table.slot_of for name in items.name[lost]], np.bool_))

    def resend(self, subscription: Subscription) -> Steps[None]:
        """The subscription sends nothing meanwhile, so that its next message begins the whole set."""
        items = self._items
        subscription.edits += 1
        try:
            for piece in items.pieces():
                if self._registry.by_key.get(subscription.key) is not subscription:
                    return
                self._registry.coalescer.flush()
                if len(rows := items.with_nothing_to_report(subscription.key, piece)):
                    self.send_current(rows)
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
        is_value = target.attribute == _VALUE
        slot = self._space.slot_of(target.node_id) if is_value else None
        if target.encoding and (not is_value or slot is not None):
            raise ua.UaStatusCodeError(_Codes.BadDataEncodingInvalid)
        if target.encoding not in ("", "Default Binary"):
            raise ua.UaStatusCodeError(_Codes.BadDataEncodingUnsupported)
        if slot is not None:
            draft.slot[at] = slot
            return
        identity = subscription.session.identity
        if (code := self._space.status_of(identity, target.node_id, target.attribute)) in _NO_SUCH_TARGET:
            raise ua.UaStatusCodeError(code)
        if is_event := target.attribute == _EVENT_NOTIFIER:
            notifier = self._space.read(identity, target.node_id, target.attribute).Value
            if not (notifier and (notifier.Value or 0) & 1):
                raise ua.UaStatusCodeError(_Codes.BadNotReadable)
        draft.kind[at] = EVENT if is_event else NODE
        draft.nodes[at] = NodeItem(target.node_id, target.attribute)

    def _name(self, rows: Slots, asked: list[Any]) -> None:
        """Items on tags get the table's copy of the name, where the request's would be kept for each item."""
        items, names = self._items, self._table.names
        own = [
            name if slot == NO_SLOT else names[slot]
            for name, slot in zip(asked, items.slot[rows].tolist(), strict=True)
        ]
        if own != asked:
            for at, name in enumerate(asked):
                if name != own[at]:
                    own[at], items.aliased[rows[at]] = name, True
        items.name[rows] = np.fromiter(own, object, len(own))

    def _price(self, draft: _Draft, tags: Slots) -> None:
        if draft.nodes:
            draft.cost[draft.kind != TAG] += NODE_ITEM_BYTES
        if len(boxed := tags[boxed_rows(self._table.types[draft.slot[tags]])]):
            draft.cost[boxed] += list(map(self._boxed_bytes, draft.slot[boxed].tolist()))

    def _boxed_bytes(self, slot: int) -> int:
        spec, code = self._table.specs[slot], self._table.types.item(slot)
        width = spec.length or (1 if code == DataType.STRING else element_type(code).dtype.itemsize)
        count = max(spec.count, 1) if spec.count or spec.length else len(self._table.boxed.get(slot, ""))
        return count * width + _ARRAY_BYTES * bool(code & ARRAY)

    def _pay(self, subscription: Subscription, draft: _Draft) -> Slots:
        """For as many of the good items as the budget allows. Returns those."""
        good = np.flatnonzero(draft.status == 0)
        count = len(good)
        while not self._registry.pay(subscription, int(draft.cost[good[:count]].sum())):
            count //= 2
        draft.refuse(good[count:], _Codes.BadTooManyMonitoredItems)
        return good[:count]

    def _check_filters(self, subscription: Subscription, draft: _Draft) -> None:
        filters = draft.requested.filters
        if filters == [wire.NO_OBJECT] and not draft.nodes:
            return
        data_filters = np.full((len(filters), 3), -1.0)  # trigger, type of deadband, and its size
        for number, encoded in enumerate(filters):
            chosen = wire.decode_filter(encoded)
            if isinstance(chosen, DataChangeFilter):
                data_filters[number] = chosen.Trigger, chosen.DeadbandType, chosen.DeadbandValue
                continue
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
            else:
                code = _Codes.BadMonitoredItemFilterUnsupported if chosen else _Codes.BadMonitoredItemFilterInvalid
                draft.refuse(users, code)
        asked = data_filters[draft.requested.filter_of]
        if len(users := np.flatnonzero((asked[:, 0] >= 0) & (draft.status == 0))):
            self._check_data_filters(subscription, draft, users, asked[users])

    def _check_data_filters(
        self, subscription: Subscription, draft: _Draft, users: Slots, asked: NDArray[np.float64]
    ) -> None:
        triggers, kinds, sizes = asked.T
        draft.trigger[users] = triggers
        draft.refuse(users[draft.kind[users] == EVENT], _Codes.BadFilterNotAllowed)
        on_nodes = draft.kind[users] == NODE
        for at, kind in zip(users[on_nodes].tolist(), kinds[on_nodes].tolist(), strict=True):
            item = draft.nodes[at]
            value = self._space.read(subscription.session.identity, item.node_id, item.attribute).Value
            if item.attribute != _VALUE or (kind and not (value and is_numeric(value.VariantType.value))):
                draft.refuse(at, _Codes.BadFilterNotAllowed)
        sound = (kinds <= _PERCENT) & (sizes >= 0) & ((kinds != _PERCENT) | (sizes <= 100))
        draft.refuse(users[(kinds > 0) & ~sound], _Codes.BadDeadbandFilterInvalid)
        banded = (kinds > 0) & sound
        users, kinds, sizes = users[banded], kinds[banded], sizes[banded]
        tags = users[draft.slot[users] != NO_SLOT]
        types = self._table.types[draft.slot[tags]] & np.uint8(ARRAY - 1)
        draft.refuse(
            tags[(types == DataType.BOOL.value) | (types > DataType.FLOAT64.value)], _Codes.BadFilterNotAllowed
        )
        draft.deadband[users] = sizes
        users, sizes = users[kinds == _PERCENT], sizes[kinds == _PERCENT]
        spans = self._spans(draft.slot[users])
        draft.refuse(users[np.isnan(spans)], _Codes.BadDeadbandFilterInvalid)  # OPC 10000-8, 7.3.2
        draft.deadband[users], draft.percent[users] = spans * sizes / 100, sizes

    def _spans(self, slots: Slots) -> NDArray[np.float64]:
        ranges = (None if slot == NO_SLOT else self._space.eu_range(slot) for slot in slots.tolist())
        return np.array([abs(limits[1] - limits[0]) if limits else math.nan for limits in ranges], np.float64)

    def _apply(self, subscription: Subscription, draft: _Draft, good: Slots, rows: Slots, timestamps: int) -> None:
        chosen, where = as_range(good), as_range(rows)
        items, asked, kinds = self._items, draft.requested.parameters[chosen], draft.kind[chosen]
        milliseconds = np.where(asked["interval"] >= 0, asked["interval"], 1000 * subscription.interval)
        milliseconds = np.minimum(milliseconds, 1000 * MAX_INTERVAL)
        wanted = asked["queue"]
        sizes = np.minimum(np.maximum(wanted, 1), MAX_QUEUE_SIZE)
        if draft.nodes:
            events, nodes, step = kinds == EVENT, kinds == NODE, 1000 * NODE_INTERVAL
            least = [1000 * STATIC_INTERVAL if _is_static(draft.nodes[at]) else step for at in good[nodes].tolist()]
            milliseconds[nodes] = np.maximum(np.ceil(milliseconds[nodes] / step) * step, least)
            milliseconds[events] = 0
            sizes[events] = np.where(wanted <= 1, EVENT_QUEUE_SIZE, np.minimum(wanted, MAX_EVENT_QUEUE_SIZE))[events]
            if events.any():
                items.writable("last_encoded")  # where each notes its last event

        items.handle[where], items.discard_oldest[where] = asked["handle"], asked["discard"]
        items.queue_size[where], items.timestamps[where], items.trigger[where] = (
            sizes,
            timestamps,
            draft.trigger[chosen],
        )
        items.put("interval", where, milliseconds / 1000)
        items.put("deadband", where, draft.deadband[chosen])
        items.put("percent", where, draft.percent[chosen])
        draft.results["interval"][chosen], draft.results["queue"][chosen] = milliseconds, sizes
        others = kinds != TAG
        for at, row in zip(good[others].tolist(), rows[others].tolist(), strict=True):
            self._nodes.put(row, draft.nodes[at])


def _is_static(item: NodeItem) -> bool:
    return item.attribute != _VALUE or str(item.node_id.Identifier).startswith((RANGE, UNITS))
