"""Studio 5000's L5X export."""

from collections.abc import Iterable, Iterator

from pipeline.config.report import shown
from pipeline.importers.collector import Collector
from pipeline.importers.logix import Declared, Project, access_of
from pipeline.importers.xml_tree import Element

_SHAPES = ("Structure", "StructureMember")
_ELEMENTS = {
    *("Controller", "DataTypes", "DataType", "Members", "Member", "Programs", "Program", "Tags", "Tag"),
    *("AddOnInstructionDefinitions", "AddOnInstructionDefinition", "Parameters", "Parameter", "LocalTags", "LocalTag"),
    *("EncodedData", "Description", "LocalizedDescription", "Comments", "Comment", "LocalizedComment"),
    *("Modules", "Module", "Ports", "Port", "Communications", "Connections", "Connection", "RackConnection"),
    *("ConfigTag", "InputTag", "OutputTag", "InAliasTag", "OutAliasTag", "EngineeringUnits", "EngineeringUnit"),
    *("LocalizedEngineeringUnit", "Array", "ArrayMember", "DataValueMember", *_SHAPES),
}
_NETWORKS = ("Ethernet", "ControlNet", "DeviceNet", "RIO")  # a module on any other kind of port sits in a slot
_STRING = [Declared("LEN", "DINT"), Declared("DATA", "SINT", "1")]


class Sieve:
    """Picks the elements to keep. Of the tags' values, that is only as much as shows each type's members once."""

    def __init__(self, also: Iterable[str] = ()) -> None:
        self._elements = _ELEMENTS.union(also)
        self._shown: set[str] = set()
        self._in_module = False  # a module's tag has its type nowhere but in its data

    def is_wanted(self, tag: str, attributes: dict[str, str]) -> bool:
        if tag in ("Module", "Tag"):
            self._in_module = tag == "Module"
        elif tag in ("Data", "DefaultData"):
            return attributes.get("Format") == "Decorated"
        elif tag == "Element":
            return not attributes.get("Index", "").strip("[0,]")
        elif tag == "Structure" and not self._in_module:
            if (kind := attributes.get("DataType", "")) in self._shown:
                return False
            self._shown.add(kind)
        return tag in self._elements


def read_l5x(root: Element, out: Collector) -> None:
    project = Project(out)
    texts = {"Comments": project.comments, "EngineeringUnits": project.units}
    for controller in root.find("Controller"):
        for data_type in controller.find("DataTypes", "DataType"):
            is_string = data_type.attributes.get("Family") == "StringFamily"
            members = data_type.find("Members", "Member")  # the hidden ones hold the bits
            project.definitions[_name(data_type).upper()] = (
                _STRING if is_string else [_declared(one) for one in members if one.attributes.get("Hidden") != "true"]
            )
        # One whose source is protected is `EncodedData`, and still shows its parameters.
        for routine in (one for group in controller.find("AddOnInstructionDefinitions") for one in group.children):
            _define_instruction(routine, project, out)
        _define_from_data(controller, project.definitions)
        for tag, element in (*_tags(controller), *_module_tags(controller, project.definitions)):
            project.tags.append(tag)
            for group in element.children:
                for text in group.find(group.tag[:-1]) if group.tag in texts else ():
                    texts[group.tag][f"{tag.scope}{tag.name}{text.attributes.get('Operand', '')}".upper()] = text.text
    project.emit()


def _name(element: Element) -> str:
    return element.attributes.get("Name", "")


def _declared(element: Element, scope: str = "") -> Declared:
    given = element.attributes.get
    return Declared(
        given("Name", ""),
        given("DataType", ""),
        given("Dimensions") or given("Dimension", ""),
        description.text if (description := element.child("Description")) else "",
        element.line,
        access_of(given("ExternalAccess", ""), given("Constant", "")),
        scope,
        given("AliasFor", ""),
    )


def _define_instruction(routine: Element, project: Project, out: Collector) -> None:
    name, members = _name(routine), []
    for element in (*routine.find("Parameters", "Parameter"), *routine.find("LocalTags", "LocalTag")):
        if element.attributes.get("Usage") == "InOut":
            out.note(f"{shown(f'{name}.{_name(element)}')} is an InOut parameter: read the tag that is passed to it.")
        else:
            members.append(_declared(element, f"{name}/"))
    if members:
        project.definitions[name.upper()] = members


def _define_from_data(element: Element, definitions: dict[str, list[Declared]]) -> None:
    """The file does not define Logix's own types or those of modules, but a tag's values show their members."""
    if element.tag in _SHAPES and (name := element.attributes.get("DataType", "").upper()) not in definitions:
        members = [_declared(child) for child in element.children]
        is_string = [(one.name, one.type.upper()) for one in members] == [("LEN", "DINT"), ("DATA", name)]
        if name and members:
            definitions[name] = _STRING if is_string else members
    for child in element.children:
        if child.children:  # a shape with no members defines nothing
            _define_from_data(child, definitions)


def _tags(controller: Element) -> Iterator[tuple[Declared, Element]]:
    programs = [(f"Program:{_name(program)}.", program) for program in controller.find("Programs", "Program")]
    for scope, owner in [("", controller), *programs]:
        for element in owner.find("Tags", "Tag"):
            yield _declared(element, scope), element


def _module_tags(controller: Element, definitions: dict[str, list[Declared]]) -> Iterator[tuple[Declared, Element]]:
    """Such as `Local:2:I` for a module in a slot, and `Drive:I` for one on a network."""
    types: dict[str, str] = {}
    for module in controller.find("Modules", "Module"):
        parent = module.attributes.get("ParentModule", "")
        port = next((one for one in module.find("Ports", "Port") if one.attributes.get("Upstream") == "true"), None)
        slot = port.attributes.get("Address", "") if port and port.attributes.get("Type") not in _NETWORKS else ""
        stem = f"{parent}:{slot}" if slot.isdecimal() else _name(module)
        for suffix, element in _suffixed(module):
            tag = _declared(element)._replace(name=f"{stem}:{suffix}")
            if element.tag in ("InAliasTag", "OutAliasTag"):  # its data is a part of its adapter's
                rack = f"{parent}:{suffix}"
                has_slots = any(member.name == "Slot" for member in definitions.get(types.get(rack, ""), []))
                tag = tag._replace(alias_for=f"{rack}.{'Slot' if has_slots else 'Data'}[{slot}]")
            for shape in element.find("Data", "Structure"):
                tag = tag._replace(type=shape.attributes.get("DataType", ""))
            if element.tag in ("InputTag", "InAliasTag"):  # the module overwrites it
                tag = tag._replace(access=access_of(tag.access, "true"))
            types[tag.name] = tag.type.upper()
            yield tag, element


def _suffixed(module: Element) -> Iterator[tuple[str, Element]]:
    for connections in module.find("Communications", "Connections"):
        for connection in connections.children:
            for element in connection.children:
                if element.tag in ("InputTag", "InAliasTag"):
                    yield connection.attributes.get("InputTagSuffix", "I"), element
                elif element.tag in ("OutputTag", "OutAliasTag"):
                    yield connection.attributes.get("OutputTagSuffix", "O"), element
    for element in module.find("Communications", "ConfigTag"):
        yield "C", element
