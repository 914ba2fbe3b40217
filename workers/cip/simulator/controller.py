"""Answers CIP requests from a project, as a Logix controller's message router does. No I/O."""

import struct
from collections.abc import Callable

from workers.cip import habits, messages
from workers.cip.catalog import BOOL, SHORT_STRING, Node
from workers.cip.simulator.project import Project, Spot

_IDENTITY, _ROUTER, _PROGRAM_NAME, _SYMBOL, _TEMPLATE, _CHANGES = 0x01, 0x02, 0x64, 0x6B, 0x6C, 0xAC
_ATTRIBUTE_LIST, _INSTANCE_LIST = 0x03, 0x55
_BAD_SIZE = 0x13
_HUGE = 32_000
_PROGRAM_TYPE = 0x1068


class Refusal(Exception):
    def __init__(self, code: int, detail: int = 0) -> None:
        self.code, self.detail = code, detail


def reply_to(request: bytes, handle: Callable[[], tuple[int, bytes]]) -> bytes:
    try:
        code, data = handle()
    except Refusal as refusal:
        detail = struct.pack("<H", refusal.detail) if refusal.detail else b""
        return bytes([request[0] | messages.REPLY, 0, refusal.code, len(detail) // 2]) + detail
    return bytes([request[0] | messages.REPLY, 0, code, 0]) + data


def _parse(request: bytes) -> tuple[list[str | int], int, int, bytes]:
    """The names and indexes of its path, its class and instance, and its data."""
    path: list[str | int] = []
    numbers, at, end = {}, 2, 2 + 2 * request[1]
    while at < end:
        if request[at] == 0x91:
            size = request[at + 1]
            name = request[at + 2 : at + 2 + size].decode()
            in_program = len(path) == 1 and str(path[0]).lower().startswith("program:") and "." not in str(path[0])
            path.append(f"{path.pop()}.{name}" if in_program else name)
            at += 2 + size + size % 2
            continue
        if request[at] & 3 == 3:
            raise Refusal(messages.BAD_PATH)
        size = 1 << (request[at] & 3)
        start = at + min(size, 2)
        number = int.from_bytes(request[start : start + size], "little")
        if request[at] & 0xFC == 0x28:
            path.append(number)
        else:
            numbers[request[at] & 0xFC] = number
        at = start + size
    return path, numbers.get(0x20, 0), numbers.get(0x24, 0), request[end:]


class Controller:
    def __init__(self, project: Project) -> None:
        self.project = project  # to download a program, assign another
        self.revision = 33
        self.has_marker = not project.micro800
        self.downloading = False
        self.read_only: set[str] = set()  # tag names
        self.hidden: set[str] = set()  # member names with no External Access
        self.unlisted: set[str] = set()  # names of tags, such as the aliases of a Micro800
        self.habits: dict[str, float] = {}
        self.writes_applied = 0

    def identity(self) -> bytes:
        name = b"2080-LC50-24QWB" if self.project.micro800 else b"1756-L83E/B"
        return struct.pack("<HHHBB2sIB", 1, 14, 166, self.revision, 11, b"\x60\x30", 1, len(name)) + name

    def answer(self, request: bytes, room: int) -> bytes:
        return reply_to(request, lambda: self._route(request, room - 4))

    def _route(self, request: bytes, room: int) -> tuple[int, bytes]:
        service, (path, target, instance, data) = request[0], _parse(request)
        if target == _IDENTITY:
            return messages.OK, self.identity()
        if target == _PROGRAM_NAME:
            return messages.OK, b"\x07\x00Ringway"
        if self.downloading:
            raise Refusal(messages.BUSY)
        if target == _ROUTER and not self.project.micro800 and not self.habits.get(habits.NO_PACKING):
            return self._answer_all(messages.split(data), room)
        if target == _CHANGES and self.has_marker:
            version = self.project.version
            return messages.OK, _attributes(
                data, {1: ("H", 1), 2: ("H", 1), 3: ("I", version), 4: ("I", 0), 10: ("I", 0)}
            )
        if target == _TEMPLATE:
            return self._describe_template(service, instance, data, room)
        if target == _SYMBOL and service == _INSTANCE_LIST:
            return self._list_symbols(str(path[0]) if path else "", instance, data, room)
        if target not in (0, _SYMBOL):
            raise Refusal(messages.UNSUPPORTED)
        try:
            project = self.project
            path = [project.by_id[instance].name, *path] if target else path
            spot = project.find(path)
        except KeyError:
            raise Refusal(messages.BAD_PATH) from None
        except IndexError:
            raise Refusal(messages.NO_SUCH_PATH) from None
        if self.hidden and self._is_hidden(spot.node):
            raise Refusal(messages.DENIED)
        if service in (messages.READ, messages.READ_FRAGMENT):
            if self.habits.get(habits.SEALED_STRUCTURES) and not spot.node.kind.type:
                raise Refusal(messages.DENIED)
            code, value = _read(spot, data, _HUGE if self.habits.get(habits.OVERSIZE_REPLIES) else room)
            if service == messages.READ and len(data) == 2 and spot.node.kind not in (BOOL, SHORT_STRING):
                values = memoryview(spot.memory)[spot.offset : spot.offset + _size_of(spot, data)]
                project.plain_reads[request] = messages.reply_head(service) + spot.node.kind.header, values
            return code, value
        if path[0] in self.read_only:
            raise Refusal(messages.DENIED)
        (_modify if service == messages.MODIFY else _write)(service, spot, data)
        self.writes_applied += 1
        return messages.OK, b""

    def _is_unlisted(self, node: Node) -> bool:
        return node.name in self.unlisted or bool(node.shape and self.habits.get(habits.UNLISTED_ARRAYS))

    def _is_hidden(self, node: Node) -> bool:
        return node.name in self.hidden or any(map(self._is_hidden, node.kind.members.values()))

    def _answer_all(self, requests: list[bytes], room: int) -> tuple[int, bytes]:
        if self.habits.get(habits.MARKER_ALONE) and messages.ASK_MARKER in requests:
            raise Refusal(messages.DENIED)
        replies = []
        room -= 2 + 2 * len(requests)
        known = {} if self.hidden or self.habits else self.project.plain_reads  # finding a tag is the slow part
        for request in requests:
            read = known.get(request)
            if not read or len(reply := read[0] + read[1]) > room:
                reply = self.answer(request, room)
            replies.append(reply)
            room -= len(reply)
        return messages.EMBEDDED_ERROR if any(reply[2] for reply in replies) else messages.OK, messages.join(replies)

    def _describe_template(self, service: int, instance: int, data: bytes, room: int) -> tuple[int, bytes]:
        if instance not in self.project.templates:
            raise Refusal(messages.NO_SUCH_PATH)
        kind, raw = self.project.templates[instance]
        if service == _ATTRIBUTE_LIST:
            handle, words = int.from_bytes(kind.header[2:], "little"), (len(raw) + 26) // 4
            facts = {1: ("H", handle), 2: ("H", len(kind.members)), 4: ("I", words), 5: ("I", kind.size)}
            return messages.OK, _attributes(data, facts)
        offset, size = struct.unpack("<IH", data)
        wanted = raw[offset : offset + size]
        return messages.PARTIAL if len(wanted) > room else messages.OK, wanted[:room]

    def _list_symbols(self, program: str, first: int, data: bytes, room: int) -> tuple[int, bytes]:
        if program and self.habits.get(habits.UNLISTED_PROGRAMS):
            raise Refusal(messages.DENIED)
        listed, programs = b"", set()
        for node in self.project.tags.values():
            scope, _, name = node.name.rpartition(".")
            word = self.project.type_word(node)
            if scope and not program and scope not in programs:  # the program takes the id of its first tag
                programs.add(scope)
                scope, name, word = "", scope, _PROGRAM_TYPE
            if scope != program or node.instance < first:
                continue
            if word != _PROGRAM_TYPE and self._is_unlisted(node):
                continue
            fields = {
                1: struct.pack("<H", len(name)) + name.encode(),
                2: struct.pack("<H", word),
                8: struct.pack("<3I", *(*node.shape, 0, 0, 0)[:3]),
                10: bytes([2 * (node.name in self.read_only)]),
            }
            entry = struct.pack("<I", node.instance) + b"".join(fields.get(key, bytes(4)) for key in _asked(data))
            if len(listed) + len(entry) > room:
                return messages.PARTIAL, listed
            listed += entry
        return messages.OK, listed


def _asked(data: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{data[0]}H", data, 2)


def _attributes(data: bytes, values: dict[int, tuple[str, int]]) -> bytes:
    return data[:2] + b"".join(struct.pack(f"<HH{values[key][0]}", key, 0, values[key][1]) for key in _asked(data))


def _size_of(spot: Spot, data: bytes) -> int:
    if (elements := int.from_bytes(data[:2], "little")) > spot.room:
        raise Refusal(messages.GENERAL_ERROR, messages.PAST_THE_END)
    return elements * spot.node.kind.size


def _read(spot: Spot, data: bytes, room: int) -> tuple[int, bytes]:
    kind = spot.node.kind
    value = bytes(spot.memory[spot.offset : spot.offset + _size_of(spot, data)])
    if kind is BOOL:
        value = bytes(0xFF * (byte >> spot.node.bit & 1) for byte in value)
    elif kind is SHORT_STRING:
        value = value[: 1 + value[0]]
    value = value[int.from_bytes(data[2:], "little") :]
    if len(value) <= (room := room - len(kind.header)):
        return messages.OK, kind.header + value
    return messages.PARTIAL, kind.header + value[: max(room // 8 * 8, 0)]


def _write(service: int, spot: Spot, data: bytes) -> None:
    kind = spot.node.kind
    if service not in (messages.WRITE, messages.WRITE_FRAGMENT):
        raise Refusal(messages.UNSUPPORTED)
    if not data.startswith(kind.header):
        raise Refusal(messages.GENERAL_ERROR, messages.WRONG_TYPE)
    data = data.removeprefix(kind.header)
    size, offset, value = _size_of(spot, data), 0, data[2:]
    if service == messages.WRITE_FRAGMENT:
        offset, value = int.from_bytes(value[:4], "little"), value[4:]
    elif len(value) != (1 + value[0] if kind is SHORT_STRING else size):
        raise Refusal(_BAD_SIZE)
    if offset + len(value) > size:
        raise Refusal(messages.GENERAL_ERROR, messages.PAST_THE_END)
    span = slice(spot.offset + offset, spot.offset + offset + len(value))
    if kind is BOOL:
        mask = 1 << spot.node.bit
        value = bytes(old & ~mask | mask * bool(new) for old, new in zip(spot.memory[span], value, strict=True))
    spot.memory[span] = value


def _modify(_service: int, spot: Spot, data: bytes) -> None:
    size = spot.node.kind.size
    if int.from_bytes(data[:2], "little") != size or len(data) != 2 + 2 * size:
        raise Refusal(_BAD_SIZE)
    for at in range(size):
        spot.memory[spot.offset + at] = (spot.memory[spot.offset + at] | data[2 + at]) & data[2 + size + at]
