"""What a session's subscriptions hold, charged to the byte budget.

Subscriptions and items are paid for when they are made, from a lasting share. The price includes room for one queued
number each, so a client that keeps up never asks for more. Deeper queues and the messages kept for Republish have a
second share, and the largest of them gives way when that share or the whole budget is used up.
"""

from collections.abc import Callable

from pipeline.opcua.encoding.packing import Packed
from pipeline.opcua.subscriptions.items import Items
from pipeline.opcua.subscriptions.queues import NotificationQueue
from pipeline.publisher.budget import Budget

SUBSCRIPTION_BYTES = 32 << 10
ITEM_BYTES = 184  # its columns, and one queued number
MAX_UNACKNOWLEDGED = 256  # messages of one subscription
_PREPAID_PART = 4  # a quarter of each price is for the queue
_MESSAGE_BYTES = 512  # what a kept message takes beside its contents
_LEAST_HEADROOM = 4096


class SessionMemory:
    """It stays with its subscriptions if they outlive the session, or move to another."""

    def __init__(self, budget: Budget) -> None:
        self.lasting = budget.share(None)
        self.waiting = budget.share(self.shed)
        self.holders: set[Queues | Retransmission] = set()

    def shed(self) -> bool:
        """False if nothing more can go."""
        return any(holder.shed() for holder in sorted(self.holders, key=lambda holder: -holder.sheddable))

    def leave(self, holder: "Queues | Retransmission") -> None:
        self.holders.remove(holder)
        if not self.holders:
            self.lasting.close()
            self.waiting.close()


class Queues:
    """What the items of one subscription have queued, and what it has paid for them."""

    def __init__(self, items: Items, owner: int, memory: SessionMemory, wake: Callable[[], None]) -> None:
        self.ready = NotificationQueue(items, "ready")
        self.parked = NotificationQueue(items, "parked")
        self.wake = wake  # called when there is something to report
        self.paid = 0  # from the lasting share
        self._items, self._owner, self.memory = items, owner, memory
        self._leased = 0  # from the other
        self._limit = 0  # nothing is done until the queues outgrow this
        memory.holders.add(self)

    @property
    def sheddable(self) -> int:
        return max(self._leased, self._beyond_prepaid(self._nbytes))

    def pay(self, size: int) -> bool:
        """For the subscription or its items. A negative size is a refund."""
        if size <= 0:
            self.memory.lasting.release(-size)
        elif not self.memory.lasting.take(size):
            return False
        self.paid += size
        self.shrunk()
        return True

    def grown(self) -> None:
        if self.ready.nbytes + self.parked.nbytes > self._limit:
            self._settle()
            while not self._lease() and self.memory.shed():
                pass
            self._limit = max(self._wanted, self.paid // _PREPAID_PART)

    def shrunk(self) -> None:
        if (spare := self._leased - self._beyond_prepaid(self._wanted)) > 0:
            self.memory.waiting.release(spare)
            self._leased -= spare
        self._limit = self.paid // _PREPAID_PART + self._leased

    def shed(self) -> bool:
        if not self.sheddable:
            return False
        before = self._nbytes, self._leased
        self._settle()
        if self._nbytes == before[0]:
            max(self.ready, self.parked, key=lambda queue: queue.nbytes).shed(self._items.of(self._owner))
        if self._nbytes == before[0]:  # each item has only its last value, which is in its price
            self.memory.waiting.release(self._leased)
            self._leased = 0
        self.shrunk()
        return (self._nbytes, self._leased) != before

    def close(self) -> None:
        self.memory.lasting.release(self.paid)
        self.memory.waiting.release(self._leased)
        self.memory.leave(self)

    @property
    def _nbytes(self) -> int:
        return self.ready.nbytes + self.parked.nbytes

    @property
    def _wanted(self) -> int:
        """With headroom, so that the budget is asked once in many batches."""
        return self._nbytes * 9 // 8 + _LEAST_HEADROOM

    def _beyond_prepaid(self, size: int) -> int:
        return max(size - self.paid // _PREPAID_PART, 0)

    def _settle(self) -> None:
        self.ready.settle()
        self.parked.settle()

    def _lease(self) -> bool:
        self.shrunk()
        more = self._beyond_prepaid(self._wanted) - self._leased
        if more and not self.memory.waiting.take(more):
            return False
        self._leased += more
        return True


class Retransmission:
    """The messages that a client has not acknowledged, oldest first, by sequence number."""

    def __init__(self, memory: SessionMemory) -> None:
        self.messages: dict[int, list[Packed]] = {}
        self.sheddable = 0
        self._memory = memory
        memory.holders.add(self)

    def keep(self, sequence: int, message: list[Packed]) -> None:
        """Older messages make room for it. Values that have yet to be sent do not."""
        if len(self.messages) == MAX_UNACKNOWLEDGED:
            self.shed()
        while not self._memory.waiting.take(size := _bytes_of(message)):
            kept = (holder for holder in self._memory.holders if isinstance(holder, Retransmission))
            if not max(kept, key=lambda holder: holder.sheddable).shed():
                return
        self.messages[sequence] = message
        self.sheddable += size

    def forget(self, sequence: int) -> bool:
        if (message := self.messages.pop(sequence, None)) is None:
            return False
        self.sheddable -= (size := _bytes_of(message))
        self._memory.waiting.release(size)
        return True

    def shed(self) -> bool:
        return bool(self.messages) and self.forget(next(iter(self.messages)))

    def clear(self) -> None:
        while self.shed():
            pass

    def close(self) -> None:
        self.clear()
        self._memory.leave(self)


def _bytes_of(message: list[Packed]) -> int:
    return _MESSAGE_BYTES + sum(map(len, message))
