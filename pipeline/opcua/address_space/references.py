"""The references of a node, already encoded as ReferenceDescriptions."""

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from asyncua import ua
from asyncua.ua.ua_binary import nodeid_to_binary, struct_to_binary

from pipeline.model.access import Identity, Role
from pipeline.opcua.address_space.space import (
    FOLDER,
    OWN_NAMESPACE,
    RANGE,
    STORED,
    TAG,
    UNITS,
    Found,
    Space,
    properties_of,
)
from pipeline.opcua.encoding.wire import NULL, TAG_NAMESPACE, Node, pack_string_id, pack_text
from pipeline.publisher.tag_tree import ROOT

_Ids, _Class, _Mask = ua.ObjectIds, ua.NodeClass, ua.BrowseResultMask
OBJECTS = ua.NodeId(_Ids.ObjectsFolder)
_NO_ID = nodeid_to_binary(ua.NodeId())
_UINT16, _UINT32 = struct.Struct("<H"), struct.Struct("<I")
_TAG_PREFIX = _UINT16.pack(TAG_NAMESPACE)
_HAS_TEXT = b"\x02"  # a LocalizedText with no locale


class Shape(NamedTuple):
    """What many references share. Plain numbers, which hash quickly, stand for ids in namespace 0."""

    reference_type: int | ua.NodeId
    forward: bool
    node_class: int
    type_definition: int | ua.NodeId


_TYPE_OF_TAG = {
    (): _Ids.BaseDataVariableType,
    (UNITS,): _Ids.AnalogUnitType,  # AnalogItemType must have a range
    (RANGE,): _Ids.AnalogItemType,
    (RANGE, UNITS): _Ids.AnalogItemType,
}
_TO_TAG = {key: Shape(_Ids.Organizes, True, _Class.Variable, kind) for key, kind in _TYPE_OF_TAG.items()}
_TO_FOLDER = Shape(_Ids.Organizes, True, _Class.Object, _Ids.FolderType)
_TO_PARENT = Shape(_Ids.Organizes, False, _Class.Object, _Ids.FolderType)
_TO_PROPERTY = Shape(_Ids.HasProperty, True, _Class.Variable, _Ids.PropertyType)


class ReferenceFilter(dict[Shape, tuple[bytes, bytes] | None]):
    """Which references a client wants, and which of their fields. Holds the bytes around each shape that passes."""

    def __init__(
        self, space: Space, direction: int, reference_type: ua.NodeId, subtypes: bool, classes: int, fields: int
    ) -> None:
        self._space = space
        self._direction, self._type, self._subtypes = direction, reference_type, subtypes
        self._classes, self._fields = classes, fields
        self._browse_names = bool(fields & _Mask.BrowseName)
        self._display_names = bool(fields & _Mask.DisplayName)
        self.types: dict[int, list[bytes]] = {}  # the encoded reference to each type definition
        self.status = 0
        if direction not in (ua.BrowseDirection.Forward, ua.BrowseDirection.Inverse, ua.BrowseDirection.Both):
            self.status = ua.StatusCodes.BadBrowseDirectionInvalid
        elif not reference_type.is_null() and not space.is_subtype(reference_type, ua.NodeId(_Ids.References)):
            self.status = ua.StatusCodes.BadReferenceTypeIdInvalid

    def __missing__(self, shape: Shape) -> tuple[bytes, bytes] | None:
        self[shape] = frame = self._frame(shape) if self._passes(shape) else None
        return frame

    @cached_property
    def parents(self) -> bool:
        return bool(self[_TO_PARENT])

    @cached_property
    def folders(self) -> bool:
        return bool(self[_TO_FOLDER])

    @cached_property
    def tags(self) -> bool:
        return bool(self[_TO_TAG[()]])

    @cached_property
    def of_plain_tags(self) -> list[bytes] | None:
        """The references of any tag that has no properties, if they are the same for all."""
        return None if self.parents else _to_type(_TYPE_OF_TAG[()], self)

    def encode(self, frame: tuple[bytes, bytes], target: bytes, browse_name: bytes, display_name: bytes) -> bytes:
        return b"".join(
            (
                frame[0],
                target,
                browse_name if self._browse_names else b"\0\0" + NULL,
                display_name if self._display_names else b"\0",
                frame[1],
            )
        )

    def named(self, shape: Shape, target: bytes, label: str, prefix: bytes = _TAG_PREFIX) -> list[bytes]:
        """The reference, if it is wanted. `prefix` is the namespace of the browse name."""
        if not (frame := self[shape]):
            return []
        text = pack_text(label)
        return [self.encode(frame, target, prefix + text, _HAS_TEXT + text)]

    def _passes(self, shape: Shape) -> bool:
        if self._direction == (ua.BrowseDirection.Inverse if shape.forward else ua.BrowseDirection.Forward):
            return False
        if self._classes and not self._classes & shape.node_class:
            return False
        actual = _as_id(shape.reference_type)
        return (
            self._type.is_null()
            or actual == self._type
            or (self._subtypes and self._space.is_subtype(actual, self._type))
        )

    def _frame(self, shape: Shape) -> tuple[bytes, bytes]:
        fields = self._fields
        head = nodeid_to_binary(_as_id(shape.reference_type)) if fields & _Mask.ReferenceTypeId else _NO_ID
        head += bytes([bool(shape.forward and fields & _Mask.IsForward)])
        tail = _UINT32.pack(shape.node_class if fields & _Mask.NodeClass else 0)
        tail += nodeid_to_binary(_as_id(shape.type_definition)) if fields & _Mask.TypeDefinition else _NO_ID
        return head, tail


