"""The Call service: rights, argument checks and the audit record, around the handlers that surfaces bind."""

import logging
import struct
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from asyncua import ua
from asyncua.ua.ua_binary import struct_to_binary, variant_to_binary

from pipeline.model.access import Identity, Role
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.encoding.wire import EMPTY, INT32, Node, as_node
from pipeline.opcua.limits import MAX_METHODS_PER_CALL, check_count
from pipeline.opcua.services.reply import Reply
from pipeline.opcua.sessions import Request, Session
from pipeline.runtime.turns import Turn, run_steps

log = logging.getLogger(__name__)

_Codes, _Ids = ua.StatusCodes, ua.ObjectIds
_AT_ONCE = 100  # calls for a handler of many
_BARE_RESULT = struct.Struct("<Iiii")  # a CallMethodResult that is only a status
# Many clients send an absent comment, like an empty array, as a Variant of no type.
_MAY_BE_NULL = {ua.NodeId(number) for number in (_Ids.BaseDataType, _Ids.LocalizedText)}


@dataclass(frozen=True)
class Call:
    session: Session
    identity: Identity
    object_id: ua.NodeId
    method_id: ua.NodeId
    arguments: list[Any]  # plain values, of the types that the method declares
    request_size: int  # in bytes, which bounds the work of reading the arguments


# An output that is too large for asyncua's encoder may be bytes: a Variant that is already encoded.
Handler: TypeAlias = Callable[[Call], Awaitable[Sequence[ua.Variant | bytes] | ua.CallMethodResult | None]]
# Gets calls that follow each other in a request, no two on one object. Returns the status of each.
HandlerOfMany: TypeAlias = Callable[[list[Call]], Awaitable[list[int]]]
_Answer: TypeAlias = Callable[[list[Call]], Awaitable[list[ua.CallMethodResult]]]


class _Binding(NamedTuple):
    handler: _Answer
    any_object: bool
    at_once: int
    name: str
    declared: list[ua.Argument]


class _Asked(NamedTuple):
    call: ua.CallMethodRequest
    shown: list[str]  # its arguments, for the audit log


