"""Alarms as OPC UA conditions (OPC 10000-9).

Clients learn of conditions from events, and call the methods of the types with the ConditionId as the object. Many
look the method up by name first, so each condition is also a virtual node with its methods.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

from asyncua import ua

from pipeline.logic.alarms import AlarmEvent, Alarms, Condition, Refusal, may
from pipeline.model.access import Identity, Role
from pipeline.opcua.address_space.space import Space
from pipeline.opcua.alarm_fields import AlarmFields
from pipeline.opcua.server import OpcUaServer
from pipeline.opcua.services.methods import Call
from pipeline.opcua.subscriptions.events import Event
from pipeline.publisher.hub import Surface

NAMESPACE = "urn:ringway:alarms"

_Ids, _Type = ua.ObjectIds, ua.VariantType


def _commented(action: Callable[[Condition, str, str | None], str]) -> Callable[..., str]:
    return lambda condition, event_id, comment: action(condition, (event_id or b"").hex(), comment and comment.Text)


# Each takes the condition, then the method's arguments.
_ACTIONS: dict[int, Callable[..., str]] = {
    _Ids.AcknowledgeableConditionType_Acknowledge: _commented(Condition.acknowledge),
    _Ids.AcknowledgeableConditionType_Confirm: _commented(Condition.confirm),
    _Ids.ConditionType_AddComment: _commented(Condition.add_comment),
    _Ids.ConditionType_Enable: Condition.enable,
    _Ids.ConditionType_Disable: Condition.disable,
}
_METHODS = {method: ua.ObjectIdNames[method].rpartition("_")[2] for method in _ACTIONS}
_SHELVING_ACTIONS: dict[str, Callable[..., str]] = {
    "TimedShelve": lambda condition, milliseconds: condition.shelve(time.time_ns(), milliseconds / 1000),
    "OneShotShelve": lambda condition: condition.shelve(time.time_ns()),
    "Unshelve": Condition.unshelve,
}
_ACTIONS |= {
    getattr(_Ids, f"{owner}_{name}"): action
    for owner in ("ShelvedStateMachineType", "AlarmConditionType_ShelvingState")
    for name, action in _SHELVING_ACTIONS.items()
}
_TYPES = {"limit": _Ids.ExclusiveLimitAlarmType, "scripted": _Ids.OffNormalAlarmType, "cnc": _Ids.OffNormalAlarmType}
_TYPE_IDS = {kind: ua.NodeId(number) for kind, number in _TYPES.items()}


def _reference(kind: int, target: int, name: str, node_class: ua.NodeClass) -> ua.ReferenceDescription:
    target_id, names = ua.ExpandedNodeId(target), (ua.QualifiedName(name), ua.LocalizedText(name))
    return ua.ReferenceDescription(ua.NodeId(kind), True, target_id, *names, node_class)


_REFERENCES = {
    kind: [
        _reference(_Ids.HasTypeDefinition, type_id, ua.ObjectIdNames[type_id], ua.NodeClass.ObjectType),
        *(_reference(_Ids.HasComponent, method, name, ua.NodeClass.Method) for method, name in _METHODS.items()),
    ]
    for kind, type_id in _TYPES.items()
}


class Conditions(Surface):
    async def prepare(self) -> None:
        opcua, alarms = self.hub.find(OpcUaServer), self.hub.find(Alarms)
        assert opcua and alarms
        self._opcua, self._alarms = opcua, alarms
        self._namespace = await opcua.nodes.register_namespace(NAMESPACE)
        opcua.space.store.light = self._references
        opcua.space.namespace_guards[self._namespace] = self._may_see
        alarms.listeners.append(self._raise)
        for method, action in _ACTIONS.items():
            opcua.bind_method_of_many(ua.NodeId(method), partial(self._act, action))
        for method in (_Ids.ConditionType_ConditionRefresh, _Ids.ConditionType_ConditionRefresh2):
            opcua.bind_method(ua.NodeId(method), self._refresh, role=Role.READ, any_object=True)

    def event(self, alarm: AlarmEvent) -> Event:
        fields = AlarmFields(alarm, self._namespace)
        devices = _Devices(self._opcua.space, alarm)
        return Event(_TYPE_IDS[alarm["kind"]], alarm["source"], fields, devices, partial(_may_read, alarm["tags"]))

    def _raise(self, alarm: AlarmEvent) -> None:
        if self._opcua.subscriptions.wants_events:
            self._opcua.subscriptions.raise_event(self.event(alarm))

    def _condition(self, node_id: ua.NodeId) -> Condition | None:
        name = self._name_of(node_id)
        return None if name is None else self._alarms.conditions.get(name)

    def _references(self, node_id: ua.NodeId) -> list[ua.ReferenceDescription]:
        condition = self._condition(node_id)
        return _REFERENCES[condition.kind] if condition else []

    def _may_see(self, identity: Identity, node_id: ua.NodeId) -> bool:
        condition = self._condition(node_id)
        return condition is not None and _may_read(condition.tags, identity)

    async def _act(self, action: Callable[..., str], calls: list[Call]) -> list[int]:
        """With one write to the disk."""

        def apply(call: Call, condition: Condition) -> str:
            return action(condition, *call.arguments)

        names = [self._name_of(call.object_id) for call in calls]
        actions = {name: partial(apply, call) for name, call in zip(names, calls, strict=True) if name is not None}
        results = await self._alarms.act_on_each(calls[0].identity, actions)
        outcomes = (Refusal("BadNodeIdInvalid") if name is None else results[name] for name in names)
        return [getattr(ua.StatusCodes, str(each)) if isinstance(each, Refusal) else 0 for each in outcomes]

    def _name_of(self, node_id: ua.NodeId) -> str | None:
        is_ours = node_id.NamespaceIndex == self._namespace and isinstance(node_id.Identifier, str)
        return str(node_id.Identifier) if is_ours else None

    async def _refresh(self, call: Call) -> None:
        subscription_id, *item_id = call.arguments
        await self._opcua.subscriptions.refresh_in_turns(call.session, subscription_id, self._listed(), *item_id)

    def _listed(self) -> Iterator[Event]:
        """Each as it is when its turn comes, since live events pass between them."""
        for name in list(self._alarms.listed):
            if alarm := self._alarms.listed.get(name):
                yield self.event(alarm)


class _Devices:
    """The folders of the devices that an alarm is about. Most clients listen at the Server object, and never ask."""

    def __init__(self, space: Space, alarm: AlarmEvent) -> None:
        self._space, self._alarm = space, alarm
        self._folders: set[ua.NodeId] | None = None

    def __contains__(self, notifier: object) -> bool:
        if self._folders is None:
            self._folders = self._space.device_folders([self._alarm["alarm"], *self._alarm["tags"]])
        return notifier in self._folders


def _may_read(tags: list[str], identity: Identity) -> bool:
    return may(identity, Role.READ, tags)