class References:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._table = space.table

    def of(
        self,
        identity: Identity,
        node: Node,
        found: Found,
        wanted: ReferenceFilter,
        name: ua.QualifiedName | None = None,
    ) -> Iterator[bytes]:
        """Given a name, stored nodes of other names are left out, and so is all that `below` finds."""
        if found.kind == TAG:
            yield from self.of_tag(found.name, found.slot, wanted)
        elif found.kind == FOLDER:
            yield from _to_type(_Ids.FolderType, wanted) + self._to_parent(found.name, wanted)
            if name is None:
                yield from self._children(identity, found.name, wanted)
        elif found.kind == STORED:
            node_id = self._space.node_id(node) if isinstance(node, str) else node
            yield from self._stored(identity, node_id, wanted, name)
            if node_id == OBJECTS and name is None:
                yield from self._children(identity, ROOT, wanted)
        else:
            owner = Shape(_Ids.HasProperty, False, _Class.Variable, _TYPE_OF_TAG[self._properties(found.slot)])
            yield from _to_type(_Ids.PropertyType, wanted)
            yield from wanted.named(owner, pack_string_id(found.name), self._space.split(found.name)[1])

    def of_tag(self, name: str, slot: int, wanted: ReferenceFilter) -> list[bytes]:
        properties = self._properties(slot)
        if not properties and (references := wanted.of_plain_tags) is not None:
            return references
        references = _to_type(_TYPE_OF_TAG[properties], wanted) + self._to_parent(name, wanted)
        for kind in properties:
            references += wanted.named(_TO_PROPERTY, pack_string_id(f"{kind}:{name}", OWN_NAMESPACE), kind, b"\0\0")
        return references

    def below(self, identity: Identity, folder: str, wanted: ReferenceFilter, label: str) -> list[Node]:
        """The children of a folder that have this label, with nothing encoded."""
        space, table = self._space, self._table
        tree = space.tree(identity)
        found: list[Node] = []
        for name in (label,) if folder == ROOT else (f"{folder}.{label}", f"{folder}/{label}"):
            is_folder, slot = tree.get(name), table.slot_of.get(name)
            if (is_folder or slot is not None) and space.split(name)[0] == folder:
                if is_folder and wanted.folders:
                    found.append(name if slot is None else space.folder_id(name))
                if (
                    slot is not None
                    and wanted.tags
                    and (not identity.patterns or identity.may(Role.READ, table.names[slot]))
                ):
                    found.append(name)
        return found

    def _properties(self, slot: int) -> tuple[str, ...]:
        spec = self._table.specs[slot]
        return properties_of(spec, self._table.types.item(slot)) if spec.unit or spec.min is not None else ()

    def _to_parent(self, name: str, wanted: ReferenceFilter) -> list[bytes]:
        if not wanted.parents:
            return []
        path = self._space.split(name)[0]
        target = nodeid_to_binary(self._space.folder_id(path))
        if path == ROOT:
            return wanted.named(_TO_PARENT, target, "Objects", b"\0\0")
        return wanted.named(_TO_PARENT, target, self._space.split(path)[1])

    def _children(self, identity: Identity, path: str, wanted: ReferenceFilter) -> Iterator[bytes]:
        space = self._space
        folders, tags = space.tree(identity).get(path) or ((), ())
        start = len(path) + 1 if path else 0
        if wanted.folders:
            for child in folders:
                yield from wanted.named(_TO_FOLDER, nodeid_to_binary(space.folder_id(child)), child[start:])
        if wanted.tags:
            table, encode = self._table, wanted.encode
            frames = {properties: frame for properties, shape in _TO_TAG.items() if (frame := wanted[shape])}
            for child in tags:
                if (slot := table.slot_of.get(child)) is not None:  # a reload may have come between two pages
                    text = pack_text(child[start:])
                    frame = frames[self._properties(slot)]
                    yield encode(frame, pack_string_id(child), _TAG_PREFIX + text, _HAS_TEXT + text)

    def _stored(
        self, identity: Identity, node_id: ua.NodeId, wanted: ReferenceFilter, name: ua.QualifiedName | None
    ) -> Iterator[bytes]:
        for reference in list(self._space.store.references(node_id)):
            if name is not None and reference.BrowseName != name:
                continue
            shape = Shape(reference.ReferenceTypeId, reference.IsForward, reference.NodeClass, reference.TypeDefinition)
            if (frame := wanted[shape]) and self._space.allows(identity, reference.NodeId):
                names = struct_to_binary(reference.BrowseName), struct_to_binary(reference.DisplayName)
                yield wanted.encode(frame, nodeid_to_binary(reference.NodeId), *names)


def _to_type(type_id: int, wanted: ReferenceFilter) -> list[bytes]:
    if type_id not in wanted.types:
        node_class = _Class.ObjectType if type_id == _Ids.FolderType else _Class.VariableType
        shape, target = Shape(_Ids.HasTypeDefinition, True, node_class, 0), nodeid_to_binary(ua.NodeId(type_id))
        wanted.types[type_id] = wanted.named(shape, target, ua.ObjectIdNames[type_id], b"\0\0")
    return wanted.types[type_id]


def _as_id(node: int | ua.NodeId) -> ua.NodeId:
    return ua.NodeId(node) if isinstance(node, int) else node