class Methods:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._store = space.store
        self._bindings: dict[ua.NodeId, _Binding] = {}

    def bind(self, method_id: ua.NodeId, handler: Handler, role: Role, any_object: bool) -> None:
        self._bind(method_id, partial(_answer_one, handler), role, any_object, 1)

    def bind_many(self, method_id: ua.NodeId, handler: HandlerOfMany) -> None:
        self._bind(method_id, partial(_answer_many, handler), Role.WRITE, True, _AT_ONCE)

    def _bind(self, method_id: ua.NodeId, answer: _Answer, role: Role, any_object: bool, at_once: int) -> None:
        """The method's node, and that of its arguments, must be there."""
        name, declared = self._name_of(method_id), self._declared_arguments(method_id)
        self._bindings[method_id] = _Binding(answer, any_object, at_once, name, declared)
        self._space.method_roles[method_id] = role

    def _name_of(self, method_id: ua.NodeId) -> str:
        if binding := self._bindings.get(method_id):
            return binding.name
        name = self._store.read(method_id, ua.AttributeIds.BrowseName).Value
        return str(name.Value.Name if name and name.Value else method_id.to_string()[:300])

    async def call(self, request: Request) -> None:
        with Reply(request) as reply:
            async with request.session.call_turn:  # so that a small request does not begin before a large one
                calls = await reply.decode(partial(_decode, request))
                objects = (as_node(call.ObjectId) for call, _ in calls)
                await run_steps(self._space.ready_to_find(request.session.identity, objects))
            reply.add(INT32.pack(len(calls)))
            turn, left = Turn(), len(calls)
            for run in self._runs(calls):
                for result in await self._call_and_audit(request, run):
                    await turn.give_way()  # a handler need never wait
                    try:
                        reply.add(_encode(result), leave=left * _BARE_RESULT.size)
                    except ua.UaStatusCodeError as error:  # the results of the others must still arrive
                        code = error.code if result.OutputArguments else result.StatusCode.value
                        reply.add_unasked(_BARE_RESULT.pack(code, 0, 0, 0))
                    left -= 1
            reply.send(EMPTY)

    def _runs(self, calls: list[_Asked]) -> Iterator[list[_Asked]]:
        """In their order, with those together that a handler may take at once."""
        for method_id, alike in groupby(calls, lambda asked: asked.call.MethodId):
            most = binding.at_once if (binding := self._bindings.get(method_id)) else 1
            run: dict[Node, _Asked] = {}
            for asked in alike:
                if (node := as_node(asked.call.ObjectId)) in run or len(run) == most:
                    yield list(run.values())
                    run = {}
                run[node] = asked
            yield list(run.values())

    async def _call_and_audit(self, request: Request, run: list[_Asked]) -> list[ua.CallMethodResult]:
        calls = [asked.call for asked in run]
        method = self._name_of(calls[0].MethodId)
        try:
            results = await self._call(request, calls)
        except ua.UaStatusCodeError as error:
            results = [_result(error.code)] * len(run)
        except Exception:
            log.exception("the method %s failed", method)
            results = [_result(_Codes.BadInternalError)] * len(run)
        for (call, shown), result in zip(run, results, strict=True):
            target = call.ObjectId.to_string()[:300]
            request.session.audit("call", result.StatusCode.value, method=method, object=target, arguments=shown)
        return results

    async def _call(self, request: Request, calls: list[ua.CallMethodRequest]) -> list[ua.CallMethodResult]:
        session = request.session
        if session.closed:
            raise ua.UaStatusCodeError(_Codes.BadSessionClosed)
        identity = session.identity
        method_id = self._resolve(identity, calls[0])
        if identity.role < self._space.method_roles[method_id] or not self._space.allows(identity, method_id):
            raise ua.UaStatusCodeError(_Codes.BadUserAccessDenied)
        binding = self._bindings[method_id]
        declared, size = binding.declared, len(request.data)
        refusals = [self._refusal(call.InputArguments or [], declared) for call in calls]
        sound = [
            Call(session, identity, call.ObjectId, method_id, _plain(call.InputArguments or [], declared), size)
            for call, refusal in zip(calls, refusals, strict=True)
            if not refusal
        ]
        results = iter(await binding.handler(sound) if sound else ())
        return [refusal or next(results) for refusal in refusals]

    def _refusal(self, given: list[ua.Variant], declared: list[ua.Argument]) -> ua.CallMethodResult | None:
        if len(given) != len(declared):
            return _result(_Codes.BadArgumentsMissing if len(given) < len(declared) else _Codes.BadTooManyArguments)
        if all(fits := list(map(self._fits, given, declared))):
            return None
        each = [ua.StatusCode(0 if fit else _Codes.BadTypeMismatch) for fit in fits]
        return ua.CallMethodResult(ua.StatusCode(_Codes.BadInvalidArgument), each)

    def _resolve(self, identity: Identity, call: ua.CallMethodRequest) -> ua.NodeId:
        """The bound method. A client may name the object's own method, or the one on the object's type."""
        binding = self._bindings.get(call.MethodId)
        if binding and binding.any_object:
            return call.MethodId
        if isinstance(found := self._space.find(identity, as_node(call.ObjectId)), int):
            raise ua.UaStatusCodeError(found)
        methods = self._methods_of(call.ObjectId)
        if binding and any(method.NodeId == call.MethodId for method in methods):
            return call.MethodId
        types = self._targets(call.ObjectId, _Ids.HasTypeDefinition)
        owners = [owner for each in types for owner in self._store.lineage(each.NodeId)]
        known = methods + [method for owner in owners for method in self._methods_of(owner)]
        name = next((method.BrowseName for method in known if method.NodeId == call.MethodId), None)
        if name is None:
            raise ua.UaStatusCodeError(_Codes.BadMethodInvalid)
        for method in known:
            if method.BrowseName == name and method.NodeId in self._bindings:
                return method.NodeId
        raise ua.UaStatusCodeError(_Codes.BadNotExecutable)

    def _methods_of(self, node_id: ua.NodeId) -> list[ua.ReferenceDescription]:
        return [each for each in self._targets(node_id, _Ids.HasComponent) if each.NodeClass == ua.NodeClass.Method]

    def _targets(self, node_id: ua.NodeId, reference_type: int) -> list[ua.ReferenceDescription]:
        wanted = ua.NodeId(reference_type)
        return [each for each in self._store.references(node_id) if each.IsForward and each.ReferenceTypeId == wanted]

    def _declared_arguments(self, method_id: ua.NodeId) -> list[ua.Argument]:
        for reference in self._targets(method_id, _Ids.HasProperty):
            if reference.BrowseName.Name == "InputArguments":
                variant = self._store.read(reference.NodeId, ua.AttributeIds.Value).Value
                return list(variant.Value or ()) if variant else []
        return []

    def _fits(self, given: ua.Variant, declared: ua.Argument) -> bool:
        if given.VariantType == ua.VariantType.Null:
            return _takes_only_arrays(declared) or declared.DataType in _MAY_BE_NULL
        if given.is_array:
            if declared.ValueRank == ua.ValueRank.Scalar or len(given.Dimensions or ()) > 1:
                return False
        elif _takes_only_arrays(declared):
            return False
        is_subtype = self._space.is_subtype
        if given.VariantType == ua.VariantType.ExtensionObject:
            structures = (given.Value or ()) if given.is_array else [given.Value]
            return all(is_subtype(getattr(each, "data_type", ua.NodeId()), declared.DataType) for each in structures)
        actual = ua.NodeId(given.VariantType.value)
        if given.VariantType == ua.VariantType.Variant:  # has the number of BaseDataType, of which all are subtypes
            return bool(declared.DataType == actual)
        if declared.DataType == actual:
            return True
        if is_subtype(declared.DataType, ua.NodeId(_Ids.Enumeration)):
            return given.VariantType is ua.VariantType.Int32
        return is_subtype(actual, declared.DataType) or is_subtype(declared.DataType, actual)


