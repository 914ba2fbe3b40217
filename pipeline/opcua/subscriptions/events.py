"""Events, and the select and where clauses of an EventFilter (OPC 10000-4, 7.7 and 7.22.3)."""

import operator
import re
import sys
import time
import uuid
from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Protocol

from asyncua import ua
from asyncua.ua.ua_binary import variant_from_binary, variant_to_binary

from pipeline.model.access import Identity
from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.encoding.ranges import parse_range
from pipeline.opcua.encoding.wire import INT32, Node, as_node, pack_node

MAX_CLAUSES = 512  # select clauses, and also operands in a where clause
SERVER = ua.NodeId(ua.ObjectIds.Server)
_BASE_EVENT = ua.NodeId(ua.ObjectIds.BaseEventType)
CONDITION_ID = ""  # the browse path of this field is empty
_NULL, _NODE_ID = bytes([ua.VariantType.Null.value]), bytes([ua.VariantType.NodeId.value])
_SHORT = 64  # bytes
_Codes, _Op = ua.StatusCodes, ua.FilterOperator


class Fields(Protocol):
    """By browse path, such as "ActiveState/Id". Bytes are an encoded Variant, which is far quicker to make."""

    def get(self, path: str, /) -> ua.Variant | bytes | None: ...


@dataclass
class Event:
    """A field is asked for only once a client wants it. Those that every event has are filled in if missing."""

    type_id: ua.NodeId
    source: Node
    fields: Fields
    notifiers: Container[ua.NodeId] = ()  # besides the source and the Server object
    may: Callable[[Identity], bool] | None = None  # who may see it

    def __post_init__(self) -> None:
        self.made_at = time.time()
        self._encoded: dict[str | None, bytes] = {None: _NULL}

    def encoded(self, path: str | None) -> bytes:
        if path in self._encoded:
            return self._encoded[path]
        assert path is not None
        if (value := self.fields.get(path)) is None:
            if path not in _OF_EVERY_EVENT:
                return _NULL
            value = _OF_EVERY_EVENT[path](self)
        data: bytes = value if isinstance(value, bytes) else variant_to_binary(value)
        self._encoded[path] = data
        return data

    def field(self, path: str | None) -> ua.Variant:
        if path and isinstance(value := self.fields.get(path), ua.Variant):
            return value
        return _decoded(self.encoded(path))

    def reaches(self, notifier: ua.NodeId, identity: Identity) -> bool:
        heard = notifier == SERVER or notifier in self.notifiers or as_node(notifier) == _plain(self.source)
        return heard and (not self.may or self.may(identity))


def _plain(node: Node) -> Node:
    return node if isinstance(node, str) else as_node(node)


def _decoded(variant: bytes) -> ua.Variant:
    """Where clauses mostly ask for a type, a severity or a state, of which there are few."""
    return (_decode_short if len(variant) <= _SHORT else _decode)(variant)


def _decode(variant: bytes) -> ua.Variant:
    return variant_from_binary(BoundedBuffer(variant))


_decode_short = lru_cache(maxsize=256)(_decode)


def _time_of(event: Event) -> ua.Variant:
    return ua.Variant(datetime.fromtimestamp(event.made_at, UTC), ua.VariantType.DateTime)


_OF_EVERY_EVENT: dict[str, Callable[[Event], ua.Variant | bytes]] = {
    "EventId": lambda event: ua.Variant(uuid.uuid4().bytes, ua.VariantType.ByteString),
    "EventType": lambda event: _NODE_ID + pack_node(event.type_id),
    "SourceNode": lambda event: _NODE_ID + pack_node(event.source),
    "Time": _time_of,
    "ReceiveTime": _time_of,
}


def server_event(type_id: int, message: str) -> Event:
    fields = {
        "SourceName": ua.Variant("Server"),
        "Message": ua.Variant(ua.LocalizedText(message)),
        "Severity": ua.Variant(1, ua.VariantType.UInt16),
    }
    return Event(ua.NodeId(type_id), SERVER, fields)


