"""Keeps a session's subscriptions flowing. Each message is taken once and in order, or its loss is told.

There is one Publish request at a time, so responses cannot overtake each other. Tags that a subscription has no room
for go into further ones, and are polled when the server has no more.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from asyncua import ua

from pipeline.model.driver import LinkError
from pipeline.model.tag import Tag
from workers.opcua.backlog import Wait
from workers.opcua.reads import Push
from workers.opcua.sequence import Message, Published, is_before, parse_message, parse_published
from workers.opcua.session import Codes, Fault, Session, decoding
from workers.opcua.subscription import Subscription, WatchedGroup

_UNKNOWN_SUBSCRIPTION: int = Codes.BadSubscriptionIdInvalid
_NO_SUBSCRIPTIONS = (
    Codes.BadTooManySubscriptions,
    Codes.BadServiceUnsupported,
    Codes.BadNotImplemented,
    Codes.BadNotSupported,
    Codes.BadResourceUnavailable,
    Codes.BadOutOfMemory,
)
_ASK_AGAIN = 30.0  # how often refused items are tried


class Stream:
    def __init__(self, session: Session, on_gap: Callable[[], None]) -> None:
        self._session = session
        self._on_gap = on_gap
        self._subscriptions: list[Subscription] = []
        self._changing = asyncio.Lock()
        self._progress = asyncio.Event()
        self._publishing: asyncio.Task[None] | None = None
        self._claiming = False
        self._asked_at = 0.0
        self._cut_at: float | None = None  # up to when the subscriptions of the last connection were heard

    @property
    def emptied_at(self) -> float | None:
        """When the server last had nothing more to send for any subscription."""
        return min((each.emptied_at for each in self._subscriptions), default=None)

    def connected(self, resumed: bool) -> None:
        self._cut_at = self.emptied_at or self._cut_at
        if self._subscriptions and not resumed:
            self._note_gap("the server no longer has the session")
            self._subscriptions = []
        self._publishing = None
        for subscription in self._subscriptions:
            subscription.held, subscription.caught_up = subscription.held or [], False

    def forget(self) -> None:
        self._subscriptions, self._cut_at = [], None

    async def subscribe(self, tags: Sequence[Tag], period: float, push: Push) -> None:
        self._claiming = True
        try:
            async with self._changing:
                group = await self._claim(tags, period, push)
            if self._publishing is None or self._publishing.done():
                self._asked_at = time.monotonic()
                self._publishing = self._session.tasks.spawn(self._publish())
            for subscription in [each for each in self._subscriptions if each.group is group]:
                await self._catch_up(subscription)
        finally:
            self._claiming = False

    async def _claim(self, tags: Sequence[Tag], period: float, push: Push) -> WatchedGroup:
        left_behind = (each.group for each in self._subscriptions if each.held is not None)
        old = next((each for each in left_behind if each.period == period and each.tags == tags), None)
        group = old or WatchedGroup(self._session, tags, period, push)
        group.push = push
        if not old and self._cut_at is not None:
            group.lose(group.unplaced, self._cut_at)
        for subscription in [each for each in self._subscriptions if each.group is group]:
            if not subscription.id or await self._republish(subscription) == _UNKNOWN_SUBSCRIPTION:
                await self._renew(subscription, "the server no longer has the subscription")
        await self._place(group)
        return group

    async def _place(self, group: WatchedGroup) -> None:
        while group.unplaced:
            subscription, group.unplaced = Subscription(self._session, group, group.unplaced), []
            self._subscriptions.append(subscription)  # first, so that its rows outlast a cut link
            await self._create(subscription)
        if group.polled and (group.polling is None or group.polling.done()):
            group.polling = self._session.tasks.spawn(group.reader.poll(group.polled, group.period, group.push))

    async def _create(self, subscription: Subscription) -> None:
        """If the server has no room for it or for any of its items, its tags are polled."""
        group = subscription.group
        try:
            await subscription.create()
            if not group.unplaced or len(subscription.rows) > len(subscription.refused):
                return
            await self._delete(subscription.id)
            reason = "the server has no room for more monitored items"
        except Fault as fault:
            if fault.code not in _NO_SUBSCRIPTIONS:
                raise
            reason = str(fault)
        self._subscriptions.remove(subscription)
        subscription.caught_up, subscription.held = True, None
        rows, group.unplaced = subscription.rows + group.unplaced, []
        group.polled += rows
        group.hear(rows)
        self._session.log.warning("%s; %d tags from %s on are polled", reason, len(rows), group.tags[rows[0]].name)

    async def _catch_up(self, subscription: Subscription) -> None:
        """A value from before the loss is Good again only once the server has had its say."""
        began, patience = time.monotonic(), self._session.settings.timeout
        try:
            async with asyncio.timeout(patience):
                while not subscription.caught_up and self._session.failure is None:
                    self._progress.clear()
                    await self._progress.wait()
        except TimeoutError:  # a slow subscription may have nothing to say for that long
            if subscription.heard_at < began and 2 * subscription.quiet_for < patience:
                subscription.id = 0  # so that the next connection makes a new one
                self._session.fail(f"the server published nothing within {patience:g} s")
        self._session.check_open()
        if subscription.held is not None:
            subscription.release()

    async def _publish(self) -> None:
        request = ua.PublishRequest()
        answered_at = time.monotonic()
        try:
            while self._subscriptions:
                known = {subscription.id for subscription in self._subscriptions}
                patience = min(2 * each.quiet_for for each in self._subscriptions) + self._session.settings.timeout
                body, ended, asked = b"", set[int](), time.monotonic()
                try:
                    body = await self._session.call(request, patience)
                    answered_at = time.monotonic()
                except Fault as fault:
                    if fault.code == Codes.BadTooManyPublishRequests and time.monotonic() - answered_at < patience:
                        await asyncio.sleep(min(each.group.period for each in self._subscriptions))
                    elif fault.code not in (Codes.BadTimeout, Codes.BadNoSubscription):
                        raise
                    ended = known if fault.code == Codes.BadNoSubscription else ended
                stamp = self._session.stamp
                async with self._changing:
                    taken = await self._take(body, asked, stamp) if body else []
                    request = ua.PublishRequest(Parameters=ua.PublishParameters(taken))
                    await self._tend(ended)
                self._progress.set()
        except Exception as error:
            if not isinstance(error, LinkError):
                self._session.log.exception("the subscription failed")
            if self._session.failure is None:  # the same message would fail again if it were replayed
                for subscription in self._subscriptions:
                    subscription.id = 0
            self._session.fail(str(error))
        finally:
            self._progress.set()

    async def _take(self, body: bytes, asked: float, stamp: float) -> list[ua.SubscriptionAcknowledgement]:
        with decoding():
            published = parse_published(body)
        published = published._replace(message=published.message.dated(stamp))
        subscription = next((each for each in self._subscriptions if each.id == published.subscription), None)
        if subscription is None:
            await self._delete(published.subscription)
            return []
        if reason := await self._follow(subscription, published, asked):
            await self._renew(subscription, reason)
            return []
        subscription.heard_at = time.monotonic()
        subscription.caught_up |= not published.more
        taken = (n for n in {*published.available, published.message.number} if is_before(n, subscription.expected))
        return [ua.SubscriptionAcknowledgement(subscription.id, number) for number in taken]

    async def _follow(self, subscription: Subscription, published: Published, asked: float) -> str | None:
        """Returns why the subscription cannot go on, if so."""
        message = published.message
        if message.ended:
            return "the server ended the subscription"
        if is_before(subscription.expected, message.number) and await self._republish(subscription, message.number):
            return f"the server cannot send message {subscription.expected} again"
        if message.keep_alive:
            subscription.wait_of(message, asked, published.more)
        elif message.number == subscription.expected:
            self._pass_on(subscription, message, subscription.wait_of(message, asked, published.more))
        return None

    def _pass_on(self, subscription: Subscription, message: Message, wait: Wait) -> None:
        if subscription.take(message, wait):
            self._note_gap("more waited at the server than it could queue or date")

    async def _republish(self, subscription: Subscription, until: int | None = None) -> int | None:
        """Asks for one missed message after another. Returns the refusal, if it comes before `until`."""
        while subscription.expected != until:
            asked = ua.RepublishParameters(subscription.id, subscription.expected)
            try:
                body = await self._session.call(ua.RepublishRequest(Parameters=asked))
            except Fault as fault:
                return fault.code
            overdue = max(0, time.monotonic() - subscription.emptied_at - subscription.quiet_for)
            with decoding():  # it first answered the request that was waiting, so it was not overdue then
                message = parse_message(body).dated(self._session.stamp - overdue)
            if message.number != subscription.expected or message.keep_alive:  # asyncua's way to say that it has none
                return int(Codes.BadMessageNotAvailable)
            self._pass_on(subscription, message, subscription.wait_of(message))
        return None

    async def _tend(self, ended: set[int]) -> None:
        now = time.monotonic()
        retry = now - self._asked_at > _ASK_AGAIN
        for subscription in list(self._subscriptions):
            if subscription.held is not None and not self._claiming:  # its tags went while the link was cut
                self._subscriptions.remove(subscription)
                await self._delete(subscription.id)
                self._note_gap("the tags changed while the link was cut")
            elif subscription.id and (subscription.id in ended or await self._has_vanished(subscription)):
                await self._renew(subscription, "the server no longer has the subscription")
            elif subscription.id and subscription.lacks_times:
                await subscription.ask_for_server_times()
            elif retry and subscription.refused and subscription.held is None:
                await subscription.add_items(subscription.id, list(subscription.refused))
                await self._place(subscription.group)
        if retry:
            self._asked_at = now

    async def _has_vanished(self, subscription: Subscription) -> bool:
        """Messages for the others hide the silence of one subscription, so an overdue one is asked after."""
        if time.monotonic() - subscription.heard_at < 3 * subscription.quiet_for:
            return False
        subscription.heard_at = time.monotonic()
        return await self._republish(subscription) == _UNKNOWN_SUBSCRIPTION

    async def _renew(self, subscription: Subscription, reason: str) -> None:
        self._note_gap(reason)
        subscription.group.lose(subscription.rows, subscription.emptied_at)
        old, subscription.id = subscription.id, 0
        await self._delete(old)
        await self._create(subscription)
        await self._place(subscription.group)

    async def _delete(self, subscription_id: int) -> None:
        with suppress(Fault):  # it may be gone already
            await self._session.call(
                ua.DeleteSubscriptionsRequest(Parameters=ua.DeleteSubscriptionsParameters([subscription_id]))
            )

    def _note_gap(self, reason: str) -> None:
        self._session.log.warning("values were missed, since %s", reason)
        self._on_gap()
