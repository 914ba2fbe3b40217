"""The address space as one user sees it: which node an id names, and what its attributes are.

Tags, their folders and their properties are virtual, made from the tag table when asked for. A tag or a folder has its
path as its id, in the tags' namespace. The server's own namespace has the ids that could clash with a tag's name:
`EURange:<tag>`, `EngineeringUnits:<tag>`, and `Folder:<path>` for a folder that is named like a tag.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
from asyncua import ua
from numpy.typing import NDArray

from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.tag import TagSpec
from pipeline.model.types import ARRAY, DataType, Mask, Slots, element_type
from pipeline.opcua.address_space.units import engineering_units
from pipeline.opcua.asyncua_adapter.store import NodeStore
from pipeline.opcua.encoding.wire import TAG_NAMESPACE, Node, as_node
from pipeline.publisher.hub import Hub
from pipeline.publisher.tag_tree import ROOT, Tree, device_of, split_name
from pipeline.runtime.turns import Steps

OWN_NAMESPACE = 1
TAG, FOLDER, STORED, RANGE, UNITS = "Tag", "Folder", "Stored", "EURange", "EngineeringUnits"

_Ids, _Type, _Codes = ua.AttributeIds, ua.VariantType, ua.StatusCodes
_READ, _WRITE, _HISTORY = 1, 2, 4  # bits of AccessLevel
_EVENTS = 1 | 4  # an EventNotifier with live events and their history
_VARIANT_TYPES = {
    _Ids.NodeId: _Type.NodeId,
    _Ids.NodeClass: _Type.Int32,
    _Ids.BrowseName: _Type.QualifiedName,
    _Ids.DisplayName: _Type.LocalizedText,
    _Ids.Description: _Type.LocalizedText,
    _Ids.WriteMask: _Type.UInt32,
    _Ids.UserWriteMask: _Type.UInt32,
    _Ids.EventNotifier: _Type.Byte,
    _Ids.Value: _Type.ExtensionObject,
    _Ids.DataType: _Type.NodeId,
    _Ids.ValueRank: _Type.Int32,
    _Ids.ArrayDimensions: _Type.UInt32,
    _Ids.AccessLevel: _Type.Byte,
    _Ids.UserAccessLevel: _Type.Byte,
    _Ids.AccessLevelEx: _Type.UInt32,
    _Ids.MinimumSamplingInterval: _Type.Double,
    _Ids.Historizing: _Type.Boolean,
}
_COMMON = {  # the attributes that every node has
    _Ids.NodeId,
    _Ids.NodeClass,
    _Ids.BrowseName,
    _Ids.DisplayName,
    _Ids.Description,
    _Ids.WriteMask,
    _Ids.UserWriteMask,
}
_NUMBERS = {kind.value for kind in DataType if kind.is_number or kind is DataType.UNKNOWN}
_NO_PARTIAL_WRITES = 1 << 10  # WriteFullArrayOnly, a bit of AccessLevelEx


class Found(NamedTuple):
    kind: str
    name: str = ""  # of the tag or the folder
    slot: int = -1


class Computed(NamedTuple):
    compute: Callable[[Identity], ua.Variant | ua.DataValue]
    fetch: Callable[[], Awaitable[None]] | None


def bad_value(code: int) -> ua.DataValue:
    return ua.DataValue(None, ua.StatusCode(code))


def properties_of(spec: TagSpec, code: int) -> tuple[str, ...]:
    """A tag whose type is still unknown counts as a number."""
    if code & ~ARRAY not in _NUMBERS:
        return ()
    return (RANGE,) * (spec.min is not None and spec.max is not None) + (UNITS,) * bool(spec.unit)


class Space:
    namespace = TAG_NAMESPACE

    def __init__(self, hub: Hub, store: NodeStore) -> None:
        self.store = store
        self.computed: dict[ua.NodeId, Computed] = {}
        self.guards: dict[ua.NodeId, Callable[[Identity], bool]] = {}
        self.namespace_guards: dict[int, Callable[[Identity, ua.NodeId], bool]] = {}  # for all of its nodes
        self.method_roles: dict[ua.NodeId, Role] = {}
        self.table = hub.table
        self.hub = hub
        self._trees: dict[tuple[str, ...], Tree] = {}
        self._verdicts: dict[tuple[str, ...], NDArray[np.int8]] = {}  # by slot: 1 shown, -1 hidden, 0 not known

    def forget(self) -> None:
        """The tags, or someone's rights, have changed."""
        self._trees.clear()
        self._verdicts.clear()

    def node_id(self, name: str) -> ua.NodeId:
        return ua.NodeId(name, TAG_NAMESPACE)

    def slot_of(self, node_id: ua.NodeId) -> int | None:
        node = as_node(node_id)
        return self.table.slot_of.get(node) if isinstance(node, str) else None

    def folder_id(self, path: str) -> ua.NodeId:
        if path == ROOT:
            return ua.NodeId(ua.ObjectIds.ObjectsFolder)
        return ua.NodeId(f"{FOLDER}:{path}", OWN_NAMESPACE) if path in self.table.slot_of else self.node_id(path)

    def device_folders(self, names: Iterable[str]) -> set[ua.NodeId]:
        """Of the devices under which these tags or alarms lie."""
        devices = {device_of(name, self.hub.plan.devices) for name in names}
        return {self.folder_id(device) for device in devices if device}

    def split(self, name: str) -> tuple[str, str]:
        return split_name(name, self.hub.plan.devices)

    def eu_range(self, slot: int) -> tuple[float, float] | None:
        spec = self.table.specs[slot]
        return None if spec.min is None or spec.max is None else (spec.min, spec.max)

    def is_subtype(self, node_id: ua.NodeId, of: ua.NodeId) -> bool:
        return of in self.store.lineage(node_id)

    def visible(self, identity: Identity, slots: Slots) -> Mask:
        if not identity.patterns or identity.role < Role.READ:
            return np.full(len(slots), identity.role >= Role.READ)
        if identity.patterns not in self._verdicts:
            self._verdicts[identity.patterns] = np.zeros(len(self.table), np.int8)
        verdicts, names = self._verdicts[identity.patterns], self.table.names
        unknown = slots[verdicts[slots] == 0]
        verdicts[unknown] = [1 if identity.may(Role.READ, names[slot]) else -1 for slot in unknown.tolist()]
        return verdicts[slots] > 0

    def tree(self, identity: Identity) -> Tree:
        if identity.patterns not in self._trees:
            table = self.table

            def shown(name: str) -> bool:
                return name in table.slot_of and identity.may(Role.READ, table.names[table.slot_of[name]])

            tree = Tree(table.slot_of, shown if identity.patterns else None, self.hub.plan.devices)
            self._trees[identity.patterns] = tree
        return self._trees[identity.patterns]

    def ready_to_find(self, identity: Identity, nodes: Iterable[object]) -> Steps[None]:
        """A name that is no tag's may be a folder's, and `find` would work all those out in one go."""
        if any(isinstance(node, str) and node not in self.table.slot_of for node in nodes):
            yield from self.tree(identity).built()

    def find(self, identity: Identity, node: Node) -> Found | int:
        """The node, or the status that says why not."""
        if isinstance(node, str):
            if node in self.table.slot_of:
                return self._find_tag(identity, TAG, node)
            if node != ROOT and self.tree(identity).get(node):
                return Found(FOLDER, node)
            node = self.node_id(node)
        if node in self.store:
            return Found(STORED) if self.allows(identity, node) else _Codes.BadUserAccessDenied
        if node.NamespaceIndex == OWN_NAMESPACE and isinstance(node.Identifier, str):
            kind, _, name = node.Identifier.partition(":")
            if (slot := self.table.slot_of.get(name)) is not None:
                if kind == FOLDER and self.tree(identity).get(name):
                    return Found(FOLDER, name)
                if kind in properties_of(self.table.specs[slot], self.table.types.item(slot)):
                    return self._find_tag(identity, kind, name)
        return status.BAD_NODE_ID_UNKNOWN

    def allows(self, identity: Identity, stored: ua.NodeId) -> bool:
        if guard := self.namespace_guards.get(stored.NamespaceIndex):
            return guard(identity, stored)
        return stored not in self.guards or self.guards[stored](identity)

    def status_of(self, identity: Identity, node_id: ua.NodeId, attribute: int) -> int:
        """What `read` would give, without making the value where that can be helped."""
        if attribute in _COMMON:
            if isinstance(found := self.find(identity, as_node(node_id)), int):
                return found
            if found.kind != STORED:
                return status.GOOD
        code = self.read(identity, node_id, attribute).StatusCode
        return status.GOOD if code is None else int(code.value)

    def read(self, identity: Identity, node_id: ua.NodeId, attribute: int) -> ua.DataValue:
        """Any attribute but a tag's Value, which is packed from the table's columns."""
        found = self.find(identity, as_node(node_id))
        if isinstance(found, int):
            return bad_value(found)
        if found.kind == STORED:
            return self._read_stored(identity, node_id, attribute)
        if found.kind == TAG and attribute == _Ids.Value:
            return bad_value(_Codes.BadNotReadable)
        value = self._common_attribute(found, node_id, attribute)
        if value is None:
            value = self._attributes_of_class(identity, found).get(attribute)
        if value is None:
            return bad_value(_Codes.BadAttributeIdInvalid)
        variant = value if isinstance(value, ua.Variant) else ua.Variant(value, _VARIANT_TYPES[_Ids(attribute)])
        return ua.DataValue(variant)

    def _find_tag(self, identity: Identity, kind: str, name: str) -> Found | int:
        slot = self.table.slot_of[name]
        return (
            Found(kind, name, slot) if identity.may(Role.READ, self.table.names[slot]) else _Codes.BadUserAccessDenied
        )

    def _common_attribute(self, found: Found, node_id: ua.NodeId, attribute: int) -> Any:
        match attribute:
            case _Ids.NodeId:
                return node_id
            case _Ids.NodeClass:
                return ua.NodeClass.Object if found.kind == FOLDER else ua.NodeClass.Variable
            case _Ids.BrowseName | _Ids.DisplayName:
                is_property = found.kind in (RANGE, UNITS)
                label, namespace = (found.kind, 0) if is_property else (self.split(found.name)[1], TAG_NAMESPACE)
                return ua.QualifiedName(label, namespace) if attribute == _Ids.BrowseName else ua.LocalizedText(label)
            case _Ids.Description:
                return ua.LocalizedText(self.table.descriptions.get(found.slot, "") if found.kind == TAG else "")
            case _Ids.WriteMask | _Ids.UserWriteMask:
                return 0
        return None

    def _attributes_of_class(self, identity: Identity, found: Found) -> dict[int, Any]:
        if found.kind == FOLDER:
            return {_Ids.EventNotifier: _EVENTS if found.name in self.hub.plan.devices else 0}
        spec = self.table.specs[found.slot]
        if found.kind == TAG:
            return self._tag_attributes(identity, found.slot, spec)
        is_range = found.kind == RANGE
        return _PROPERTY_ATTRIBUTES | {
            _Ids.Value: ua.Range(spec.min, spec.max) if is_range else engineering_units(spec.unit),
            _Ids.DataType: ua.NodeId(ua.ObjectIds.Range if is_range else ua.ObjectIds.EUInformation),
        }

    def _tag_attributes(self, identity: Identity, slot: int, spec: TagSpec) -> dict[int, Any]:
        code, name = self.table.types.item(slot), self.table.names[slot]
        access = _READ | _WRITE * spec.writable | _HISTORY * spec.history
        known = element_type(code) is not DataType.UNKNOWN
        return {
            _Ids.DataType: ua.NodeId(code & ~ARRAY or ua.ObjectIds.BaseDataType),
            _Ids.ValueRank: ua.ValueRank.OneDimension
            if code & ARRAY
            else ua.ValueRank.Scalar
            if known
            else ua.ValueRank.Any,
            _Ids.ArrayDimensions: [spec.count] if code & ARRAY else _NO_DIMENSIONS,
            _Ids.AccessLevel: access,
            _Ids.AccessLevelEx: access | _NO_PARTIAL_WRITES,
            _Ids.UserAccessLevel: access if identity.may(Role.WRITE, name) else access & ~_WRITE,
            _Ids.MinimumSamplingInterval: 0.0,  # every change that a poll finds is reported
            _Ids.Historizing: spec.history,
        }

    def _read_stored(self, identity: Identity, node_id: ua.NodeId, attribute: int) -> ua.DataValue:
        if attribute == _Ids.Value and (computed := self.computed.get(node_id)):
            value = computed.compute(identity)
            return value if isinstance(value, ua.DataValue) else ua.DataValue(value, SourceTimestamp=datetime.now(UTC))
        stored = self.store.read(node_id, attribute)
        if stored.Value is None or stored.Value.Value is None:
            # asyncua has no definitions of the standard types, which every client knows anyway.
            return bad_value(_Codes.BadAttributeIdInvalid) if attribute == _Ids.DataTypeDefinition else stored
        # Whatever a node set says, clients change no stored node and call only what is bound.
        match attribute:
            case _Ids.AccessLevel | _Ids.UserAccessLevel:
                truth = stored.Value.Value & (_READ | _HISTORY)
            case _Ids.WriteMask | _Ids.UserWriteMask:
                truth = 0
            case _Ids.Executable:
                truth = node_id in self.method_roles
            case _Ids.UserExecutable:
                truth = node_id in self.method_roles and identity.role >= self.method_roles[node_id]
            case _:
                return stored
        return replace(stored, Value=ua.Variant(truth, stored.Value.VariantType))


_NO_DIMENSIONS = ua.Variant(None, _Type.UInt32, is_array=True)
_PROPERTY_ATTRIBUTES: dict[int, Any] = {
    _Ids.ValueRank: ua.ValueRank.Scalar,
    _Ids.ArrayDimensions: _NO_DIMENSIONS,
    _Ids.AccessLevel: _READ,
    _Ids.UserAccessLevel: _READ,
    _Ids.MinimumSamplingInterval: 0.0,
    _Ids.Historizing: False,
}
