"""What the server, and the parts of the gateway that own events and variables, may ask of subscriptions."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from asyncua import ua

from pipeline.model.types import ARRAY, DataType
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.encoding.packing import encode_boxed
from pipeline.opcua.services.methods import Call
from pipeline.opcua.sessions import Session
from pipeline.opcua.subscriptions.events import Event, server_event
from pipeline.opcua.subscriptions.item_service import ItemServices
from pipeline.opcua.subscriptions.items import EVENT
from pipeline.opcua.subscriptions.monitoring import Monitoring
from pipeline.opcua.subscriptions.registry import Registry
from pipeline.opcua.subscriptions.service import SubscriptionServices
from pipeline.opcua.subscriptions.subscription import Subscription
from pipeline.publisher.hub import Hub, ReloadDiff
from pipeline.runtime.turns import Turn, run_steps

_Ids, _Codes = ua.ObjectIds, ua.StatusCodes


class Subscriptions:
    def __init__(self, hub: Hub, space: Space) -> None:
        self._registry = registry = Registry(hub, space)
        self._items, self._nodes, self._events = registry.engine.items, registry.nodes, registry.events
        self._monitoring = Monitoring(hub, space, registry)
        self.services = (
            SubscriptionServices(registry, self._monitoring).services
            | ItemServices(space, registry, self._monitoring).services
        )
        hub.sinks.append(registry.coalescer.take)

    @property
    def wants_events(self) -> bool:
        return bool(self._events.listeners)

    def raise_event(self, event: Event) -> None:
        self._events.deliver(event)

    async def refresh_in_turns(
        self, session: Session, subscription_id: int, events: Iterable[Event], item_id: int | None = None
    ) -> None:
        """ConditionRefresh: send events to one subscription or item, between a RefreshStart and a RefreshEnd.

        Live events may come between them, so `events` must make each one only when it is asked for.
        """
        subscription, listeners = self._argument(session, subscription_id), self._events.listeners
        rows = np.array([row for row in listeners if self._items.owner[row] == subscription.key], np.intp)
        if item_id is not None:
            found = self._items.find(np.array([item_id], np.uint32), subscription.key)[0]
            if not len(found) or self._items.kind[found[0]] != EVENT:
                raise ua.UaStatusCodeError(_Codes.BadMonitoredItemIdInvalid)
            rows = np.intersect1d(rows, found)
        if subscription.refreshing:
            raise ua.UaStatusCodeError(_Codes.BadRefreshInProgress)
        ids, wanted = self._items.ids(rows), rows.tolist()
        self._events.deliver(server_event(_Ids.RefreshStartEventType, "Refresh begins"), wanted, forced=True)
        subscription.refreshing, turn = True, Turn()
        try:
            for event in events:
                self._events.deliver(event, wanted)
                if await turn.give_way():
                    left = self._items.find(ids, self._registry.own(session, subscription_id).key)[0].tolist()
                    wanted = [row for row in left if row in listeners]
        finally:
            subscription.refreshing = False
        self._events.deliver(server_event(_Ids.RefreshEndEventType, "Refresh ends"), wanted, forced=True)

    def watched(self, node_id: ua.NodeId) -> bool:
        return node_id in self._nodes.by_node

    def announce(self, node_id: ua.NodeId) -> Callable[[], None]:
        """The variable is never polled. Call the result whenever its value may have changed."""
        self._nodes.announced.add(node_id)
        return lambda: self._nodes.sample(self._nodes.by_node.get(node_id, ()))

    async def list_items(self, call: Call) -> list[bytes]:
        """GetMonitoredItems, with which clients check their subscriptions after a transfer."""
        rows = self._items.of(self._argument(call.session, *call.arguments).key)
        columns = self._items.ids(rows), self._items.handle[rows]
        return [encode_boxed(DataType.UINT32 | ARRAY, column) for column in columns]

    async def resend(self, call: Call) -> None:
        await run_steps(self._monitoring.resend(self._argument(call.session, *call.arguments)))

    def session_closed(self, session: Session, delete_subscriptions: bool) -> None:
        self._registry.session_closed(session, delete_subscriptions)

    def channel_lost(self, session: Session) -> None:
        if queue := self._registry.publish_queues.get(session):
            queue.forget_requests()

    def cancel(self, session: Session, handle: int) -> int:
        queue = self._registry.publish_queues.get(session)
        return queue.cancel(handle) if queue else 0

    def writable(self, session: Session) -> None:
        if queue := self._registry.publish_queues.get(session):
            queue.serve()

    def identity_changed(self, session: Session) -> None:
        for subscription in self._registry.of(session):
            self._monitoring.check_rights(subscription)

    def reload(self, diff: ReloadDiff) -> None:
        self._monitoring.reload(diff.retired)

    def stop(self) -> None:
        self._registry.stop()

    def count_of(self, session: Session) -> int:
        return len(self._registry.of(session))

    def state_of(self, session: Session) -> list[dict[str, Any]]:
        return [
            {
                "id": subscription.id,
                "interval_ms": round(1000 * subscription.interval, 3),
                "items": subscription.item_count,
                "notifications": subscription.notifications,
                "queued": len(subscription.queues.ready),
                "unacknowledged": len(subscription.sent.messages),
            }
            for subscription in self._registry.of(session)
        ]

    def _argument(self, session: Session, number: int) -> Subscription:
        """The subscription that a method call names. Unlike a service, a method says that it is another's."""
        if (named := self._registry.by_id.get(number)) and named.session is not session:
            raise ua.UaStatusCodeError(_Codes.BadUserAccessDenied)
        return self._registry.own(session, number)
