"""Which subscriptions there are, whose they are, and how they begin and end."""

import itertools
import random
import time
from typing import Any

from asyncua import ua

from pipeline.auth.accounts import ANONYMOUS
from pipeline.model.access import Identity
from pipeline.model.types import Slots
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.sessions import Session
from pipeline.opcua.subscriptions.coalescer import Coalescer
from pipeline.opcua.subscriptions.engine import ItemEngine
from pipeline.opcua.subscriptions.event_items import EventItems
from pipeline.opcua.subscriptions.items import TAG
from pipeline.opcua.subscriptions.memory import SUBSCRIPTION_BYTES, SessionMemory
from pipeline.opcua.subscriptions.nodes import NodeItems
from pipeline.opcua.subscriptions.subscription import PublishQueue, Subscription
from pipeline.publisher.hub import Hub

MAX_SUBSCRIPTIONS = 10_000  # of the whole server
STALLED_AFTER = 10.0  # seconds that a subscription has waited to send
_MAX_PATIENCE = 0.1
_Codes = ua.StatusCodes


class Registry:
    def __init__(self, hub: Hub, space: Space) -> None:
        self._hub = hub
        self.engine = ItemEngine(hub.table)
        self.coalescer = Coalescer(self.engine)
        self.events = EventItems(self.engine, self._identity_of)
        self.nodes = NodeItems(self.engine, space, self.events, self._identity_of)
        self.by_id: dict[int, Subscription] = {}
        self.by_key: dict[int, Subscription] = {}
        self.publish_queues: dict[Session, PublishQueue] = {}

    def create(self, session: Session, *settings: Any) -> tuple[Subscription, bytes]:
        """Takes and returns what `Subscription.configure` does."""
        self._check_room(session)
        if len(self.by_id) >= MAX_SUBSCRIPTIONS and not self._end_unused(None):
            raise ua.UaStatusCodeError(_Codes.BadTooManySubscriptions)
        # Random, so that an id from before a restart names nobody else's subscription.
        while (number := random.getrandbits(31) or 1) in self.by_id:
            pass
        key = next(key for key in itertools.count(1) if key not in self.by_key)
        queue = self.publish_queue(session)
        sibling = next(iter(queue.subscriptions.values()), None)
        memory = sibling.memory if sibling else SessionMemory(self._hub.budget)
        subscription = Subscription(number, key, session, memory, (self.engine, self.coalescer, self.events), self._end)
        if not self.pay(subscription, SUBSCRIPTION_BYTES):
            subscription.close()
            raise ua.UaStatusCodeError(_Codes.BadTooManySubscriptions)
        self.by_id[number] = self.by_key[key] = subscription
        self.engine.queues[key] = subscription.queues
        revised = subscription.configure(*settings)  # first, so that its timer is set only once
        subscription.attach(queue)
        self.coalescer.patience = min(self.coalescer.patience or _MAX_PATIENCE, subscription.interval / 4)
        return subscription, revised

    def pay(self, subscription: Subscription, size: int) -> bool:
        """If the budget is used up, subscriptions that nobody reads end to make room."""
        while not subscription.queues.pay(size):
            if size > subscription.memory.lasting.room or not self._end_unused(subscription.memory):
                return False
        return True

    def own(self, session: Session, number: int) -> Subscription:
        """The session's subscription, up to date and with its lifetime begun anew."""
        subscription = self.by_id.get(number)
        if not subscription or not subscription.publish_queue or subscription.session is not session:
            raise ua.UaStatusCodeError(_Codes.BadSubscriptionIdInvalid)
        subscription.used = time.monotonic()
        self.coalescer.flush()
        return subscription

    def of(self, session: Session) -> list[Subscription]:
        queue = self.publish_queues.get(session)
        return list(queue.subscriptions.values()) if queue else []

    def publish_queue(self, session: Session) -> PublishQueue:
        if session not in self.publish_queues:
            self.publish_queues[session] = PublishQueue(session, self.coalescer)
        return self.publish_queues[session]

    def transfer(self, session: Session, number: int) -> Subscription:
        if not (subscription := self.by_id.get(number)):
            raise ua.UaStatusCodeError(_Codes.BadSubscriptionIdInvalid)
        if subscription.session is not session:
            if not _same_user(subscription.session, session):
                raise ua.UaStatusCodeError(_Codes.BadUserAccessDenied)
            self._check_room(session)
            previous = subscription.publish_queue
            subscription.attach(self.publish_queue(session))
            if previous:
                previous.farewell(subscription, _Codes.GoodSubscriptionTransferred)
        return subscription

    def session_closed(self, session: Session, delete_subscriptions: bool) -> None:
        if not (queue := self.publish_queues.pop(session, None)):
            return
        queue.refuse_all(_Codes.BadSessionClosed)
        for subscription in list(queue.subscriptions.values()):
            if delete_subscriptions or not _same_user(session, session):  # nobody could ever take it over
                self.remove(subscription)
            else:
                subscription.attach(None)

    def remove(self, subscription: Subscription) -> None:
        if len(rows := self.engine.items.of(subscription.key)):
            self.remove_items(subscription, rows)
        subscription.attach(None)
        subscription.close()
        del self.by_id[subscription.id], self.by_key[subscription.key], self.engine.queues[subscription.key]
        if subscription.interval / 4 <= self.coalescer.patience:
            self.pace()

    def remove_items(self, subscription: Subscription, rows: Slots) -> None:
        self.nodes.remove(rows[self.engine.items.kind[rows] != TAG].tolist())
        subscription.item_count -= len(rows)
        self.engine.delete(subscription.key, rows)

    def pace(self) -> None:
        """Let no batch wait for longer than a quarter of the shortest publishing interval."""
        self.coalescer.patience = min([_MAX_PATIENCE, *(each.interval / 4 for each in self.by_id.values())])

    def stop(self) -> None:
        for subscription in list(self.by_id.values()):
            self.remove(subscription)
        self.coalescer.timer.cancel()
        self.nodes.stop()
        self.events.stop()

    def _check_room(self, session: Session) -> None:
        queue = self.publish_queues.get(session)
        if queue and len(queue.subscriptions) >= self._hub.plan.settings.opcua.max_subscriptions:
            raise ua.UaStatusCodeError(_Codes.BadTooManySubscriptions)

    def _end_unused(self, spared: SessionMemory | None) -> bool:
        """End the largest of those that have no session, or else of those whose client has stalled."""
        since = time.monotonic() - STALLED_AFTER
        unused = [
            each
            for each in self.by_id.values()
            if not each.publish_queue
            or (each.memory is not spared and each.publish_queue.late.get(each, since) < since)
        ]
        if unused:
            self._end(max(unused, key=lambda each: (not each.publish_queue, each.queues.paid)), _Codes.BadOutOfMemory)
        return bool(unused)

    def _end(self, subscription: Subscription, status: int) -> None:
        queue = subscription.publish_queue
        self.remove(subscription)
        if queue:
            queue.farewell(subscription, status)

    def _identity_of(self, row: int) -> Identity:
        return self.by_key[int(self.engine.items.owner[row])].identity


def _same_user(old: Session, new: Session) -> bool:
    """Anonymous clients are told apart only by the application URI of a certificate (OPC 10000-4, 5.13.7)."""
    if old.identity.name != new.identity.name:
        return False
    return new.identity.name != ANONYMOUS or (old.secure and new.secure and old.client_uri == new.client_uri)
