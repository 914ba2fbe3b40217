"""The standard nodes, each built when it is first asked for. A gateway uses a few hundred of the six thousand."""

import itertools
import pickle
import zlib
from array import array
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from asyncua import Server, server, ua
from asyncua.server.address_space import NodeData, NodeManagementService
from asyncua.server.internal_server import InternalServer

# Found by path, since to import their package is to import all of them, and keep 12 MB of code.
_PARTS = [str(Path(server.__file__).with_name("standard_address_space"))]
_PART = "standard_address_space_services_{}"
_PAGE = 16  # nodes whose attributes are packed together


class _Plan(NamedTuple):
    browse_name: str
    display_name: str
    node_class: ua.NodeClass
    type_definition: int


class _Archive:
    """Keeps objects that are seldom wanted in a twentieth of the memory."""

    def __init__(self) -> None:
        self._pages: list[bytes] = []
        self._loose: list[Any] = []

    def add(self, item: Any) -> None:
        if len(self._loose) == _PAGE:
            self._pages.append(zlib.compress(pickle.dumps(self._loose), 1))
            self._loose = []
        self._loose.append(item)

    def __getitem__(self, number: int) -> Any:
        page, row = divmod(number, _PAGE)
        return (pickle.loads(zlib.decompress(self._pages[page])) if page < len(self._pages) else self._loose)[row]


def node_server() -> Server:
    return Server(iserver=_InternalServer())


class _InternalServer(InternalServer):  # type: ignore[misc]
    async def load_standard_address_space(self, shelf_file: Path | None = None) -> None:
        self.aspace._nodes = nodes = _Nodes(self.node_mgt_service)
        for number in itertools.count(1):
            if not (spec := PathFinder.find_spec(_PART.format(number), _PARTS)) or not spec.loader:
                break
            spec.loader.exec_module(part := module_from_spec(spec))  # not imported, so that its code is freed
            getattr(part, f"create_standard_address_space_Services_{number}")(nodes)
            vars(part).clear()
        nodes.sort_references()


class _Nodes(dict[ua.NodeId, NodeData]):
    """Iterating gives only those that are built, and only these can refer to a node that is not standard."""

    def __init__(self, service: NodeManagementService) -> None:
        self._service = service
        # Columns, since an object for each node would take megabytes.
        self._rows = array("H", [0]) * 2**16  # by identifier: the node's row, counted from 1, or 0
        self._plans: list[_Plan] = []
        self._distinct: dict[_Plan, _Plan] = {}
        self._attributes = _Archive()
        self._listed = array("H")  # source, type, whether forward, and target, of each reference in turn

    def sort_references(self) -> None:
        """Once all are added."""
        listed = np.array(self._listed).reshape(-1, 4)
        self._references = listed[listed[:, 0].argsort(kind="stable")]
        self._sources = self._references[:, 0].copy()
        del self._listed, self._distinct

    def add_nodes(self, items: list[ua.AddNodesItem]) -> None:
        for item in items:
            names = item.BrowseName.Name, item.NodeAttributes.DisplayName.Text
            plan = _Plan(*names, item.NodeClass, item.TypeDefinition.Identifier)
            self._plans.append(self._distinct.setdefault(plan, plan))
            self._attributes.add(item.NodeAttributes)
            self._rows[item.RequestedNewNodeId.Identifier] = len(self._plans)
            if not item.ParentNodeId.is_null():
                self._refer(item.ParentNodeId, item.ReferenceTypeId.Identifier, True, item.RequestedNewNodeId)
                self._refer(item.RequestedNewNodeId, item.ReferenceTypeId.Identifier, False, item.ParentNodeId)
            if not item.TypeDefinition.is_null():
                self._refer(item.RequestedNewNodeId, ua.ObjectIds.HasTypeDefinition, True, item.TypeDefinition)

    def add_references(self, references: list[ua.AddReferencesItem]) -> None:
        for each in references:
            self._refer(each.SourceNodeId, each.ReferenceTypeId.Identifier, each.IsForward, each.TargetNodeId)

    def _refer(self, source: ua.NodeId, kind: int, forward: bool, target: ua.NodeId) -> None:
        self._listed.extend((source.Identifier, kind, forward, target.Identifier))

    def _is_standard(self, node_id: ua.NodeId) -> bool:
        number = node_id.Identifier
        return not node_id.NamespaceIndex and isinstance(number, int) and 0 <= number < 2**16 and self._rows[number] > 0

    def __contains__(self, node_id: ua.NodeId) -> bool:
        return self._is_standard(node_id) or super().__contains__(node_id)

    def get(self, node_id: ua.NodeId, default: None = None) -> NodeData | None:  # type: ignore[override]
        return self[node_id] if self._is_standard(node_id) else super().get(node_id)

    def __delitem__(self, node_id: ua.NodeId) -> None:
        self.pop(node_id, None)
        if self._is_standard(node_id):
            self._rows[node_id.Identifier] = 0

    def __missing__(self, node_id: ua.NodeId) -> NodeData:
        if not self._is_standard(node_id):
            raise KeyError(node_id)
        row = self._rows[node_id.Identifier] - 1
        plan = self._plans[row]
        node = NodeData(ua.NodeId(node_id.Identifier))
        self[node.nodeid] = node
        name, attributes = ua.QualifiedName(plan.browse_name), self._attributes[row]
        item = ua.AddNodesItem(BrowseName=name, NodeClass=plan.node_class, NodeAttributes=attributes)
        self._service._add_node_attributes(node, item, add_timestamps=False)
        first, end = self._sources.searchsorted(np.array([0, 1], np.uint16) + node_id.Identifier)
        for _, kind, forward, target in dict.fromkeys(map(tuple, self._references[first:end].tolist())):
            if self._rows[target]:
                other = self._plans[self._rows[target] - 1]
                node.references.append(
                    ua.ReferenceDescription(
                        ReferenceTypeId=ua.NodeId(kind),
                        IsForward=bool(forward),
                        NodeId=ua.NodeId(target),
                        BrowseName=ua.QualifiedName(other.browse_name),
                        DisplayName=ua.LocalizedText(other.display_name),
                        NodeClass=other.node_class,
                        TypeDefinition=ua.NodeId(other.type_definition),
                    )
                )
        return node