def _like(text: str, pattern: str) -> bool:
    def translate(match: re.Match[str]) -> str:
        token = match[0]
        if token[0] == "[" and len(token) > 1:
            return token.replace("[^", "[!", 1)
        literal = token[-1]
        return {"%": "*", "_": "?"}.get(token) or (f"[{literal}]" if literal in "*?[" else literal)

    return fnmatchcase(text, re.sub(r"\\.|\[[^\]]{1,64}\]|.", translate, pattern[:1024], flags=re.DOTALL))


def _alike(value: Any, other: Any) -> Any:
    """Text is converted when it meets a number."""
    return float(value) if isinstance(value, str) and isinstance(other, int | float) else value


def _compare(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: None if a is None or b is None else test(_alike(a, b), _alike(b, a))


_equal, _at_most = _compare(operator.eq), _compare(operator.le)
# The least and most operands, and the function. None is the null of three-valued logic.
_OPERATORS: dict[int, tuple[int, int, Callable[..., Any]]] = {
    _Op.Equals: (2, 2, _equal),
    _Op.IsNull: (1, 1, lambda a: a is None),
    _Op.GreaterThan: (2, 2, _compare(operator.gt)),
    _Op.LessThan: (2, 2, _compare(operator.lt)),
    _Op.GreaterThanOrEqual: (2, 2, _compare(operator.ge)),
    _Op.LessThanOrEqual: (2, 2, _at_most),
    _Op.Like: (2, 2, _compare(_like)),
    _Op.Not: (1, 1, lambda a: not a if isinstance(a, bool) else None),
    _Op.Between: (3, 3, lambda a, low, high: _at_most(low, a) and _at_most(a, high)),
    _Op.InList: (2, MAX_CLAUSES, lambda a, *others: None if a is None else any(_equal(a, b) for b in others)),
    _Op.And: (2, 2, lambda a, b: False if a is False or b is False else (a is True and b is True) or None),
    _Op.Or: (2, 2, lambda a, b: True if a is True or b is True else (False if a is False and b is False else None)),
    _Op.BitwiseAnd: (2, 2, _compare(operator.and_)),
    _Op.BitwiseOr: (2, 2, _compare(operator.or_)),
}


class EventQuery:
    """A checked EventFilter. Use it only if `status` is Good; `result` tells the client about each clause."""

    def __init__(self, event_filter: ua.EventFilter, is_subtype: Callable[[ua.NodeId, ua.NodeId], bool]) -> None:
        self._is_subtype = is_subtype
        self._select = event_filter.SelectClauses or []
        self._where = event_filter.WhereClause.Elements or []
        self._paths: dict[ua.NodeId, list[str | None]] = {}  # by the type of the event
        self._ranged = any(clause.IndexRange for clause in self._select)
        self.result = ua.EventFilterResult()
        self.status: int = _Codes.BadEventFilterInvalid
        operands = sum(len(element.FilterOperands or ()) or 1 for element in self._where)
        if max(len(self._select), operands) > MAX_CLAUSES:
            return
        self._select_codes = [self._check_field(clause) for clause in self._select]
        where_codes = [self._check_element(index, element) for index, element in enumerate(self._where)]
        if any(self._select_codes):
            self.result.SelectClauseResults = [ua.StatusCode(code) for code in self._select_codes]
        if any(where_codes):
            results = [ua.ContentFilterElementResult(ua.StatusCode(code)) for code in where_codes]
            self.result.WhereClauseResult.ElementResults = results
            unsupported = _Codes.BadFilterOperatorUnsupported in where_codes
            self.status = _Codes.BadMonitoredItemFilterUnsupported if unsupported else self.status
        elif not all(self._select_codes):
            self.status = _Codes.Good

    def matches(self, event: Event) -> bool:
        if not self._where:
            return True
        results: dict[int, Any] = {}
        for index in reversed(range(len(self._where))):  # an element refers only to later ones
            element = self._where[index]
            operands = [self._evaluate(operand, event, results) for operand in element.FilterOperands]
            if element.FilterOperator == _Op.OfType:
                results[index] = self._is_of(event.type_id, operands[0])
                continue
            try:
                results[index] = _OPERATORS[element.FilterOperator][2](*operands)
            except (TypeError, ValueError):  # operands that cannot be converted to one type
                results[index] = False
        return results[0] is True

    def select(self, event: Event) -> bytes:
        """The array of the event's fields, encoded."""
        if (paths := self._paths.get(event.type_id)) is None:
            clauses = zip(self._select, self._select_codes, strict=True)
            paths = [None if code else self._path(clause, event.type_id) for clause, code in clauses]
            self._paths[event.type_id] = paths
        fields = list(map(event.encoded, paths))
        for place, clause in enumerate(self._select if self._ranged else ()):
            if clause.IndexRange:
                fields[place] = variant_to_binary(_field(event, clause, paths[place]))
        return INT32.pack(len(fields)) + b"".join(fields)

    def _is_of(self, type_id: ua.NodeId, ancestor: ua.NodeId) -> bool:
        return ancestor in (_BASE_EVENT, type_id) or self._is_subtype(type_id, ancestor)

    def _path(self, clause: ua.SimpleAttributeOperand, type_id: ua.NodeId) -> str | None:
        """Of the field that a clause names in events of this type, if any."""
        if not clause.TypeDefinitionId.is_null() and not self._is_of(type_id, clause.TypeDefinitionId):
            return None
        if clause.AttributeId != (ua.AttributeIds.Value if clause.BrowsePath else ua.AttributeIds.NodeId):
            return None
        return sys.intern("/".join(name.Name for name in clause.BrowsePath or ()))

    def _evaluate(self, operand: Any, event: Event, results: dict[int, Any]) -> Any:
        if isinstance(operand, ua.ElementOperand):
            return results[operand.Index]
        if isinstance(operand, ua.LiteralOperand):
            value = operand.Value.Value
        else:
            value = _field(event, operand, self._path(operand, event.type_id)).Value
        if isinstance(value, ua.LocalizedText):
            return value.Text
        return value.value if isinstance(value, ua.StatusCode) else value

    def _check_field(self, clause: ua.SimpleAttributeOperand) -> ua.UInt32:
        if not ua.AttributeIds.NodeId <= clause.AttributeId <= ua.AttributeIds.AccessLevelEx:
            return _Codes.BadAttributeIdInvalid
        if not all(name.Name for name in clause.BrowsePath or ()):
            return _Codes.BadBrowseNameInvalid
        if not clause.TypeDefinitionId.is_null() and not (
            clause.TypeDefinitionId == _BASE_EVENT or self._is_subtype(clause.TypeDefinitionId, _BASE_EVENT)
        ):
            return _Codes.BadTypeDefinitionInvalid
        try:
            if clause.IndexRange:
                parse_range(clause.IndexRange)
        except ua.UaStatusCodeError:
            return _Codes.BadIndexRangeInvalid
        return _Codes.Good

    def _check_element(self, index: int, element: ua.ContentFilterElement) -> ua.UInt32:
        operands: list[Any] = element.FilterOperands or []
        if element.FilterOperator == _Op.OfType:
            if len(operands) != 1:
                return _Codes.BadFilterOperandCountMismatch
            is_type = isinstance(operands[0], ua.LiteralOperand) and isinstance(operands[0].Value.Value, ua.NodeId)
            return _Codes.Good if is_type else _Codes.BadFilterOperandInvalid
        if element.FilterOperator not in _OPERATORS:
            return _Codes.BadFilterOperatorUnsupported
        least, most, _ = _OPERATORS[element.FilterOperator]
        if not least <= len(operands) <= most:
            return _Codes.BadFilterOperandCountMismatch
        valid = all(
            isinstance(operand, ua.LiteralOperand)
            or (isinstance(operand, ua.ElementOperand) and index < operand.Index < len(self._where))
            or (isinstance(operand, ua.SimpleAttributeOperand) and not self._check_field(operand))
            for operand in operands
        )
        return _Codes.Good if valid else _Codes.BadFilterOperandInvalid


def _field(event: Event, clause: ua.SimpleAttributeOperand, path: str | None) -> ua.Variant:
    value = event.field(path)
    return slice_variant(value, parse_range(clause.IndexRange)) if path and clause.IndexRange else value


def slice_variant(variant: ua.Variant, part: slice) -> ua.Variant:
    """Null if the range holds nothing."""
    value = variant.Value[part] if isinstance(variant.Value, list | str | bytes) else None
    return ua.Variant(value, variant.VariantType) if value else ua.Variant()
