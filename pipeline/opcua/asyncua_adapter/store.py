"""The nodes that asyncua stores: the standard ones, and those that surfaces add."""

from collections.abc import Callable, Iterator

from asyncua import Server, ua

_Ids, _Type = ua.AttributeIds, ua.VariantType
_HAS_SUBTYPE = ua.NodeId(ua.ObjectIds.HasSubtype)


class NodeStore:
    def __init__(self, server: Server) -> None:
        self._nodes = server.iserver.aspace
        # The references of an object that is no more than a name. Stored, each would be 25 objects to collect.
        self.light: Callable[[ua.NodeId], list[ua.ReferenceDescription]] = lambda node_id: []

    def __contains__(self, node_id: ua.NodeId) -> bool:
        return node_id in self._nodes or bool(self.light(node_id))

    def read(self, node_id: ua.NodeId, attribute: int) -> ua.DataValue:
        if self.light(node_id):
            return _read_light(node_id, attribute)
        return self._nodes.read_attribute_value(node_id, attribute)

    def references(self, node_id: ua.NodeId) -> list[ua.ReferenceDescription]:
        node = self._nodes.get(node_id)
        return node.references if node else self.light(node_id)

    def lineage(self, node_id: ua.NodeId) -> Iterator[ua.NodeId]:
        """A type, and then each of its supertypes."""
        current: ua.NodeId | None = node_id
        while current is not None:
            yield current
            inverse = (reference for reference in self.references(current) if not reference.IsForward)
            current = next((r.NodeId for r in inverse if r.ReferenceTypeId == _HAS_SUBTYPE), None)

    def remove(self, node_id: ua.NodeId) -> None:
        """Delete an instance and its children. asyncua's own way searches every node for each one."""
        if node_id not in self._nodes:
            return
        references = self._nodes[node_id].references
        del self._nodes[node_id]
        for reference in references:
            if reference.IsForward and ua.NodeId(ua.ObjectIds.Aggregates) in self.lineage(reference.ReferenceTypeId):
                self.remove(reference.NodeId)
            elif neighbour := self._nodes.get(reference.NodeId):
                neighbour.references = [other for other in neighbour.references if other.NodeId != node_id]
                neighbour._forget_reference_index()


def _read_light(node_id: ua.NodeId, attribute: int) -> ua.DataValue:
    value = {
        _Ids.NodeId: (node_id, _Type.NodeId),
        _Ids.NodeClass: (ua.NodeClass.Object, _Type.Int32),
        _Ids.BrowseName: (ua.QualifiedName(node_id.Identifier, node_id.NamespaceIndex), _Type.QualifiedName),
        _Ids.DisplayName: (ua.LocalizedText(node_id.Identifier), _Type.LocalizedText),
        _Ids.Description: (ua.LocalizedText(""), _Type.LocalizedText),
        _Ids.WriteMask: (0, _Type.UInt32),
        _Ids.UserWriteMask: (0, _Type.UInt32),
        _Ids.EventNotifier: (0, _Type.Byte),
    }.get(attribute)
    if value is None:
        return ua.DataValue(StatusCode=ua.StatusCode(ua.StatusCodes.BadAttributeIdInvalid))
    return ua.DataValue(ua.Variant(*value))
