"""The fields of an alarm's event (OPC 10000-9), as encoded Variants. asyncua takes ten times as long to make one."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncua import ua
from asyncua.ua.ua_binary import variant_to_binary

from pipeline.logic.alarms import AlarmEvent, Shelving
from pipeline.opcua.encoding.wire import INT32, TICKS_AT_1970, pack_string_id, pack_text
from pipeline.opcua.subscriptions.events import CONDITION_ID

_Ids, _Type = ua.ObjectIds, ua.VariantType
_STRING, _BYTE_STRING, _NODE_ID = (bytes([kind.value]) for kind in (_Type.String, _Type.ByteString, _Type.NodeId))
_TEXT = bytes([_Type.LocalizedText.value, 2])  # with no locale


def _number(kind: ua.VariantType, form: str) -> Callable[[float], bytes]:
    return partial(struct.Struct(f"<B{form}").pack, kind.value)


_boolean, _uint16, _double = _number(_Type.Boolean, "?"), _number(_Type.UInt16, "H"), _number(_Type.Double, "d")
_status, _ticks = _number(_Type.StatusCode, "I"), _number(_Type.DateTime, "q")


def _text(text: str) -> bytes:
    return _TEXT + pack_text(text)


def _standard_id(number: int) -> bytes:
    return bytes(variant_to_binary(ua.Variant(ua.NodeId(number), _Type.NodeId)))


def _time(nanoseconds: int | None) -> bytes | None:
    """To the microsecond, as history keeps it."""
    return None if nanoseconds is None else _ticks(nanoseconds // 1000 * 10 + TICKS_AT_1970)


def _state(name: str, text: str, identifier: bytes) -> dict[str, bytes]:
    return {name: _text(text), f"{name}/Id": identifier}


def _two_states(name: str, when_false: str, when_true: str) -> dict[Any, dict[str, bytes]]:
    return {False: _state(name, when_false, _boolean(False)), True: _state(name, when_true, _boolean(True))}


def _machine(name: str, type_name: str, states: dict[str, str]) -> dict[Any, dict[str, bytes]]:
    return {
        key: _state(f"{name}/CurrentState", state, _standard_id(getattr(_Ids, f"{type_name}_{state}")))
        for key, state in states.items()
    }


_LIMITS = {"high_high": "HighHigh", "high": "High", "low": "Low", "low_low": "LowLow"}
_SHELVES: dict[str, str] = {
    Shelving.UNSHELVED: "Unshelved",
    Shelving.TIMED: "TimedShelved",
    Shelving.ONE_SHOT: "OneShotShelved",
}
# The fields for each value of a key of the alarm.
_STATES: dict[str, dict[Any, dict[str, bytes]]] = {
    "enabled": _two_states("EnabledState", "Disabled", "Enabled"),
    "active": _two_states("ActiveState", "Inactive", "Active"),
    "acknowledged": _two_states("AckedState", "Unacknowledged", "Acknowledged"),
    "confirmed": _two_states("ConfirmedState", "Unconfirmed", "Confirmed"),
    "retain": {retain: {"Retain": _boolean(retain)} for retain in (False, True)},
    "limit": _machine("LimitState", "ExclusiveLimitStateMachineType", _LIMITS) | {None: {}},
    "shelving": {
        key: fields | {"SuppressedOrShelved": _boolean(key != Shelving.UNSHELVED)}
        for key, fields in _machine("ShelvingState", "ShelvedStateMachineType", _SHELVES).items()
    },
}
_FIXED = {
    "BranchId": _standard_id(_Ids.Null),
    "ConditionClassId": _standard_id(_Ids.ProcessConditionClassType),
    "ConditionClassName": _text("ProcessConditionClassType"),
}


def _event_id(alarm: AlarmEvent) -> bytes:
    data = bytes.fromhex(alarm["event_id"])
    return _BYTE_STRING + INT32.pack(len(data)) + data


def _limit(key: str, alarm: AlarmEvent) -> bytes | None:
    return _double(alarm["limits"][key]) if key in alarm["limits"] else None


def _unshelve_time(alarm: AlarmEvent) -> bytes:
    return _double(((alarm["shelved_until"] or alarm["time"]) - alarm["time"]) / 1e6)


def _of_state(key: str, path: str, alarm: AlarmEvent) -> bytes | None:
    return _STATES[key][alarm[key]].get(path)


_FIELDS: dict[str, Callable[[AlarmEvent], bytes | None]] = {
    "EventId": _event_id,
    "SourceName": lambda alarm: _STRING + pack_text(alarm["source"]),
    "InputNode": lambda alarm: _NODE_ID + pack_string_id(alarm["source"]),
    "ConditionName": lambda alarm: _STRING + pack_text(alarm["alarm"]),
    "Time": lambda alarm: _time(alarm["time"]),
    "ReceiveTime": lambda alarm: _time(alarm["time"]),
    "Message": lambda alarm: _text(alarm["message"] or alarm["alarm"]),
    "Severity": lambda alarm: _uint16(alarm["severity"]),
    "LastSeverity": lambda alarm: _uint16(alarm["last_severity"]),
    "Quality": lambda alarm: _status(alarm["quality"]),
    "Comment": lambda alarm: _text(alarm["comment"]),
    "ClientUserId": lambda alarm: _STRING + pack_text(alarm["user"]),
    "MaxTimeShelved": lambda alarm: _double(alarm["max_shelve"] * 1000),
    "ShelvingState/UnshelveTime": _unshelve_time,
    "ActiveState/TransitionTime": lambda alarm: _time(alarm["raised_time"]) if alarm["active"] else None,
    **{f"{name}Limit": partial(_limit, key) for key, name in _LIMITS.items()},
    **{
        path: partial(_of_state, key, path)
        for key, choices in _STATES.items()
        for fields in choices.values()
        for path in fields
    },
}


class AlarmFields:
    """A condition has about forty, and most clients want a few."""

    def __init__(self, alarm: AlarmEvent, namespace: int) -> None:
        self._alarm, self._namespace = alarm, namespace

    def get(self, path: str) -> bytes | None:
        if make := _FIELDS.get(path):
            return make(self._alarm)
        if path == CONDITION_ID:
            return _NODE_ID + pack_string_id(self._alarm["alarm"], self._namespace)
        return _FIXED.get(path)
