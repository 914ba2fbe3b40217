"""The MonitoredItem service set: decodes its requests, and has them carried out in turns.

A subscription may end or be transferred between two turns, so each turn looks it up again.
"""

import struct
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np
from asyncua import ua

from pipeline.model.columns import distinct
from pipeline.model.types import Slots
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.encoding.wire import EMPTY, as_node
from pipeline.opcua.limits import MAX_ITEMS_PER_CALL, check_count
from pipeline.opcua.services.reply import Reply
from pipeline.opcua.sessions import Request, Service, Session
from pipeline.opcua.subscriptions import wire
from pipeline.opcua.subscriptions.items import REPORTING, TAG
from pipeline.opcua.subscriptions.monitoring import Monitoring, Refused
from pipeline.opcua.subscriptions.registry import Registry
from pipeline.opcua.subscriptions.subscription import Subscription
from pipeline.runtime.tracing import span
from pipeline.runtime.turns import Steps

_ITEMS_A_TURN = 1000  # of a request, before others get the event loop
_DECODED_ITEM_BYTES = 200  # with its result
_Ids, _Codes = ua.ObjectIds, ua.StatusCodes


class ItemServices:
    def __init__(self, space: Space, registry: Registry, monitoring: Monitoring) -> None:
        self._space, self._registry, self._monitoring = space, registry, monitoring
        self._items, self._own = registry.engine.items, registry.own
        self.services: dict[int, Service] = {
            _Ids.CreateMonitoredItemsRequest_Encoding_DefaultBinary: self._create,
            _Ids.ModifyMonitoredItemsRequest_Encoding_DefaultBinary: self._modify,
            _Ids.SetMonitoringModeRequest_Encoding_DefaultBinary: self._set_mode,
            _Ids.SetTriggeringRequest_Encoding_DefaultBinary: self._set_triggering,
            _Ids.DeleteMonitoredItemsRequest_Encoding_DefaultBinary: self._delete,
        }

    def _create(self, request: Request) -> Steps[None]:
        refused: Refused = {}
        try:
            with Reply(request) as reply:
                yield from self._edit(
                    request, reply, partial(self._monitoring.create, refused=refused), self._space.namespace
                )
        finally:
            request.session.audit_denied("subscribe", refused.get(_Codes.BadUserAccessDenied, ()))
            request.session.audit_denied("monitor", refused.get(code := _Codes.BadTooManyMonitoredItems, ()), code)

    def _modify(self, request: Request) -> Steps[None]:
        with Reply(request) as reply:
            yield from self._edit(request, reply, self._monitoring.modify, None)

    def _edit(
        self,
        request: Request,
        reply: Reply,
        edit: Callable[[Subscription, wire.Requested, int], bytes],
        namespace: int | None,
    ) -> Steps[None]:
        reader = wire.ItemReader(request.data)
        (number, timestamps), count = reader.unpack("<II"), reader.count()
        self._own(request.session, number)
        if timestamps > ua.TimestampsToReturn.Neither:
            raise ua.UaStatusCodeError(_Codes.BadTimestampsToReturnInvalid)
        check_count(count, MAX_ITEMS_PER_CALL)
        began = time.time_ns()
        turns: list[wire.Requested] = []
        results: list[bytes] = []
        left = count
        reply.hold(len(request.data) + _DECODED_ITEM_BYTES * count)
        while left:  # all is decoded first, so that a broken request does nothing
            if turns:
                yield
            turns.append(reader.items(min(_ITEMS_A_TURN, left), namespace))
            left -= len(turns[-1].parameters)
            strangers = filterfalse(self._space.table.slot_of.__contains__, turns[-1].targets)
            nodes = (each if isinstance(each, str) else as_node(each.node_id) for each in strangers)
            yield from self._space.ready_to_find(request.session.identity, nodes)
        subscription = self._own(request.session, number)
        subscription.edits += 1
        before = subscription.item_count
        try:
            for requested in turns:
                if results:
                    yield
                results.append(edit(self._own(request.session, number), requested, timestamps))
        finally:
            subscription.edits -= 1
            subscription.wake()
        if namespace is not None:
            with span("subscribe", start=began, items=count) as outcome:
                outcome["succeeded"] = subscription.item_count - before
        request.reply(struct.pack("<i", count), *results, EMPTY)

    def _set_mode(self, request: Request) -> Steps[None]:
        reader = wire.ItemReader(request.data)
        number, mode = reader.unpack("<II")
        self._own(request.session, number)
        if mode > REPORTING:
            raise ua.UaStatusCodeError(_Codes.BadMonitoringModeInvalid)
        codes = []
        for subscription, rows, found in self._items_in_turns(request.session, number, reader):
            self._monitoring.set_mode(subscription, rows, mode)
            codes.append(found)
            yield
        request.reply(wire.results(np.concatenate(codes)))

    def _delete(self, request: Request) -> Steps[None]:
        reader = wire.ItemReader(request.data)
        began, parts = time.time_ns(), []
        for subscription, rows, codes in self._items_in_turns(request.session, reader.unpack("<I")[0], reader):
            if len(unique := distinct(rows)) < len(rows):
                firsts = np.unique(rows, return_index=True)[1]
                codes[np.delete(np.flatnonzero(codes == 0), firsts)] = _Codes.BadMonitoredItemIdInvalid
            self._registry.remove_items(subscription, unique)
            parts.append(codes)
            yield
        results = np.concatenate(parts)
        with span("unsubscribe", start=began, items=len(results)) as outcome:
            outcome["succeeded"] = int((results == 0).sum())
        request.reply(wire.results(results))

    def _set_triggering(self, request: Request) -> None:
        reader = wire.ItemReader(request.data)
        (number, trigger), add, remove = reader.unpack("<II"), reader.integers(), reader.integers()
        subscription = self._own(request.session, number)
        check_count(len(add) + len(remove), MAX_ITEMS_PER_CALL)
        rows, _ = self._items.find(np.array([trigger], np.uint32), subscription.key)
        if not len(rows):
            raise ua.UaStatusCodeError(_Codes.BadMonitoredItemIdInvalid)
        request.reply(self._monitoring.link(subscription, int(rows[0]), add, remove))

    def _items_in_turns(
        self, session: Session, number: int, reader: wire.ItemReader
    ) -> Iterator[tuple[Subscription, Slots, Any]]:
        """The items that a request names, and a status for each id. Only those that are not tags take long."""
        key, ids = self._own(session, number).key, reader.integers()
        check_count(len(ids), MAX_ITEMS_PER_CALL)
        rows, found = self._items.find(ids, key)
        slow = np.flatnonzero(found)[self._items.kind[rows] != TAG]
        pieces = np.split(ids, slow[_ITEMS_A_TURN::_ITEMS_A_TURN]) if len(slow) > _ITEMS_A_TURN else [ids]
        for some in pieces:
            subscription = self._own(session, number)
            if some is not ids:
                rows, found = self._items.find(some, key)
            yield subscription, rows, wire.item_statuses(found)
