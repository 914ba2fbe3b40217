"""The tags and types of a Studio 5000 project, and its tag CSV.

A tag is named by its address, and an array is divided as `Member` does it. The cip driver lists a controller's tags by
the same rule, so `import`, `browse --csv` and `mirror` give one tag one name.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from pipeline.config.report import shown
from pipeline.config.table import Table
from pipeline.importers.collector import Collector, Source
from pipeline.importers.columns import records
from pipeline.importers.logix_predefined import MAIN_MEMBERS, WHOLE
from pipeline.importers.structures import MAX_NESTING, Leaf, Member, Struct, indexed

COLUMNS = {"kind": "type"} | {
    key: key for key in ("scope", "name", "description", "datatype", "specifier", "attributes")
}

_ATOMS = (
    "BOOL:bool BIT:bool SINT:int8 INT:int16 DINT:int32 LINT:int64 USINT:uint8 UINT:uint16 UDINT:uint32 ULINT:uint64 "
    "REAL:float32 LREAL:float64 STRING:string DT:int64 LDT:int64 TIME:int64 LTIME:int64 TIME32:int32"
)
_LEAVES = {name: Leaf({"type": kind}) for name, kind in (pair.split(":") for pair in _ATOMS.split())}
_NO_TAGS = ("TYPE", "REMARK", "TEXTBOX")
_TOLD_BY_CONTROLLER = Leaf({"type": ""})
_ESCAPE = re.compile(r"\$([0-9A-F]{4}|[$'QNLRTP])", re.IGNORECASE)
_ESCAPED = {"$": "$", "'": "'", "Q": '"'}  # the others are white space


class Declared(NamedTuple):
    """A tag, or a member of a type, as either kind of export gives it."""

    name: str
    type: str
    dimensions: str = ""
    description: str = ""
    line: int = 0
    access: str = "read/write"  # or "read only" or "none"
    scope: str = ""  # "Program:Name.", "Instruction/" or empty
    alias_for: str = ""


@lru_cache(maxsize=64)
def access_of(external: str, constant: str) -> str:
    access = external.strip().lower() or "read/write"
    return "read only" if constant.strip().lower() == "true" and access != "none" else access


def _predefined(members: dict[str, str]) -> list[Declared]:
    return [Declared(name, kind) for kind, names in members.items() for name in names.split()]


def _is_string(members: list[Declared]) -> bool:
    """As the driver tells one, by its members."""
    layout = [(member.name.upper(), member.type.upper(), member.dimensions not in ("", "0")) for member in members]
    return layout == [("LEN", "DINT", False), ("DATA", "SINT", True)]


def read_csv(table: Table, out: Collector) -> None:
    project = Project(out)
    for line, row in records(table, COLUMNS, out):
        kind, name, description = row["kind"].upper(), row["name"], _ESCAPE.sub(_unescaped, row["description"])
        description = description.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins escaped pairs
        scope = f"Program:{row['scope']}." if row["scope"] else ""
        if kind == "COMMENT":
            project.comments[f"{scope}{row['specifier']}".upper()] = description
        elif kind in ("TAG", "ALIAS") and ":" in row["scope"]:
            out.skip(
                name, line, f"it is inside the Add-On Instruction {row['scope']}; an L5X export lists its instances"
            )
        elif kind in ("TAG", "ALIAS"):
            given = dict(re.findall(r"\b(externalaccess|constant) *:= *([^,)]*)", row["attributes"].lower()))
            access = access_of(given.get("externalaccess", ""), given.get("constant", ""))
            data_type, _, dimensions = row["datatype"].partition("[")
            alias_for = row["specifier"] if kind == "ALIAS" else ""
            project.tags.append(Declared(name, data_type, dimensions, description, line, access, scope, alias_for))
        elif not (kind in _NO_TAGS or kind.endswith("COMMENT")) and row["datatype"]:
            out.skip(name, line, f"its TYPE is {shown(row['kind'])}, not TAG or ALIAS")
    project.emit()


def _unescaped(match: re.Match[str]) -> str:
    return chr(int(match[1], 16)) if len(match[1]) == 4 else _ESCAPED.get(match[1].upper(), " ")


class Project:
    """Logix names take any letter case, so the keys here are in upper case."""

    def __init__(self, out: Collector) -> None:
        self.tags: list[Declared] = []
        self.definitions: dict[str, list[Declared]] = {name: _predefined(members) for name, members in WHOLE.items()}
        self.comments: dict[str, str] = {}
        self.units: dict[str, str] = {}
        self._types: dict[str, Leaf | Struct] = {**_LEAVES}
        self._out = out
        self._by_name: dict[str, Declared] = {}

    def emit(self) -> None:
        self._out.use_driver("cip")
        of_instructions = [member for members in self.definitions.values() for member in members if member.scope]
        self._by_name = {(tag.scope + tag.name).upper(): tag for tag in (*self.tags, *of_instructions)}
        members = [self._member(tag, 0) for tag in self.tags]
        for member in members:
            self._out.expect(member.tag_count, member.line)
        for tag, member in zip(self.tags, members, strict=True):
            self._expand(member, tag.scope + tag.name, Source(tag.line))

    def _member(self, declared: Declared, depth: int) -> Member:
        if depth > MAX_NESTING:
            self._too_deep(declared)
        sizes = [int(size[:10]) for size in re.findall(r"\d+", declared.dimensions)[:3]] if declared.dimensions else []
        dimensions = tuple(range(size) for size in sizes if size)
        kind: Leaf | Struct
        if declared.access == "none":
            kind, dimensions = Leaf({}, refusal="its External Access is None"), ()
        elif declared.alias_for:
            kind, dimensions = self._alias_target(declared, depth)
        else:
            kind = self._type(declared, depth)
        if isinstance(kind, Leaf) and kind.refusal:
            dimensions = ()
        may_write = declared.access == "read/write"
        return Member(declared.name, kind, dimensions, declared.description, declared.line, may_write)

    def _too_deep(self, declared: Declared) -> None:
        cause = f"types or aliases are nested more than {MAX_NESTING} deep, or one contains itself"
        self._out.report.stop(declared.line, cause)

    def _type(self, declared: Declared, depth: int) -> Leaf | Struct:
        name = declared.type.strip().upper()
        if name not in self._types:
            members = self.definitions.get(name)
            if members is None and name in MAIN_MEMBERS:
                self._out.note(f"Only the main members of {name} were taken; `ringway browse` lists the rest.")
                members = _predefined(MAIN_MEMBERS[name])
            if not members:
                cure = "an L5X export of the controller defines user types, and `ringway browse` lists the rest"
                return Leaf({}, refusal=f"this file does not define its type {declared.type}".rstrip() + f"; {cure}")
            if _is_string(members):
                return _LEAVES["STRING"]
            self._types[name] = struct = Struct(self._member(member, depth + 1) for member in members)
            if struct.depth > MAX_NESTING:
                self._too_deep(declared)
        return self._types[name]

    def _alias_target(self, alias: Declared, depth: int) -> tuple[Leaf | Struct, tuple[range, ...]]:
        first, *rest = re.sub(r"\[[^\[\]]*\]", "[]", alias.alias_for.upper()).split(".")
        if rest and rest[-1].isdigit():
            return _LEAVES["BOOL"], ()
        base = first.removesuffix("[]")
        target = self._by_name.get(alias.scope.upper() + base)
        target = self._by_name.get(base) if target in (None, alias) else target
        member = self._member(target._replace(access="read/write"), depth + 1) if target else None
        for step in rest:
            inner = member.type.members if member and isinstance(member.type, Struct) else []
            member = next((one for one in inner if one.name.upper() == step.removesuffix("[]")), None)
        if member is None:
            return _TOLD_BY_CONTROLLER, ()
        return member.type, () if alias.alias_for.endswith("]") else member.dimensions

    def _expand(self, member: Member, path: str, above: Source) -> None:
        may_write = above.may_write and member.may_write
        described = self._comment(path) or member.description or above.description
        for indexes in member.indexes():
            name = indexed(path, indexes)
            source = Source(above.line, self._comment(name) or described, may_write)
            if isinstance(member.type, Struct):
                for inner in member.type.members:
                    self._expand(inner, f"{name}.{inner.name}", source)
            elif member.type.refusal:
                self._out.skip(name, above.line, member.type.refusal)
            else:
                keys = member.keys()
                if self.units and name.upper() in self.units:
                    keys = keys | {"unit": self.units[name.upper()]}
                self._out.add(name, f"{path}[{indexes},0]" if indexes and member.is_row else name, keys, source)

    def _comment(self, path: str) -> str:
        return self.comments.get(path.upper(), "") if self.comments else ""
