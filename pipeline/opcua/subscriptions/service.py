"""The Subscription service set (OPC 10000-4, 5.13)."""

import struct
from collections.abc import Callable

from asyncua import ua

from pipeline.opcua.encoding.wire import EMPTY
from pipeline.opcua.limits import check_count
from pipeline.opcua.sessions import Request, Service
from pipeline.opcua.subscriptions import wire
from pipeline.opcua.subscriptions.monitoring import Monitoring
from pipeline.opcua.subscriptions.registry import MAX_SUBSCRIPTIONS, Registry
from pipeline.opcua.subscriptions.subscription import Subscription
from pipeline.runtime.turns import Steps

MAX_ACKNOWLEDGEMENTS = 10_000  # in one Publish request
_Ids, _Codes = ua.ObjectIds, ua.StatusCodes


class SubscriptionServices:
    def __init__(self, registry: Registry, monitoring: Monitoring) -> None:
        self._registry, self._monitoring = registry, monitoring
        self.services: dict[int, Service] = {
            _Ids.CreateSubscriptionRequest_Encoding_DefaultBinary: self._create,
            _Ids.ModifySubscriptionRequest_Encoding_DefaultBinary: self._modify,
            _Ids.SetPublishingModeRequest_Encoding_DefaultBinary: self._set_publishing,
            _Ids.DeleteSubscriptionsRequest_Encoding_DefaultBinary: self._delete,
            _Ids.TransferSubscriptionsRequest_Encoding_DefaultBinary: self._transfer,
            _Ids.PublishRequest_Encoding_DefaultBinary: self._publish,
            _Ids.RepublishRequest_Encoding_DefaultBinary: self._republish,
        }

    def _create(self, request: Request) -> None:
        interval, lifetime, keep_alive, most, enabled, priority = wire.ItemReader(request.data).unpack("<dIII?B")
        subscription, revised = self._registry.create(request.session, interval, lifetime, keep_alive, most, priority)
        subscription.enabled = enabled
        request.reply(struct.pack("<I", subscription.id), revised)

    def _modify(self, request: Request) -> None:
        number, *settings = wire.ItemReader(request.data).unpack("<IdIIIB")
        revised = self._registry.own(request.session, number).configure(*settings)
        self._registry.pace()
        request.reply(revised)

    def _set_publishing(self, request: Request) -> Steps[None]:
        reader = wire.ItemReader(request.data)
        (enabled,) = reader.unpack("?")

        def switch(subscription: Subscription) -> None:
            subscription.enabled = enabled
            subscription.wake()

        return self._for_each(request, reader, switch)

    def _delete(self, request: Request) -> Steps[None]:
        yield from self._for_each(request, wire.ItemReader(request.data), self._registry.remove)
        if queue := self._registry.publish_queues.get(request.session):
            queue.serve()

    def _transfer(self, request: Request) -> Steps[None]:
        reader = wire.ItemReader(request.data)
        numbers, (send_initial,) = reader.integers(), reader.unpack("?")
        check_count(len(numbers), MAX_SUBSCRIPTIONS)
        results, taken = {}, []
        try:
            for number in dict.fromkeys(numbers.tolist()):
                if request.session.closed:
                    raise ua.UaStatusCodeError(_Codes.BadSessionClosed)
                try:
                    subscription = self._registry.transfer(request.session, number)
                except ua.UaStatusCodeError as error:
                    results[number] = struct.pack("<I", error.code) + EMPTY
                else:
                    subscription.edits += 1
                    taken.append(subscription)
                    self._monitoring.check_rights(subscription)
                    if send_initial:
                        yield from self._monitoring.resend(subscription)
                    results[number] = EMPTY + wire.integers(list(subscription.sent.messages))
                yield
        finally:
            for subscription in taken:
                subscription.edits -= 1
                subscription.wake()
        request.reply(struct.pack("<i", len(numbers)), *map(results.__getitem__, numbers.tolist()), EMPTY)

    def _publish(self, request: Request) -> None:
        reader = wire.ItemReader(request.data)
        if (count := reader.count()) > MAX_ACKNOWLEDGEMENTS:
            raise ua.UaStatusCodeError(_Codes.BadTooManyOperations)
        queue, codes = self._registry.publish_queue(request.session), []
        for number, sequence in struct.iter_unpack("<II", reader.take(8 * count)):
            if subscription := queue.subscriptions.get(number):
                codes.append(0 if subscription.sent.forget(sequence) else _Codes.BadSequenceNumberUnknown)
            else:
                codes.append(_Codes.BadSubscriptionIdInvalid)
        request.data = b""  # it may wait for an hour
        queue.publish(request, wire.results(codes))

    def _republish(self, request: Request) -> None:
        number, sequence = wire.ItemReader(request.data).unpack("<II")
        if not (message := self._registry.own(request.session, number).sent.messages.get(sequence)):
            raise ua.UaStatusCodeError(_Codes.BadMessageNotAvailable)
        request.reply(*message)

    def _for_each(self, request: Request, reader: wire.ItemReader, act: Callable[[Subscription], None]) -> Steps[None]:
        numbers = reader.integers()
        codes: list[int] = []
        check_count(len(numbers), MAX_SUBSCRIPTIONS)
        for number in numbers.tolist():
            if codes:
                yield
            try:
                act(self._registry.own(request.session, number))
                codes.append(_Codes.Good)
            except ua.UaStatusCodeError as error:
                codes.append(error.code)
        request.reply(wire.results(codes))