async def _answer_one(handler: Handler, calls: list[Call]) -> list[ua.CallMethodResult]:
    [call] = calls
    if isinstance(outputs := await handler(call), ua.CallMethodResult):  # outputs with a status other than Good
        return [outputs]
    return [ua.CallMethodResult(OutputArguments=list(outputs or ()))]


async def _answer_many(handler: HandlerOfMany, calls: list[Call]) -> list[ua.CallMethodResult]:
    return list(map(_result, await handler(calls)))


def _result(code: int) -> ua.CallMethodResult:
    return ua.CallMethodResult(ua.StatusCode(code))


def _encode(result: ua.CallMethodResult) -> bytes:
    if not result.OutputArguments:
        return bytes(struct_to_binary(result))
    outputs = [each if isinstance(each, bytes) else variant_to_binary(each) for each in result.OutputArguments]
    head = struct_to_binary(replace(result, OutputArguments=[]))[: -INT32.size]  # the outputs come last
    return b"".join((head, INT32.pack(len(outputs)), *outputs))


def _decode(request: Request) -> list[_Asked]:
    calls = request.decode(ua.CallParameters).MethodsToCall
    check_count(len(calls), MAX_METHODS_PER_CALL)
    return [_Asked(call, [repr(given.Value)[:300] for given in (call.InputArguments or [])[:10]]) for call in calls]


def _takes_only_arrays(declared: ua.Argument) -> bool:
    return bool(declared.ValueRank >= ua.ValueRank.OneOrMoreDimensions)


def _plain(given: list[ua.Variant], declared: list[ua.Argument]) -> list[Any]:
    pairs = zip(given, declared, strict=True)
    return [[] if one.Value is None and _takes_only_arrays(argument) else one.Value for one, argument in pairs]
